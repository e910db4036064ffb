"""Reports a run to Prefect: a task run per video, progress, logs and a report artifact."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any

import httpx
from prefect import task
from prefect.artifacts import (
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import FailedRun
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run
from prefect.states import Completed, Failed, State

from vidground._core.errors import VidgroundError
from vidground.pipeline.extraction.engine import BaseEngine, JobResult, ProgressCallback
from vidground.pipeline.extraction.planning import ExtractionPlan, Job
from vidground.pipeline.extraction.progress import estimate_job_cost
from vidground.pipeline.extraction.runner import ExtractionReport
from vidground.pipeline.videos.ids import format_ids
from vidground.storage.records import FeatureSet

MAX_TASK_RUNS = 3000  # further videos appear only in the progress and report artifacts
MAX_REPORT_ROWS = 1000  # per status
PROGRESS_INTERVAL_SECONDS = 10


def _should_log(record: logging.LogRecord) -> bool:
    """Drop the traceback that Prefect logs after a run returns a Failed state with a message."""
    if not record.exc_info:
        return True
    error = record.exc_info[1]
    return error is not None and not isinstance(error, (FailedRun, VidgroundError))


logging.getLogger("prefect.flow_runs").addFilter(_should_log)
logging.getLogger("prefect.task_runs").addFilter(_should_log)


@task(name="encode", task_run_name="{title}", cache_policy=NO_CACHE, persist_result=False)
def _run_encode_task(title: str, operation: Callable[[], str | None]) -> State[Any]:
    """`operation` returns a failure message, or None on success."""
    failure = operation()
    return Failed(message=_escape_surrogates(failure)) if failure else Completed()


class TrackedEngine(BaseEngine):
    """Runs an engine's jobs as tasks of the flow run in which it is created."""

    def __init__(self, engine: BaseEngine, plan: ExtractionPlan) -> None:
        self._engine = engine
        self._context = copy_context()
        self._tracked_video_ids = {job.video.id for job in plan.jobs[:MAX_TASK_RUNS]}
        self._total_cost = sum(map(estimate_job_cost, plan.jobs)) + sum(
            map(len, plan.sentences.values())
        )
        self._completed_costs: dict[str, float] = {}
        self._closed = threading.Event()
        self._reporter = threading.Thread(target=copy_context().run, args=[self._publish_progress])
        self._reporter.daemon = True
        self._reporter.start()

    @property
    def capacity(self) -> int:
        return self._engine.capacity

    def run_job(self, job: Job, on_progress: ProgressCallback | None) -> JobResult:
        result = JobResult(job)

        def report_progress(job: Job, fraction: float) -> None:
            self._completed_costs[job.video.id] = fraction * estimate_job_cost(job)
            if on_progress:
                on_progress(job, fraction)

        def run_engine_job() -> str | None:
            nonlocal result
            result = self._engine.run_job(job, report_progress)
            return result.failure

        self._run_as_task(
            job.video.id, run_engine_job
        ) if job.video.id in self._tracked_video_ids else run_engine_job()
        self._completed_costs[job.video.id] = estimate_job_cost(job)
        return result

    def store_sentences(self, feature_set: FeatureSet, sentences: Sequence[str]) -> Iterator[int]:
        packs, stored_count = self._engine.store_sentences(feature_set, sentences), 0

        def store_next_pack() -> None:
            nonlocal stored_count
            stored_count += next(packs)

        while (previous_count := stored_count) < len(sentences):
            self._run_as_task(
                f"{feature_set.name}: sentences from {previous_count + 1}", store_next_pack
            )
            self._completed_costs[f"/{feature_set.id}"] = stored_count
            yield stored_count - previous_count

    def stop(self) -> None:
        self._engine.stop()

    def close(self) -> None:
        self._engine.close()
        self._closed.set()
        self._reporter.join(PROGRESS_INTERVAL_SECONDS)

    def _run_as_task(self, title: str, operation: Callable[[], str | None]) -> None:
        errors: list[Exception] = []

        def run_catching_user_errors() -> str | None:  # Prefect would log a traceback for these
            try:
                return operation()
            except (CancelledError, VidgroundError) as error:
                errors.append(error)
                return str(error) or "The run was stopped."

        state = self._context.copy().run(
            _run_encode_task, _escape_surrogates(title), run_catching_user_errors, return_state=True
        )
        if errors:
            raise errors[0]
        if isinstance(error := state.result(raise_on_failure=False), BaseException):
            raise error

    def _publish_progress(self) -> None:
        artifact_id: Any = None
        while True:
            is_final = self._closed.is_set()
            percent = min(
                100, round(100 * sum(self._completed_costs.copy().values()) / self._total_cost, 1)
            )
            with suppress(httpx.HTTPError):  # extraction continues while the server is unreachable
                if artifact_id:
                    update_progress_artifact(artifact_id, percent, f"{percent:g}% done")
                else:
                    artifact_id = create_progress_artifact(
                        percent, "progress", f"{percent:g}% done"
                    )
            if is_final:
                return
            self._closed.wait(PROGRESS_INTERVAL_SECONDS)


@contextmanager
def forward_logs() -> Iterator[None]:
    """Send vidground's log records, from any thread, to the current flow run's log."""
    log, handler, run_id = logging.getLogger("vidground"), APILogHandler(), flow_run.id

    def attach_run_id(record: logging.LogRecord) -> bool:
        vars(record).update(
            flow_run_id=run_id, msg=_escape_surrogates(record.getMessage()), args=()
        )
        return True

    previous_level = log.level
    handler.addFilter(attach_run_id)
    log.addHandler(handler)
    log.setLevel(previous_level or logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)


def publish_report(report: ExtractionReport) -> str:
    """Attach the report to the flow run as an artifact, and return a one-line summary."""
    reasons_by_status = {
        "failed": report.failed,
        "missing": dict.fromkeys(report.missing, "it is annotated, but no file has its id"),
        "extracted": dict.fromkeys(sorted(report.extracted), ""),
        "skipped": dict.fromkeys(report.skipped, "the store has it already"),
    }
    counts = ", ".join(
        f"{len(reasons):,} {status}" for status, reasons in reasons_by_status.items() if reasons
    )
    summary = f"Videos: {counts or 'none'}. New sentence features: {report.sentences:,}."
    rows = []
    for status, reasons in reasons_by_status.items():
        displayed = list(reasons.items())[:MAX_REPORT_ROWS]
        if len(reasons) > MAX_REPORT_ROWS:
            displayed.append(
                (f"and {len(reasons) - MAX_REPORT_ROWS:,} more", "see `vidground status`")
            )
        rows += [
            {
                "video": _escape_surrogates(video_id),
                "outcome": status,
                "why": _escape_surrogates(reason),
            }
            for video_id, reason in displayed
        ]
    # Table cells are rendered as text. The description is Markdown, so it contains only counts.
    create_table_artifact(rows, "report", summary)
    if report.failed:
        summary += f" Failed: {format_ids(list(report.failed))}."
    return _escape_surrogates(
        f"{summary} Stopped early: {report.stopped}" if report.stopped else summary
    )


def _escape_surrogates(text: str) -> str:
    """A file name can contain bytes that are not UTF-8, which JSON cannot encode."""
    return text.encode(errors="backslashreplace").decode()
