"""Determines the remaining work. Planning loads no network, and stores only probe results."""

import dataclasses
import logging
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vidground.extractors.base import Encoder
from vidground.extractors.runtime.devices import select_device
from vidground.pipeline.annotations import Annotations, read_annotations
from vidground.pipeline.decoding.backends import decord
from vidground.pipeline.errors import InputError
from vidground.pipeline.extraction.comparison import VideoComparison, compare_videos
from vidground.pipeline.extraction.encoder_selection import select_request_encoders
from vidground.pipeline.extraction.request import ExtractionRequest
from vidground.pipeline.extraction.selection import VideoSelection, select_videos
from vidground.pipeline.videos.discovery import VideoFile, select_shard, sort_largest_first
from vidground.pipeline.videos.durations import describe_duration_mismatch
from vidground.storage.records import FeatureSet, VideoRecord
from vidground.storage.store import Store, find_store

log = logging.getLogger("vidground.planning")

ANNOTATION_SUFFIXES = (".json", ".jsonl", ".txt", ".csv", ".tsv")


@dataclass(frozen=True)
class Job:
    """A video and the feature sets that have no current entry for it."""

    video: VideoFile
    feature_sets: tuple[FeatureSet, ...]
    annotated_seconds: float | None = None


@dataclass(frozen=True)
class ExtractionPlan:
    encoders: dict[FeatureSet, Encoder]
    jobs: list[Job]  # largest first
    sentences: dict[FeatureSet, list[str]]  # the sentences missing from each text set
    completed_videos: list[VideoFile] = field(default_factory=list)
    missing_ids: list[str] = field(default_factory=list)  # annotated ids that match no file
    changed_records: list[VideoRecord] = field(default_factory=list)  # moved or restored files
    collisions: dict[Job, str] = field(default_factory=dict)  # the reason for each rejected job
    duration_mismatches: dict[str, str] = field(default_factory=dict)  # of completed videos, by id
    skipped_sets: dict[str, str] = field(default_factory=dict)  # why a stored set is not updated
    warnings: list[str] = field(default_factory=list)  # logged already

    @property
    def required_encoders(self) -> dict[FeatureSet, Encoder]:
        """The encoders that have at least one video or sentence to encode."""
        required = {feature_set for job in self.jobs for feature_set in job.feature_sets}
        return {s: e for s, e in self.encoders.items() if s in required or s in self.sentences}


@dataclass(frozen=True)
class VideoPlan:
    """The result of comparing videos with a store, which needs no encoder or weights."""

    jobs: list[Job]
    completed_videos: list[VideoFile]
    changed_records: list[VideoRecord]
    collisions: dict[Job, str] = field(default_factory=dict)  # the reason for each rejected job
    duration_mismatches: dict[str, str] = field(default_factory=dict)  # of completed videos, by id

    def with_encoders(self, encoders: Mapping[FeatureSet, Encoder]) -> ExtractionPlan:
        """Return an executable plan. `encoders` must cover the feature sets of `jobs`."""
        return ExtractionPlan(
            dict(encoders),
            self.jobs,
            {},
            self.completed_videos,
            [],
            self.changed_records,
            self.collisions,
            self.duration_mismatches,
        )


def plan_extraction(
    request: ExtractionRequest, download: bool = True, annotations: Annotations | None = None
) -> ExtractionPlan:
    """Raises for any error that would abort the whole run.

    Without `download`, nothing is written, and the id of a set whose weights are not cached is a
    guess, so the plan is valid only for an estimate. `annotations` is used if the request names no
    annotation file.
    """
    store = find_store(request.store)
    encoder_selection = select_request_encoders(request, store)
    encoders = encoder_selection.encoders
    select_device(request.device)
    if request.decoder == "decord" and not decord.is_installed():
        raise InputError("decord has no build for this platform. Use the decoder auto or pyav.")
    has_video_encoder = any(encoder.kind == "video" for encoder in encoders)
    if not has_video_encoder and not request.annotations and annotations is None:
        raise InputError(f"{encoders[0].name} encodes sentences, so it needs --annotations.")
    files = [file for path in request.annotations for file in _list_annotation_files(path)]
    annotations = read_annotations(files) if files else annotations
    if annotations and not annotations.queries:
        raise InputError("`annotations` has no queries, so it selects no video or sentence.")
    selection = select_videos(request, annotations) if has_video_encoder else VideoSelection()
    if annotations is None:
        paired_encoders = {
            paired for encoder in encoders for paired in encoder.get_paired_encoders()
        }
        if unused_names := [
            e.name for e in encoders if e.kind == "text" and e not in paired_encoders
        ]:
            log.info("Without annotations there are no sentences for %s.", ", ".join(unused_names))
        encoders = [encoder for encoder in encoders if encoder.kind == "video"]
    encoders_by_set = {encoder_selection.get_feature_set(e, download): e for e in encoders}
    warnings = encoder_selection.warn_about_second_sets(encoders_by_set)

    shard_index, shard_count = request.shard
    shard_sentences = (
        [s for s in annotations.sentences if _get_shard_index(s, shard_count) == shard_index]
        if annotations
        else []
    )
    sentences = {}
    for feature_set in encoders_by_set:
        if feature_set.kind == "text":
            stored = store.list_sentences(feature_set) if store else set()
            if missing_sentences := [
                sentence for sentence in shard_sentences if sentence not in stored
            ]:
                sentences[feature_set] = missing_sentences
    shard_videos = sort_largest_first(select_shard(selection.videos, shard_index, shard_count))
    plan = plan_videos(
        shard_videos,
        encoders_by_set,
        store,
        replace=request.replace,
        annotated_seconds=selection.annotated_seconds,
        decoder_timeout=request.decoder_timeout,
        read_only=not download,
    ).with_encoders(encoders_by_set)
    plan = dataclasses.replace(
        plan,
        sentences=sentences,
        missing_ids=selection.missing_ids,
        skipped_sets=encoder_selection.skipped_sets,
        warnings=warnings,
    )
    encoder_selection.validate_weights(plan.required_encoders, download)
    return plan


def _list_annotation_files(path: Path) -> list[Path]:
    """Expand a directory to its files. Only extraction allows this, since it reads every split."""
    if not (directory := path.expanduser()).exists():
        raise InputError(f"There are no annotations at {path}. Check the path.")
    if not directory.is_dir():
        return [path]
    files = [file for file in directory.glob("[!.]*") if file.suffix.lower() in ANNOTATION_SUFFIXES]
    if not files:
        raise InputError(f"The directory {path} has no {', '.join(ANNOTATION_SUFFIXES)} file.")
    return sorted(files)


def _get_shard_index(sentence: str, shard_count: int) -> int:
    return zlib.crc32(sentence.encode(errors="surrogatepass")) % shard_count


def plan_videos(
    videos: Sequence[VideoFile],
    feature_sets: Iterable[FeatureSet],
    store: Store | None,
    *,
    replace: bool = False,
    annotated_seconds: Mapping[str, float] | None = None,
    decoder_timeout: float = ExtractionRequest.decoder_timeout,
    read_only: bool = False,
) -> VideoPlan:
    """Partition `videos`, in order, into jobs, completed videos and id collisions.

    Text sets are ignored. `store` is None if it does not exist yet. An unreadable video becomes a
    job, which fails. A file that has entries of an earlier decoding revision is probed, and the
    result is stored unless `read_only` is set.
    """
    video_sets = tuple(feature_set for feature_set in feature_sets if feature_set.kind == "video")
    comparisons = (
        compare_videos(videos, video_sets, store, replace, decoder_timeout, read_only)
        if store
        else [VideoComparison(video, video_sets) for video in videos]
    )
    plan = VideoPlan([], [], [])
    for comparison in comparisons:
        video, entries = comparison.video, comparison.entries
        job = Job(video, comparison.missing_sets, (annotated_seconds or {}).get(video.id))
        if comparison.collision:
            plan.collisions[job] = comparison.collision
            continue
        if changed_record := comparison.get_changed_record():
            plan.changed_records.append(changed_record)
        if job.feature_sets:
            plan.jobs.append(job)
            continue
        plan.completed_videos.append(video)
        for entry in entries.values():
            if mismatch := describe_duration_mismatch(
                entry.duration_seconds, job.annotated_seconds
            ):
                plan.duration_mismatches[video.id] = mismatch
    return plan
