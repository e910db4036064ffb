"""Progress on stderr: a bar on a terminal, and periodic log lines otherwise."""

import logging
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)

from vidground.pipeline.extraction.planning import Job

log = logging.getLogger("vidground.progress")

LOG_INTERVAL_SECONDS = 30


class ProgressBar:
    """Weights each video by its file size, which is known without opening the file."""

    def __init__(self, jobs: Sequence[Job], sentence_count: int, enabled: bool = True) -> None:
        console = Console(stderr=True)
        self._progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[eta]}"),
            console=console,
            disable=not (enabled and console.is_terminal),
            refresh_per_second=4,
        )
        self._should_log = enabled and not console.is_terminal
        self._video_task = self._progress.add_task(
            f"0/{len(jobs)} videos",
            False,
            sum(map(estimate_job_cost, jobs)),
            visible=bool(jobs),
            eta="",
        )
        self._sentence_task = self._progress.add_task(
            "sentences", False, sentence_count, visible=sentence_count > 0, eta=""
        )
        self._fractions: dict[str, float] = {}
        self._finished_count, self._job_count = 0, len(jobs)
        self._next_log_seconds = 0.0

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def update_job(self, job: Job, fraction: float) -> None:
        increment = fraction - self._fractions.get(job.video.id, 0)
        self._fractions[job.video.id] = fraction
        self._advance(self._video_task, increment * estimate_job_cost(job))

    def finish_job(self, job: Job) -> None:
        self._finished_count += 1
        self._progress.update(
            self._video_task, description=f"{self._finished_count}/{self._job_count} videos"
        )
        self.update_job(job, 1)

    def add_sentences(self, count: int) -> None:
        self._advance(self._sentence_task, count)

    def _advance(self, task_id: TaskID, amount: float) -> None:
        self._progress.start_task(task_id)
        self._progress.advance(task_id, amount)
        task = self._progress.tasks[task_id]
        fraction, elapsed_seconds = task.percentage / 100, task.elapsed or 0
        eta = ""
        is_stable = elapsed_seconds > (
            2 if fraction > 0.02 else 30
        )  # the first batches are the slowest
        if is_stable and 0 < fraction < 1:
            remaining_seconds = round(elapsed_seconds / fraction - elapsed_seconds)
            eta = f"about {timedelta(seconds=remaining_seconds)} left"
        self._progress.update(task_id, eta=eta)
        if self._should_log and eta and time.monotonic() > self._next_log_seconds:
            self._next_log_seconds = time.monotonic() + LOG_INTERVAL_SECONDS
            log.info("%s, %.0f%%, %s", task.description, task.percentage, eta)


def estimate_job_cost(job: Job) -> int:
    return max(job.video.size_bytes, 1) * len(job.feature_sets)
