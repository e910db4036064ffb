"""A bounded queue of windows from many videos, drained in batches by the inference threads."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from vidground.extractors.runtime.runner import Features, Runner

BATCH_TIMEOUT_SECONDS = 2.0  # how long a window waits for its batch to fill


class BatchRunner(Protocol):
    """A `Runner`, or anything else that maps each input of a batch to a result."""

    batch_size: int

    def encode_windows(self, windows: Sequence[Any]) -> Sequence[Any]: ...


@dataclass(eq=False)
class _QueuedWindow:
    item: Any
    shape: tuple[int, ...]
    is_divisible: bool
    rows: Future[Any] = field(default_factory=Future)
    queued_at_seconds: float = field(default_factory=time.monotonic)


class Batcher:
    """Runs batches on `worker_count` threads, each with `threads_per_worker` intra-op threads."""

    def __init__(self, worker_count: int, threads_per_worker: int) -> None:
        self._queues: dict[BatchRunner, list[_QueuedWindow]] = {}
        self._lock = threading.Lock()
        self._has_batch = threading.Condition(self._lock)
        self._has_capacity = threading.Condition(self._lock)
        self._producer_count = self._busy_count = 0
        self._closed = False
        self._error: Exception | None = None
        self._workers = [
            threading.Thread(
                target=self._run_worker, args=[threads_per_worker], name="inference", daemon=True
            )
            for _ in range(worker_count)
        ]
        for worker in self._workers:
            worker.start()

    @contextmanager
    def register_producer(self) -> Iterator[None]:
        """While any producer is registered, more windows may come, so batches wait to fill."""
        with self._lock:
            self._producer_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._producer_count -= 1
                self._has_batch.notify_all()

    def submit(self, runner: Runner, frames: Sequence[Tensor]) -> Future[Features]:
        """Blocks while the queue is full, which applies backpressure to the decoder."""
        # The shape varies if the encoder keeps the aspect ratio.
        return self.submit_item(runner, frames, frames[0].shape)

    def submit_item(
        self,
        runner: BatchRunner,
        item: object,
        shape: tuple[int, ...] = (),
        is_divisible: bool = False,
    ) -> Future[Any]:
        """Like `submit`. A batch holds items of one `shape`.

        With `is_divisible`, a short queue is divided among the idle workers. That suits batches
        that take many seconds, of which one video has fewer than there are cores.
        """
        with self._lock:
            queue = self._queues.setdefault(runner, [])
            self._has_capacity.wait_for(
                lambda: self._closed or len(queue) < self._get_capacity(runner)
            )
            if self._error or self._closed:
                raise self._error or CancelledError
            queue.append(window := _QueuedWindow(item, shape, is_divisible))
            if len(queue) == 1 or len(queue) >= runner.batch_size:
                self._has_batch.notify_all()
        return window.rows

    def close(self) -> None:
        """Cancel the queued windows, and wait for the running batches."""
        with self._lock:
            self._closed = True
            for queue in self._queues.values():
                for window in queue:
                    window.rows.cancel()
            self._has_batch.notify_all()
            self._has_capacity.notify_all()
        for worker in self._workers:
            worker.join()

    def _get_capacity(self, runner: BatchRunner) -> int:
        return runner.batch_size * max(4, len(self._workers))

    def _run_worker(self, thread_count: int) -> None:
        torch.get_num_threads()  # initializes this thread's default, which would undo the next line
        torch.set_num_threads(thread_count)
        while work := self._take_batch():
            runner, batch = work
            try:
                results = runner.encode_windows([window.item for window in batch])
            except Exception as error:  # noqa: BLE001 (raised where the rows are awaited)
                self._error = error
                for window in batch:
                    window.rows.set_exception(error)
            else:
                for window, rows in zip(batch, results, strict=True):
                    window.rows.set_result(rows)
            with self._lock:
                self._busy_count -= 1

    def _take_batch(self) -> tuple[BatchRunner, list[_QueuedWindow]] | None:
        with self._lock:
            while not self._closed:
                queues = [(runner, queue) for runner, queue in self._queues.items() if queue]
                for runner, queue in sorted(queues, key=lambda item: item[1][0].queued_at_seconds):
                    windows = [window for window in queue if window.shape == queue[0].shape]
                    idle_count = len(self._workers) - self._busy_count
                    share = math.ceil(len(windows) / (idle_count if queue[0].is_divisible else 1))
                    batch = windows[: min(share, runner.batch_size)]
                    if (
                        len(batch) == runner.batch_size
                        or len(queue) >= self._get_capacity(runner)
                        or self._producer_count == 0
                        or time.monotonic() - queue[0].queued_at_seconds > BATCH_TIMEOUT_SECONDS
                    ):
                        queue[:] = [window for window in queue if window not in batch]
                        self._has_capacity.notify_all()
                        self._busy_count += 1
                        return runner, batch
                self._has_batch.wait(BATCH_TIMEOUT_SECONDS / 4 if queues else None)
        return None
