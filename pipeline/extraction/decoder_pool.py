"""Scheduling probes and segments of many videos over a fixed set of decoder processes."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from vidground.pipeline.decoding.backends.base import DecodeRequest
from vidground.pipeline.decoding.segments import Segment
from vidground.pipeline.decoding.worker.client import DecoderProcess
from vidground.pipeline.decoding.worker.messages import DecodeProgress, FrameBatch

MAX_DECODER_THREADS = 16


@dataclass(eq=False)
class _VideoTask:
    request: DecodeRequest
    on_batch: Callable[[FrameBatch], None]
    on_progress: Callable[[float], None]
    remaining: Segment | None  # not yet assigned to a worker
    active_count: int = 0
    decoded_seconds: float = 0
    error: BaseException | None = None
    backends: set[str] = field(default_factory=set)
    finished: threading.Event = field(default_factory=threading.Event)


class DecoderPool:
    """One thread drives each process, and runs the callbacks for the frames that it decodes.

    Videos start in submission order. A worker takes at most its share of the frames that remain,
    so videos are decoded whole while many are queued, and in ever shorter segments at the end.
    """

    def __init__(self, worker_count: int, core_count: int, timeout_seconds: float) -> None:
        self._core_count = core_count
        self._condition = threading.Condition()
        self._calls: deque[tuple[Callable[[DecoderProcess], Any], Future[Any]]] = deque()
        self._tasks: deque[_VideoTask] = deque()
        self._busy_count = 0
        self._stopped = False
        self._processes = [DecoderProcess(timeout_seconds) for _ in range(worker_count)]
        self._threads = [
            threading.Thread(target=self._run_worker, args=[process], name="decoder", daemon=True)
            for process in self._processes
        ]
        for thread in self._threads:
            thread.start()

    def call[T](self, function: Callable[[DecoderProcess], T]) -> T:
        """Run `function` on the next free worker, ahead of any queued segments."""
        future: Future[T] = Future()
        self._enqueue(self._calls, (function, future))
        return future.result()

    def decode(
        self,
        request: DecodeRequest,
        on_batch: Callable[[FrameBatch], None],
        on_progress: Callable[[float], None],
    ) -> set[str]:
        """Decode a whole video, and return the backends that ran.

        Several threads may call `on_batch` at once. `on_progress` gets the seconds decoded.
        """
        task = _VideoTask(request, on_batch, on_progress, request.probe.segment)
        self._enqueue(self._tasks, task)
        task.finished.wait()
        if task.error:
            raise task.error
        return task.backends

    def stop(self) -> None:
        """Cancel all work permanently. Any thread may call this."""
        with self._condition:
            self._stopped = True
            while self._calls:
                self._calls.pop()[1].cancel()
            for task in list(self._tasks):
                self._fail_task(task, CancelledError())
            self._condition.notify_all()
        for process in self._processes:
            process.interrupt()

    def close(self) -> None:
        self.stop()
        for thread in self._threads:
            thread.join()

    def _enqueue[T](self, queue: deque[T], item: T) -> None:
        with self._condition:
            if self._stopped:
                raise CancelledError
            queue.append(item)
            self._condition.notify_all()

    def _run_worker(self, process: DecoderProcess) -> None:
        torch.get_num_threads()  # initializes this thread's default, which would undo the next line
        torch.set_num_threads(1)
        with closing(process):
            with suppress(OSError):  # its first request then raises, in the caller's thread
                process.start()  # it imports its libraries while the networks load
            while work := self._take_work():
                work(process)

    def _take_work(self) -> Callable[[DecoderProcess], None] | None:
        with self._condition:
            self._condition.wait_for(lambda: self._stopped or self._calls or self._tasks)
            if self._stopped:
                return None
            if self._calls:
                function, future = self._calls.popleft()
                return lambda process: _complete_future(future, function, process)
            task = self._tasks[0]
            request = self._assign_segment(task)
            return lambda process: self._decode_segment(task, request, process)

    def _assign_segment(self, task: _VideoTask) -> DecodeRequest:
        worker_count, segment = len(self._processes), None
        segments = [t.remaining for t in self._tasks if t.remaining]
        # Cores that cannot get a segment of their own run the codec's threads instead.
        max_concurrency = self._busy_count + len(self._tasks) + len(self._calls)
        max_concurrency += sum(len(s.entry_points) for s in segments)
        thread_count = self._core_count // min(max_concurrency, worker_count)
        if task.remaining:
            frame_count = sum(map(len, segments))
            min_frames = frame_count // (2 * worker_count) if worker_count > 1 else frame_count
            segment, task.remaining = task.remaining.split(min_frames)
        if not task.remaining:
            self._tasks.popleft()
        task.active_count += 1
        self._busy_count += 1
        return replace(
            task.request,
            probe=replace(task.request.probe, segment=segment),
            thread_count=min(max(thread_count, 1), MAX_DECODER_THREADS),
        )

    def _decode_segment(
        self, task: _VideoTask, request: DecodeRequest, process: DecoderProcess
    ) -> None:
        segment = request.probe.segment
        position_seconds = float(segment.edges_seconds[0]) if segment else 0.0
        try:
            with closing(process.decode(request)) as events:
                for event in events:
                    if task.error or self._stopped:
                        raise CancelledError
                    if isinstance(event, FrameBatch):
                        task.on_batch(event)
                    elif isinstance(event, DecodeProgress):
                        self._report_progress(task, event.position_seconds - position_seconds)
                        position_seconds = event.position_seconds
            if segment:
                self._report_progress(task, float(segment.edges_seconds[-1]) - position_seconds)
        except Exception as error:  # noqa: BLE001 (`decode` raises it in the caller's thread)
            with self._condition:
                self._fail_task(task, error)
        with self._condition:
            task.backends.add(request.backend)
            task.active_count -= 1
            self._busy_count -= 1
            self._finish_if_idle(task)

    def _report_progress(self, task: _VideoTask, added_seconds: float) -> None:
        with self._condition:
            task.decoded_seconds += added_seconds
            task.on_progress(task.decoded_seconds)

    def _fail_task(self, task: _VideoTask, error: BaseException) -> None:
        task.error, task.remaining = task.error or error, None
        if task in self._tasks:
            self._tasks.remove(task)
        self._finish_if_idle(task)

    def _finish_if_idle(self, task: _VideoTask) -> None:
        if not task.active_count and not task.remaining:
            task.finished.set()


def _complete_future[T](
    future: Future[T], function: Callable[[DecoderProcess], T], process: DecoderProcess
) -> None:
    try:
        future.set_result(function(process))
    except Exception as error:  # noqa: BLE001 (`call` raises it in the caller's thread)
        future.set_exception(error)
