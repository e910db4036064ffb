"""The features, splits and record of a run. Preparation writes nothing."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vidground._core.version import get_version
from vidground.grounding.data.feature_cache import VideoIndex
from vidground.grounding.data.roles import select_text_sources, select_video_sets
from vidground.grounding.data.splits import Splits, make_splits
from vidground.grounding.evaluation.queries import get_dropped_queries, get_labeled_queries
from vidground.grounding.inference.run_directory import RunDirectory, RunRecord
from vidground.grounding.models.base import ModelInputs
from vidground.grounding.models.pyramid.settings import IMAGE_TEXT
from vidground.grounding.models.registry import DEFAULT_PRESET, get_model_spec, resolve_settings
from vidground.grounding.models.settings import VIDEO, Settings
from vidground.grounding.training.initialization import InitialRun
from vidground.grounding.training.request import TrainingRequest
from vidground.pipeline.annotations import Query, read_annotations
from vidground.pipeline.features.text import TextFeatureProvider
from vidground.storage.store import open_store


@dataclass(frozen=True)
class ResolvedRequest:
    request: TrainingRequest
    model_name: str
    settings: Settings  # before the model derives any from the data
    initial_run: InitialRun | None
    command: str

    def open_video_index(self) -> tuple[VideoIndex, TrainingRequest]:
        """Return the index, and the request with the initial run's feature sets."""
        request, roles = self.request, self.settings.get_roles()
        store = open_store(request.store)
        if self.initial_run:
            request = self.initial_run.fill_features(request, store, roles)
        return VideoIndex(store, select_video_sets(store, roles, request.video_features)), request


@dataclass(frozen=True)
class PreparedRun:
    record: RunRecord
    settings: Settings
    index: VideoIndex
    text_sources: dict[str, TextFeatureProvider]
    splits: Splits
    dropped_query_count: int


def prepare_run(resolved: ResolvedRequest, device: str) -> PreparedRun:
    """Raises for any error in the store, the features or the annotations."""
    index, request = resolved.open_video_index()
    network_type, initial_run = get_model_spec(resolved.model_name).network, resolved.initial_run
    train = read_annotations(request.train)
    val = read_annotations(request.val) if request.val else None
    queries_by_split = (
        get_labeled_queries(train, "training"),
        get_labeled_queries(val, "validation") if val else [],
    )
    splits = make_splits(
        index, *queries_by_split, resolved.settings.seed, not request.no_validation
    )
    stride_seconds = min(s.stride_seconds or 0 for s in index.sets[VIDEO])
    settings = network_type.derive_settings(resolved.settings, splits.training, stride_seconds)
    settings = _restore_derived_settings(resolved, settings)
    text_sources = select_text_sources(
        index.store,
        resolved.settings.get_roles(),
        request.text_features,
        device,
        index.sets.get(IMAGE_TEXT, ()),
    )
    sentences = [query.sentence for query in splits.training_queries]
    inputs = ModelInputs(
        index.sets,
        {role: source.feature_set for role, source in text_sources.items()},
        index.get_widths()
        | {
            role: len(source.get_features(sentences[:1])[0].pooled)
            for role, source in text_sources.items()
        },
        network_type.build_vocabulary(settings, sentences),
    )
    if initial_run:
        inputs = replace(inputs, vocabulary=initial_run.record.inputs.vocabulary)
        initial_run.warn_on_leakage(index, splits)
    record = RunRecord(
        model_name=resolved.model_name,
        settings=settings.model_dump(mode="json"),
        validation_video_ids=sorted({query.video_id for query in splits.validation}),
        data_digest=splits.compute_digest(),
        inputs=inputs,
        entry_digests=index.compute_entry_digests(splits.durations_seconds),
        training_sentences=list(dict.fromkeys(sentences)),
        experiment_digest=_compute_experiment_digest(resolved, inputs, queries_by_split),
        init_from=initial_run.relative_path if initial_run else None,
        initial_experiment_digest=initial_run.experiment_digest if initial_run else "",
        early_stopping=request.early_stopping,
        command=resolved.command,
        preset=request.preset or (initial_run.record.preset if initial_run else DEFAULT_PRESET),
        version=get_version(),
    )
    dropped_count = sum(len(get_dropped_queries(split)) for split in (train, val) if split)
    return PreparedRun(record, settings, index, text_sources, splits, dropped_count)


def _restore_derived_settings(resolved: ResolvedRequest, settings: Settings) -> Settings:
    """A run resumes with its stored values, which an earlier release may have chosen otherwise."""
    directory = RunDirectory(resolved.request.out)
    derived_keys = [key for key, value in resolved.settings if getattr(settings, key) != value]
    if not (derived_keys and directory.has_results()):
        return settings
    record = directory.read_record()
    if record.model_name != resolved.model_name:
        return settings
    stored = {key: record.settings[key] for key in derived_keys if key in record.settings}
    return resolve_settings(resolved.model_name, overrides=dict(settings) | stored)


def _compute_experiment_digest(
    resolved: ResolvedRequest, inputs: ModelInputs, queries_by_split: Sequence[Sequence[Query]]
) -> str:
    """A digest that is equal for runs that differ only in their seed."""
    request, initial_run = resolved.request, resolved.initial_run
    identity = [
        resolved.model_name,
        resolved.settings.model_dump(mode="json", exclude={"seed"}),
        str(inputs),
        [[(q.video_id, q.sentence, q.spans_seconds) for q in split] for split in queries_by_split],
        request.no_validation,
        request.early_stopping,
        initial_run and initial_run.experiment_digest,
    ]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()
