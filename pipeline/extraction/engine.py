"""The extraction engine: decode each video once, run its encoders, commit its rows."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.metadata import distributions
from itertools import islice
from typing import Self

import torch

from vidground.extractors.base import Encoder
from vidground.extractors.encoders.speech import SpeechEncoder
from vidground.extractors.runtime.allocator import configure_allocator
from vidground.extractors.runtime.devices import count_usable_cores, select_device
from vidground.extractors.runtime.runner import Features, Runner
from vidground.pipeline.decoding.backends.base import DecodeRequest
from vidground.pipeline.decoding.probe import Probe
from vidground.pipeline.decoding.reader import select_software_backend
from vidground.pipeline.decoding.worker.client import DecoderProcess
from vidground.pipeline.decoding.worker.messages import FrameBatch
from vidground.pipeline.errors import DecoderCrashError, VideoError
from vidground.pipeline.extraction import commits
from vidground.pipeline.extraction.batching import Batcher
from vidground.pipeline.extraction.comparison import is_up_to_date
from vidground.pipeline.extraction.decoder_pool import DecoderPool
from vidground.pipeline.extraction.planning import Job
from vidground.pipeline.extraction.repeated_frames import RepeatedFrameCounter
from vidground.pipeline.extraction.request import ExtractionRequest
from vidground.pipeline.extraction.speech.encoding import SpeechEncoding, SpeechModel
from vidground.pipeline.extraction.video_encoding import VideoEncoding, prefers_yuv
from vidground.pipeline.features.text import encode_sentences
from vidground.pipeline.videos.durations import validate_annotated_duration
from vidground.pipeline.videos.sidecars import has_changed_sidecar
from vidground.storage.errors import InvalidFeaturesError
from vidground.storage.layout.nodes import cast_for_storage
from vidground.storage.layout.text_packs import MAX_SENTENCES_PER_PACK
from vidground.storage.records import FeatureSet, VideoRecord
from vidground.storage.store import open_store
from vidground.storage.transcripts import Transcript

MAX_DEFAULT_DECODERS = 24
MAX_CPU_INFERENCE_THREADS = 16
GPU_INFERENCE_THREADS = 2  # one launches a batch while the other waits for its results
MAX_IN_FLIGHT = 2048
EXTRA_VIDEOS_IN_FLIGHT = 16  # queued or awaiting their last batch, so that batches span videos

type ProgressCallback = Callable[[Job, float], None]


@dataclass(frozen=True)
class JobResult:
    job: Job
    duration_seconds: float = 0.0
    failure: str | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class _DecodedVideo:
    """A video whose windows have all been submitted."""

    frames: VideoEncoding | None
    speech: SpeechEncoding
    duration_seconds: float
    backends: set[str]
    warnings: tuple[str, ...]

    def collect_results(self, feature_set: FeatureSet) -> tuple[Features, Transcript | None]:
        if self.frames and feature_set not in self.speech.models:
            return self.frames.collect_rows(feature_set), None
        return self.speech.collect_results(feature_set)


class BaseEngine(ABC):
    """An `Engine`, or a proxy for one or many."""

    @property
    @abstractmethod
    def capacity(self) -> int:
        """How many videos may be in flight now."""

    @abstractmethod
    def run_job(self, job: Job, on_progress: ProgressCallback | None) -> JobResult:
        """Extract one video. Several threads call this at once."""

    @abstractmethod
    def store_sentences(self, feature_set: FeatureSet, sentences: Sequence[str]) -> Iterator[int]:
        """Commit the sentences a pack at a time, yielding each pack's size."""

    @abstractmethod
    def stop(self) -> None:
        """Cancel the videos in flight, from any thread. `run_jobs` raises CancelledError."""

    @abstractmethod
    def close(self) -> None:
        """Stop, and release all resources. It is idempotent."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run_jobs(
        self, jobs: Iterable[Job], on_progress: ProgressCallback | None = None
    ) -> Iterator[JobResult]:
        """Yield each job's result once it is committed. `jobs` is consumed as capacity allows.

        An error that is not one video's, such as a full disk, is raised and stops the engine.
        """
        remaining = iter(jobs)
        in_flight: set[Future[JobResult]] = set()
        with ThreadPoolExecutor(MAX_IN_FLIGHT, "video") as pool:
            try:
                while True:
                    for job in islice(remaining, max(0, self.capacity - len(in_flight))):
                        in_flight.add(pool.submit(self.run_job, job, on_progress))
                    if not in_flight:
                        return
                    done, in_flight = wait(in_flight, 1, FIRST_COMPLETED)  # capacity may grow
                    for future in sorted(done, key=lambda f: f.exception() is not None):
                        yield future.result()
            except BaseException:
                self.stop()
                raise


class Engine(BaseEngine):
    """Holds the networks and the decoder processes, for any number of consecutive runs.

    The networks of `encoders` load before the store is opened, so that invalid weights stop the
    run with nothing written. `core_count` is this engine's share of the machine.
    """

    def __init__(
        self,
        request: ExtractionRequest,
        encoders: Mapping[FeatureSet, Encoder],
        core_count: int | None = None,
    ) -> None:
        configure_allocator()
        self._request, self._device = request, select_device(request.device)
        self._default_thread_count = torch.get_num_threads()
        # torch's own count excludes hyperthreads and honors OMP_NUM_THREADS.
        inference_cores = core_count or min(count_usable_cores(), self._default_thread_count)
        core_count = core_count or count_usable_cores()
        self._decoder_count = 0
        if any(feature_set.kind == "video" for feature_set in encoders):
            self._decoder_count = request.workers or min(core_count, MAX_DEFAULT_DECODERS)
        self._decoders = DecoderPool(self._decoder_count, core_count, request.decoder_timeout)
        if self._device.type == "cpu":  # a batch on each core is faster than one across all
            worker_count = min(inference_cores, MAX_CPU_INFERENCE_THREADS)
            self._batcher = Batcher(worker_count, inference_cores // worker_count)
        else:
            self._batcher = Batcher(GPU_INFERENCE_THREADS, 1)
        self._stopping = threading.Event()
        try:
            torch.set_num_threads(1)  # more would contend with the starting decoder processes
            self._runners = {
                feature_set: Runner(encoder, self._device, request.precision, request.batch_size)
                for feature_set, encoder in encoders.items()
                if not isinstance(encoder, SpeechEncoder)
            }
            self._speech_models = {
                feature_set: SpeechModel(encoder, self._device, request, self._stopping)
                for feature_set, encoder in encoders.items()
                if isinstance(encoder, SpeechEncoder)
            }
            self.store = open_store(request.store, create=True)
            for feature_set in encoders:
                self.store.add_feature_set(feature_set)
        except BaseException:
            self.close()
            raise
        torch.set_num_threads(self._default_thread_count)

    @property
    def capacity(self) -> int:
        return self._decoder_count + EXTRA_VIDEOS_IN_FLIGHT

    def close(self) -> None:
        self.stop()
        self._decoders.close()
        torch.set_num_threads(self._default_thread_count)

    def stop(self) -> None:
        self._stopping.set()
        self._decoders.stop()
        self._batcher.close()

    def store_sentences(self, feature_set: FeatureSet, sentences: Sequence[str]) -> Iterator[int]:
        runner = self._runners[feature_set]
        by_length = sorted(sentences, key=len)
        for start in range(0, len(by_length), MAX_SENTENCES_PER_PACK):
            if self._stopping.is_set():
                raise CancelledError
            features = encode_sentences(runner, by_length[start : start + MAX_SENTENCES_PER_PACK])
            provenance = runner.provenance | _get_versions("transformers")
            self.store.write_text(feature_set, features, provenance)
            yield len(features)

    def run_job(self, job: Job, on_progress: ProgressCallback | None) -> JobResult:
        video = job.video
        record = VideoRecord(video.id, str(video.path), None, None)

        def identify_and_probe(decoder: DecoderProcess) -> Probe:
            nonlocal record
            record = video.create_record(self.store.get_video_record(video.id))
            # Another process may have committed this id since the plan was made.
            stored = commits.StoredVideo.read(self.store, video.id)
            stored.validate_replacement(record, self._request.replace)
            probe = decoder.probe_video(video.path, video.frame_rate)
            record = commits.add_probe_result(record, probe.min_decoding_revision)
            return probe

        def is_missing(feature_set: FeatureSet) -> bool:
            entry = self.store.find_entry(feature_set, video.id, record.digest)
            return not (entry and is_up_to_date(entry, record)) or has_changed_sidecar(
                entry, video.path, feature_set
            )

        failed_sets = job.feature_sets
        try:
            with self._batcher.register_producer():
                probe = self._decoders.call(identify_and_probe)
                if not (feature_sets := list(filter(is_missing, job.feature_sets))):
                    commits.commit_record(self.store, record, self._request.replace)
                    return JobResult(job)
                if probe.has_packet_times:  # otherwise only decoding gives the duration
                    validate_annotated_duration(probe.expected_seconds, job.annotated_seconds)
                decoded = self._decode_video(job, feature_sets, probe, on_progress)
            rows_by_set, transcripts, errors = {}, {}, decoded.speech.errors
            for s in feature_sets:
                if s not in errors:
                    rows, transcripts[s] = decoded.collect_results(s)
                    rows_by_set[s] = cast_for_storage(rows, s.dtype, f"{video.id!r} in {s}")
            if video.create_record(record).digest != record.digest:
                raise VideoError("it changed while it was being read. Run again")
            if rows_by_set:
                commits.commit_rows(
                    self.store,
                    record,
                    rows_by_set,
                    {s: self._describe_provenance(s, decoded.backends) for s in rows_by_set},
                    decoded.duration_seconds,
                    self._request.replace,
                    transcripts,
                )
            if errors:
                failed_sets = tuple(errors)
                raise errors[failed_sets[0]]
        except (VideoError, InvalidFeaturesError) as error:
            if self._stopping.is_set():
                raise CancelledError from error  # `stop` killed its decoder
            commits.commit_failure(self.store, record, str(error), failed_sets)
            return JobResult(job, failure=str(error))
        return JobResult(job, decoded.duration_seconds, warnings=decoded.warnings)

    def _describe_provenance(self, feature_set: FeatureSet, backends: set[str]) -> dict[str, str]:
        if model := self._speech_models.get(feature_set):
            versions = _get_versions("transformers")
            return model.runner.provenance | _describe_backends({"pyav"}) | versions
        return self._runners[feature_set].provenance | _describe_backends(backends)

    def _decode_video(
        self,
        job: Job,
        feature_sets: Sequence[FeatureSet],
        probe: Probe,
        on_progress: ProgressCallback | None,
    ) -> _DecodedVideo:
        """Decode the frames and then the audio, and submit their windows."""
        frame_sets = [s for s in feature_sets if s in self._runners]
        speech_models = {s: self._speech_models[s] for s in feature_sets if s not in frame_sets}
        frame_share = len(frame_sets) / len(feature_sets)

        def report_progress(start: float, share: float, decoded_seconds: float) -> None:
            if on_progress:
                on_progress(job, start + share * min(decoded_seconds / probe.expected_seconds, 1))

        repeats = RepeatedFrameCounter({s: self._runners[s].encoder for s in frame_sets})
        frames, backends, duration_seconds = None, set[str](), round(probe.expected_seconds, 9)
        # Without a segment, only decoding gives the duration that the video's other sets have.
        if frame_sets or (probe.stream and not probe.segment):
            frames, backends = self._decode_with_fallback(
                job, frame_sets, probe, repeats, partial(report_progress, 0, frame_share)
            )
            duration_seconds = frames.duration_seconds
        validate_annotated_duration(duration_seconds, job.annotated_seconds)
        speech = SpeechEncoding(
            speech_models, self._batcher, self._decoders, job.video, probe, duration_seconds
        )
        speech.read_inputs(partial(report_progress, frame_share, 1 - frame_share))
        warnings = tuple(repeats.list_warnings())
        return _DecodedVideo(frames, speech, duration_seconds, backends, warnings)

    def _decode_with_fallback(
        self,
        job: Job,
        feature_sets: Sequence[FeatureSet],
        probe: Probe,
        repeats: RepeatedFrameCounter,
        report_progress: Callable[[float], None],
    ) -> tuple[VideoEncoding, set[str]]:
        """Decode in segments where possible. Only a sequential PyAV pass can reject a video."""
        prefer_yuv, decoder = prefers_yuv(self._device), self._request.decoder
        is_half = self._device.type == "cuda" and self._request.precision == "auto"

        def decode(probe: Probe, backend: str) -> tuple[VideoEncoding, set[str]]:
            runners = {feature_set: self._runners[feature_set] for feature_set in feature_sets}
            resize_dtype = torch.float16 if is_half else torch.float32
            encoding = VideoEncoding(
                runners, self._batcher, probe.geometry, self._device, resize_dtype
            )
            request = DecodeRequest(
                job.video.path, job.video.frame_rate, probe, backend, encoding.windows, prefer_yuv
            )

            def add_batch(batch: FrameBatch) -> None:
                repeats.add_frames(batch.times)
                encoding.add_batch(batch)

            return encoding, self._decoders.decode(request, add_batch, report_progress)

        try:
            return decode(probe, select_software_backend(probe, decoder, prefer_yuv))
        except VideoError as error:
            if not probe.segment or decoder == "decord" or isinstance(error, DecoderCrashError):
                raise
        return decode(replace(probe, segment=None), "pyav")


def _describe_backends(backends: set[str]) -> dict[str, str]:
    libraries = sorted({name if name in ("decord", "pillow") else "av" for name in backends})
    return {"decoder": "+".join(sorted(backends))} | _get_versions("vidground", *libraries)


@cache
def _get_versions(*libraries: str) -> dict[str, str]:
    """Of those that are installed: vidground may run from a checkout."""
    return {name: package.version for name in libraries for package in distributions(name=name)}
