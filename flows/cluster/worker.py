"""The worker side of a Dask cluster: one engine per run, cached between its tasks."""

import gc
import pickle
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from distributed import get_worker

from vidground._core.plugins import add_import_directories, get_import_directory
from vidground.extractors.base import Encoder
from vidground.extractors.errors import EncoderError
from vidground.extractors.registry import register_encoder
from vidground.pipeline.extraction.engine import Engine, JobResult
from vidground.pipeline.extraction.planning import Job
from vidground.pipeline.extraction.request import ExtractionRequest
from vidground.pipeline.features.feature_sets import create_feature_set
from vidground.storage.records import FeatureSet

IDLE_TIMEOUT_SECONDS = 120  # a killed driver cannot release its engine
PROGRESS_INTERVAL_SECONDS = 2


@dataclass(frozen=True)
class WorkerRunConfig:
    """The arguments of a run's engine. `id` is also the topic of its progress events."""

    id: str
    request: ExtractionRequest
    # Bytes, since the scheduler and the worker's event loop must not import a user's module.
    pickled_encoders: bytes
    import_directories: tuple[str, ...]  # of users' modules

    @classmethod
    def create(
        cls, run_id: str, request: ExtractionRequest, encoders: Mapping[FeatureSet, Encoder]
    ) -> Self:
        directories = map(get_import_directory, _list_custom_types(encoders))
        return cls(run_id, request, pickle.dumps(dict(encoders)), (*filter(None, directories),))

    def load_encoders(self) -> dict[FeatureSet, Encoder]:
        add_import_directories(self.import_directories)
        try:
            encoders: dict[FeatureSet, Encoder] = pickle.loads(self.pickled_encoders)
        except (ImportError, AttributeError) as error:
            raise EncoderError(
                f"The worker {get_worker().address} cannot import an encoder: {error}. Install "
                f"its module there, or share {', '.join(self.import_directories)} with it."
            ) from error
        for encoder_type in _list_custom_types(encoders):
            register_encoder(encoder_type)  # this sets a default `name`
        return encoders


def _list_custom_types(encoders: Mapping[FeatureSet, Encoder]) -> list[type[Encoder]]:
    return [type(e) for e in encoders.values() if not type(e).__module__.startswith("vidground.")]


@dataclass
class _CachedEngine:
    engine: Engine
    reference_count: int = 0
    last_used_seconds: float = 0.0


_engine_cache: dict[str, _CachedEngine] = {}
_lock = threading.RLock()


def load_engine(config: WorkerRunConfig) -> None:
    with _acquire_engine(config):
        pass


def run_job(config: WorkerRunConfig, job: Job) -> JobResult:
    worker, next_report_seconds = get_worker(), 0.0

    def report_progress(job: Job, fraction: float) -> None:
        nonlocal next_report_seconds
        if time.monotonic() > next_report_seconds:
            next_report_seconds = time.monotonic() + PROGRESS_INTERVAL_SECONDS
            worker.log_event(config.id, [ascii(job.video.id), fraction])

    with _acquire_engine(config) as engine:
        return engine.run_job(job, report_progress)


def store_sentences(config: WorkerRunConfig, feature_set: FeatureSet, sentences: list[str]) -> int:
    with _acquire_engine(config) as engine:
        return sum(engine.store_sentences(feature_set, sentences))


def release_engine(run_id: str) -> None:
    """Cancel the run's videos in flight and free its networks, without blocking."""
    threading.Thread(target=_close_engine, args=[run_id], daemon=True).start()


@contextmanager
def _acquire_engine(config: WorkerRunConfig) -> Iterator[Engine]:
    with _lock:
        if config.id not in _engine_cache:
            _validate_encoders(encoders := config.load_encoders())
            core_count = get_worker().state.nthreads
            engine = Engine(config.request, encoders, core_count)
            _engine_cache[config.id] = _CachedEngine(engine)
            threading.Thread(target=_close_when_idle, args=[config.id], daemon=True).start()
        cached = _engine_cache[config.id]
        cached.reference_count += 1
    try:
        yield cached.engine
    finally:
        with _lock:
            cached.reference_count -= 1
            cached.last_used_seconds = time.monotonic()


def _validate_encoders(encoders: Mapping[FeatureSet, Encoder]) -> None:
    for feature_set, encoder in encoders.items():
        if create_feature_set(encoder) != feature_set:
            raise EncoderError(
                f"The worker {get_worker().address} cannot produce {feature_set}: its weights or "
                "its version of vidground or of the encoder differ from the driver's. Install the "
                "same on both."
            )


def _close_when_idle(run_id: str) -> None:
    while run_id in _engine_cache:
        time.sleep(IDLE_TIMEOUT_SECONDS / 10)
        with _lock:
            cached = _engine_cache.get(run_id)
            if not cached or cached.reference_count:
                continue
            if time.monotonic() > cached.last_used_seconds + IDLE_TIMEOUT_SECONDS:
                _close_engine(run_id)


def _close_engine(run_id: str) -> None:
    with _lock:
        if run_id in _engine_cache:
            _engine_cache.pop(run_id).engine.close()
    gc.collect()
    torch.cuda.empty_cache()
