"""Extraction in this process, from a request to its report."""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, overload

from vidground.extractors.base import TextEncoder
from vidground.extractors.errors import EncoderError
from vidground.pipeline.annotations import Annotations
from vidground.pipeline.errors import ClusterError
from vidground.pipeline.extraction import commits
from vidground.pipeline.extraction.dry_run import ExtractionEstimate, estimate_extraction
from vidground.pipeline.extraction.engine import BaseEngine, Engine, JobResult
from vidground.pipeline.extraction.planning import ExtractionPlan, plan_extraction
from vidground.pipeline.extraction.progress import ProgressBar
from vidground.pipeline.extraction.request import Decoder, ExtractionRequest, IdScheme, Precision
from vidground.pipeline.recipes import EncoderSpec
from vidground.pipeline.videos.durations import describe_duration_mismatch
from vidground.pipeline.videos.ids import format_ids
from vidground.storage.backends.base import PathLike
from vidground.storage.errors import StoreError
from vidground.storage.records import FeatureSet, VideoRecord
from vidground.storage.store import Store, open_store

log = logging.getLogger("vidground.extraction")


@dataclass
class ExtractionReport:
    store: str
    feature_sets: list[FeatureSet]
    skipped: list[str]  # ids of videos that were already stored
    missing: list[str]  # annotated ids that match no file
    extracted: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # failure reason by video id
    sentences: int = 0  # newly stored, summed over the text sets
    video_seconds: float = 0.0
    elapsed_seconds: float = 0.0
    stopped: str | None = None  # the error that aborted the run, such as a full disk
    # By video id, for stored videos whose duration contradicts the annotated one.
    duration_mismatches: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # about features that may be unreliable
    truncated_sentences: dict[str, list[str]] = field(default_factory=dict)  # by set id
    skipped_sets: dict[str, str] = field(default_factory=dict)  # why a stored set is not updated

    @property
    def ok(self) -> bool:
        return not self.failed and not self.stopped

    def add_warning(self, warning: str) -> None:
        self.warnings.append(warning)
        log.warning("%s", warning)

    def add_result(self, result: JobResult) -> None:
        video = result.job.video
        if result.failure:
            self.failed[video.id] = result.failure
            log.warning("Failed: %s: %s", video.path, result.failure)
        else:
            self.extracted.append(video.id)
            self.video_seconds += result.duration_seconds
            for warning in result.warnings:
                self.add_warning(f"{video.id}: {warning}")
            if result.duration_seconds and (
                mismatch := describe_duration_mismatch(
                    result.duration_seconds, result.job.annotated_seconds
                )
            ):
                self.duration_mismatches[video.id] = mismatch


# One overload per value of `dry_run`, since it determines the return type.
@overload
def extract(
    paths: PathLike | Iterable[PathLike] = ...,
    *,
    store: PathLike | Store,
    encoders: EncoderSpec | Iterable[EncoderSpec] = ...,
    recipe: PathLike | None = ...,
    annotations: PathLike | Iterable[PathLike] | Annotations | None = ...,
    weights: Literal["random"] | None = ...,
    frame_rate: float | None = ...,
    shard: str | tuple[int, int] | None = ...,
    ids: IdScheme = ...,
    replace: bool = ...,
    device: str = ...,
    workers: int | None = ...,
    decoder: Decoder = ...,
    precision: Precision = ...,
    batch_size: int | None = ...,
    decoder_timeout: float = ...,
    dry_run: Literal[False] = ...,
    progress: bool = ...,
) -> ExtractionReport: ...


@overload
def extract(
    paths: PathLike | Iterable[PathLike] = ...,
    *,
    store: PathLike | Store,
    encoders: EncoderSpec | Iterable[EncoderSpec] = ...,
    recipe: PathLike | None = ...,
    annotations: PathLike | Iterable[PathLike] | Annotations | None = ...,
    weights: Literal["random"] | None = ...,
    frame_rate: float | None = ...,
    shard: str | tuple[int, int] | None = ...,
    ids: IdScheme = ...,
    replace: bool = ...,
    device: str = ...,
    workers: int | None = ...,
    decoder: Decoder = ...,
    precision: Precision = ...,
    batch_size: int | None = ...,
    decoder_timeout: float = ...,
    dry_run: Literal[True],
    progress: bool = ...,
) -> ExtractionEstimate: ...


def extract(
    paths: PathLike | Iterable[PathLike] = (),
    *,
    store: PathLike | Store,
    encoders: EncoderSpec | Iterable[EncoderSpec] = (),
    recipe: PathLike | None = ExtractionRequest.recipe,
    annotations: PathLike | Iterable[PathLike] | Annotations | None = None,
    weights: Literal["random"] | None = ExtractionRequest.weights,
    frame_rate: float | None = ExtractionRequest.frame_rate,
    shard: str | tuple[int, int] | None = None,
    ids: IdScheme = ExtractionRequest.ids,
    replace: bool = ExtractionRequest.replace,
    device: str = ExtractionRequest.device,
    workers: int | None = ExtractionRequest.workers,
    decoder: Decoder = ExtractionRequest.decoder,
    precision: Precision = ExtractionRequest.precision,
    batch_size: int | None = ExtractionRequest.batch_size,
    decoder_timeout: float = ExtractionRequest.decoder_timeout,
    dry_run: bool = False,
    progress: bool = True,
) -> ExtractionReport | ExtractionEstimate:
    """Extract the video and sentence features that are missing from `store`.

    The keywords are the options of `vidground extract`. Without `encoders` and `recipe`, every
    set of the store is updated. With `dry_run`, nothing is downloaded or written, and the result
    is an estimate. An error that prevents the run from starting is raised; a video that fails is
    listed in the report.
    """
    parsed_annotations = annotations if isinstance(annotations, Annotations) else None
    request = ExtractionRequest.parse(
        store=store.location if isinstance(store, Store) else store,
        videos=paths,
        encoders=encoders,
        recipe=recipe,
        annotations=None if parsed_annotations else annotations,
        weights=weights,
        frame_rate=frame_rate,
        shard=shard,
        ids=ids,
        replace=replace,
        device=device,
        workers=workers,
        decoder=decoder,
        precision=precision,
        batch_size=batch_size,
        decoder_timeout=decoder_timeout,
    )
    if dry_run:
        return estimate_extraction(request, parsed_annotations)
    return run_plan(request, plan_extraction(request, annotations=parsed_annotations), progress)


def _start_report(request: ExtractionRequest, plan: ExtractionPlan) -> ExtractionReport:
    """Record the moved files and the id collisions, which need no engine."""
    report = ExtractionReport(request.store, list(plan.encoders), [], plan.missing_ids)
    report.duration_mismatches |= plan.duration_mismatches
    report.skipped_sets |= plan.skipped_sets
    report.warnings += plan.warnings
    if not (plan.changed_records or plan.completed_videos or plan.collisions):
        return report
    store, completed_ids = open_store(request.store), {video.id for video in plan.completed_videos}

    def commit_record(record: VideoRecord) -> None:
        try:
            commits.commit_record(store, record, request.replace)
        except commits.VideoIdCollisionError as error:  # with a concurrent run
            if record.video_id in completed_ids:
                report.failed[record.video_id] = str(error)
        except StoreError:  # a read-only store is usable if it serves this content already
            if commits.StoredVideo.read(store, record.video_id).has_other_content(record.digest):
                raise

    store.backend.map(commit_record, plan.changed_records)
    for job, reason in plan.collisions.items():
        report.add_result(JobResult(job, failure=reason))
        with suppress(StoreError):  # the report has the failure
            if record := job.video.cached_record:
                commits.commit_failure(store, record, reason, job.feature_sets)
    if completed_ids:
        for feature_set in plan.encoders.keys() - plan.required_encoders.keys():
            store.add_feature_set(feature_set)  # writes only if `verify --repair` deleted it
    report.skipped = sorted(completed_ids - report.failed.keys())
    return report


def _report_encoder_limits(report: ExtractionReport, plan: ExtractionPlan) -> None:
    for feature_set, encoder in plan.required_encoders.items():
        for warning in encoder.list_warnings():
            report.add_warning(warning)
        sentences = list(plan.sentences.get(feature_set, ()))
        if (
            sentences
            and isinstance(encoder, TextEncoder)
            and (truncated := encoder.find_truncated_sentences(sentences))
        ):
            report.truncated_sentences[feature_set.id] = truncated


def run_plan(
    request: ExtractionRequest,
    plan: ExtractionPlan,
    progress: bool = True,
    engine: BaseEngine | None = None,
) -> ExtractionReport:
    """Execute `plan` on `engine`, or by default on a new engine in this process."""
    start_seconds = time.monotonic()
    report = _start_report(request, plan)
    if encoders := plan.required_encoders:
        sentence_count = sum(map(len, plan.sentences.values()))
        with (
            engine or Engine(request, encoders) as engine,
            ProgressBar(plan.jobs, sentence_count, progress) as progress_bar,
        ):
            try:
                _report_encoder_limits(report, plan)
                for result in engine.run_jobs(plan.jobs, progress_bar.update_job):
                    report.add_result(result)
                    progress_bar.finish_job(result.job)
                for feature_set, sentences in plan.sentences.items():
                    for count in engine.store_sentences(feature_set, sentences):
                        report.sentences += count
                        progress_bar.add_sentences(count)
            except (StoreError, EncoderError, ClusterError) as error:
                report.stopped = str(error)
    if mismatched_ids := sorted(report.duration_mismatches):
        log.warning("The duration contradicts the annotations: %s", format_ids(mismatched_ids))
    report.elapsed_seconds = time.monotonic() - start_seconds
    return report
