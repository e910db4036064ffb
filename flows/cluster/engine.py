"""The driver side of a Dask cluster. Workers need no connection to the Prefect server."""

import asyncio
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from distributed import Future, KilledWorker
from distributed.client import ClosedClientError
from distributed.comm import CommClosedError

from vidground.extractors.base import Encoder
from vidground.flows.cluster import worker
from vidground.flows.cluster.launcher import open_cluster
from vidground.flows.cluster.specs import ClusterSpec
from vidground.pipeline.errors import ClusterError
from vidground.pipeline.extraction.commits import commit_failure
from vidground.pipeline.extraction.engine import (
    MAX_IN_FLIGHT,
    BaseEngine,
    JobResult,
    ProgressCallback,
)
from vidground.pipeline.extraction.planning import Job
from vidground.pipeline.extraction.request import ExtractionRequest
from vidground.storage.layout.text_packs import MAX_SENTENCES_PER_PACK
from vidground.storage.records import FeatureSet, VideoRecord
from vidground.storage.store import open_store

POLL_INTERVAL_SECONDS = 0.5
ABORT_CHECK_INTERVAL_SECONDS = 10  # while the cluster has no worker
RELEASE_TIMEOUT_SECONDS = 10
MAX_WORKER_LOSSES = 4  # per video

_SCHEDULER_LOST_MESSAGE = "The connection to the Dask scheduler was lost."


class _WorkerLostError(Exception):
    pass


class ClusterEngine(BaseEngine):
    """Assigns each video to the least loaded worker that has a free thread.

    The videos of a lost worker are reassigned here, because Dask leaves a task that is restricted
    to one worker pending forever once that worker is lost.
    """

    def __init__(
        self,
        request: ExtractionRequest,
        encoders: Mapping[FeatureSet, Encoder],
        cluster_spec: ClusterSpec,
        max_workers: int,
    ) -> None:
        self._config = worker.WorkerRunConfig.create(
            f"vidground-{secrets.token_hex(8)}", request, encoders
        )
        self.job_costs: Mapping[str, float] = {}  # by video id, where the duration is known
        self._thread_counts: dict[str, int] = {}  # by the address of each running worker
        self._assigned_costs: dict[str, list[float]] = defaultdict(list)
        self._progress_callbacks: dict[str, tuple[Job, ProgressCallback]] = {}
        self._workers_changed = threading.Condition()
        self._isolation_lock = threading.Lock()
        self._stopping = threading.Event()
        self._abort_reason: str | None = None
        with ExitStack() as stack:
            self._cluster = stack.enter_context(
                open_cluster(cluster_spec, request.device, max_workers)
            )
            self._client = self._cluster.client
            self._client.subscribe_topic(self._config.id, self._on_progress)
            monitor = threading.Thread(target=self._monitor_workers, name="monitor", daemon=True)
            stack.callback(self._release_engines)
            stack.callback(self.stop)
            monitor.start()
            # Invalid weights, or a store that workers cannot write to, fail before any job starts.
            list(self._map_calls(worker.load_engine, [()] * max(1, len(self._client.nthreads()))))
            self._stack = stack.pop_all()

    @property
    def capacity(self) -> int:
        return min(max(1, sum(self._thread_counts.values())), MAX_IN_FLIGHT)

    def run_job(self, job: Job, on_progress: ProgressCallback | None) -> JobResult:
        video = job.video
        if on_progress:
            self._progress_callbacks[ascii(video.id)] = job, on_progress
        try:
            return self._call(worker.run_job, job, cost=self.job_costs.get(video.id, 1))
        except _WorkerLostError:
            failure = (
                f"{MAX_WORKER_LOSSES} Dask workers died while processing it, possibly out of "
                "memory. Run again"
            )
        finally:
            self._progress_callbacks.pop(ascii(video.id), None)
        store = open_store(self._config.request.store)
        record = VideoRecord(video.id, str(video.path), None, None)
        commit_failure(store, record, failure, job.feature_sets)
        return JobResult(job, failure=failure)

    def store_sentences(self, feature_set: FeatureSet, sentences: Sequence[str]) -> Iterator[int]:
        by_length = sorted(sentences, key=len)
        packs = [
            by_length[i : i + MAX_SENTENCES_PER_PACK]
            for i in range(0, len(by_length), MAX_SENTENCES_PER_PACK)
        ]
        yield from self._map_calls(worker.store_sentences, [(feature_set, pack) for pack in packs])

    def stop(self) -> None:
        self._stopping.set()

    def close(self) -> None:
        self._stack.close()

    def _map_calls(
        self, function: Callable[..., Any], argument_lists: list[tuple[Any, ...]]
    ) -> Iterator[Any]:
        with ThreadPoolExecutor(min(len(argument_lists), MAX_IN_FLIGHT), "call") as pool:
            try:
                yield from pool.map(
                    lambda arguments: self._call(function, *arguments), argument_lists
                )
            except _WorkerLostError as error:
                self.stop()
                raise ClusterError(
                    "Dask workers repeatedly died while loading or running the networks. Give them "
                    "more memory, or run fewer encoders together."
                ) from error
            except GeneratorExit:
                pool.shutdown(wait=False, cancel_futures=True)
                raise
            except BaseException:
                self.stop()
                raise

    def _call(self, function: Callable[..., Any], *arguments: Any, cost: float = 1) -> Any:
        call = partial(function, self._config, *arguments)
        for loss_count in range(MAX_WORKER_LOSSES):
            # Calls that lost two workers run one at a time, to isolate the one that crashes them.
            isolation = self._isolation_lock if loss_count >= 2 else nullcontext()
            with isolation, suppress(_WorkerLostError), self._acquire_worker(cost) as address:
                return self._call_on_worker(address, call)
        raise _WorkerLostError

    def _call_on_worker(self, address: str, call: Callable[[], Any]) -> Any:
        try:
            future = self._client.submit(call, workers=[address], pure=False)
            # Polling `future.result(timeout)` instead would occasionally cancel its transfer.
            loop = self._client.loop.asyncio_loop  # type: ignore[union-attr]
            result_future = asyncio.run_coroutine_threadsafe(_await_result(future), loop)
            try:
                while address in self._thread_counts:
                    self._raise_if_stopped()
                    if wait([result_future], POLL_INTERVAL_SECONDS).done:
                        return result_future.result()
            finally:
                future.release()
        except KilledWorker as error:
            raise _WorkerLostError from error
        except (CancelledError, ClosedClientError, CommClosedError) as error:
            self._raise_if_stopped()
            raise ClusterError(_SCHEDULER_LOST_MESSAGE) from error
        raise _WorkerLostError

    @contextmanager
    def _acquire_worker(self, cost: float) -> Iterator[str]:
        with self._workers_changed:
            while not (available := self._list_available_workers()):
                self._raise_if_stopped()
                self._workers_changed.wait(POLL_INTERVAL_SECONDS)
            address = min(
                available, key=lambda w: sum(self._assigned_costs[w]) / self._thread_counts[w]
            )
            self._assigned_costs[address].append(cost)
        try:
            yield address
        finally:
            with self._workers_changed:
                self._assigned_costs[address].remove(cost)
                self._workers_changed.notify()

    def _list_available_workers(self) -> list[str]:
        return [
            address
            for address, thread_count in self._thread_counts.items()
            if len(self._assigned_costs[address]) < thread_count
        ]

    def _raise_if_stopped(self) -> None:
        if self._abort_reason:
            raise ClusterError(self._abort_reason)
        if self._stopping.is_set():
            raise CancelledError

    def _monitor_workers(self) -> None:
        """Refresh the worker list, and abort the run once no worker can join."""
        last_worker_seconds = last_check_seconds = time.monotonic()
        while not self._stopping.is_set() and not self._abort_reason:
            try:
                thread_counts = self._client.sync(self._client.scheduler.ncores_running)
            except (OSError, AttributeError, RuntimeError):  # the client is disconnected
                thread_counts = {}
            with self._workers_changed:
                self._thread_counts = thread_counts
                self._workers_changed.notify_all()
            now = time.monotonic()
            if thread_counts:
                last_worker_seconds = last_check_seconds = now
            elif self._client.status == "closed":
                self._abort_reason = _SCHEDULER_LOST_MESSAGE
            elif now > last_check_seconds + ABORT_CHECK_INTERVAL_SECONDS:
                last_check_seconds = now
                self._abort_reason = self._cluster.get_abort_reason(now - last_worker_seconds)
            self._stopping.wait(POLL_INTERVAL_SECONDS)

    def _on_progress(self, event: tuple[float, tuple[str, float]]) -> None:
        _, (key, fraction) = event
        if subscription := self._progress_callbacks.get(key):
            job, on_progress = subscription
            on_progress(job, fraction)

    def _release_engines(self) -> None:
        def request_release() -> None:
            with suppress(OSError, AttributeError, RuntimeError):  # the scheduler is lost
                self._client.run(worker.release_engine, self._config.id, on_error="ignore")

        thread = threading.Thread(target=request_release, daemon=True)
        thread.start()
        thread.join(RELEASE_TIMEOUT_SECONDS)


async def _await_result(future: Future) -> Any:
    return await future
