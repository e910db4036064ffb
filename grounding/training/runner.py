"""The `train` entry point: the epoch loop and checkpointing."""

import atexit
import logging
import os
import resource
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list

from vidground.extractors.runtime.allocator import configure_allocator
from vidground.extractors.runtime.devices import select_device
from vidground.grounding.data.feature_cache import FeatureCache
from vidground.grounding.data.loader import BatchLoader
from vidground.grounding.data.roles import FeatureSpecs
from vidground.grounding.data.splits import Splits
from vidground.grounding.evaluation.evaluator import (
    FixedSpanScores,
    evaluate_fixed_span,
    score_spans,
)
from vidground.grounding.evaluation.metrics import SCORE_KEYS
from vidground.grounding.inference.grounder import Grounder
from vidground.grounding.inference.memory import is_out_of_memory, translate_allocation_errors
from vidground.grounding.inference.prediction import rank_queries
from vidground.grounding.inference.run_directory import (
    BEST_CHECKPOINT,
    CURVES_FILE,
    LAST_CHECKPOINT,
    EpochMetrics,
    RunDirectory,
    RunRecord,
    select_best_epoch,
)
from vidground.grounding.models.base import GroundingModel
from vidground.grounding.models.registry import (
    DEFAULT_MODEL,
    DEFAULT_PRESET,
    ModelLike,
    get_model_spec,
    resolve_model_name,
    resolve_run_model,
    resolve_settings,
)
from vidground.grounding.models.settings import Settings, SettingValue
from vidground.grounding.training.initialization import open_initial_run
from vidground.grounding.training.plots import plot_curves
from vidground.grounding.training.preparation import ResolvedRequest, prepare_run
from vidground.grounding.training.request import TrainingRequest, format_setting
from vidground.grounding.training.trackers import open_trackers
from vidground.grounding.training.trainer import (
    Trainer,
    initialize_accelerator,
    seed_global_generators,
)
from vidground.pipeline.annotations import AnnotationsLike
from vidground.pipeline.errors import InputError
from vidground.storage.backends.base import PathLike
from vidground.storage.store import StoreLike

log = logging.getLogger("vidground.training")

PLOT_INTERVAL_SECONDS = 60


@dataclass(frozen=True)
class TrainingReport:
    """The result of `train`. `scores` are the best checkpoint's validation percentages.

    Without validation, `scores` is empty and `fixed_span` is None.
    """

    run: Path
    model: str
    epochs: int
    best_epoch: int
    scores: dict[str, float]
    queries: int
    fixed_span: FixedSpanScores | None  # fitted on the training queries
    missing_videos: list[str]
    peak_memory_gigabytes: float
    dropped_query_count: int = 0  # of both splits, for a blank sentence or invalid spans


def train(
    model: ModelLike | None = None,
    *,
    store: StoreLike,
    train: AnnotationsLike,
    out: PathLike,
    val: AnnotationsLike | None = None,
    preset: str | None = None,
    settings: Mapping[str, SettingValue] | None = None,
    video_features: FeatureSpecs = (),
    text_features: FeatureSpecs = (),
    device: str = "auto",
    cache_gigabytes: float = 4,
    init_from: PathLike | None = None,
    early_stopping: int | None = None,
    no_validation: bool = False,
    trackers: Sequence[str] = (),
) -> TrainingReport:
    """Train `model` in the run directory `out`, or resume the same run there.

    `model` is a name, a dotted path or a class; by default that of `init_from`, or else pyramid.
    `video_features` and `text_features` are a `FeatureSet`, `NAME` or `ROLE=NAME`, a list of
    those, or a mapping from role to sets. The run `init_from` supplies the initial weights, and
    the default preset, settings and features. Training ends after `early_stopping` epochs without
    improvement. With `no_validation`, it uses all of `train` and keeps the last epoch. `trackers`
    may have "tensorboard" and "wandb". Under `accelerate launch` or `torchrun`, every process
    calls this, and rank 0 validates and writes.
    """
    return run_training(resolve_request(TrainingRequest(**locals())))


def resolve_request(request: TrainingRequest) -> ResolvedRequest:
    """Resolve the model and its settings, without opening the store."""
    if initial_run := open_initial_run(request):
        model_name = resolve_run_model(initial_run.record.model_name, request.model)
        defaults = initial_run.get_settings(model_name, request.preset)
    else:
        model_name = resolve_model_name(request.model or DEFAULT_MODEL)
        defaults = {"words": "cached"} if model_name == "lgi" and request.text_features else {}
    preset = DEFAULT_PRESET if request.preset is None else request.preset
    settings = resolve_settings(model_name, preset, {**defaults, **request.settings})
    command = request.format_command(model_name, settings)
    return ResolvedRequest(request, model_name, settings, initial_run, command)


def validate_request(resolved: ResolvedRequest) -> None:
    """Raise the input errors of `run_training`, without a GPU and without writing."""
    record, directory = prepare_run(resolved, "cpu").record, RunDirectory(resolved.request.out)
    if directory.has_results():
        directory.validate_resumable(record)


def run_training(resolved: ResolvedRequest) -> TrainingReport:
    request, model_name, batch_size = (
        resolved.request,
        resolved.model_name,
        resolved.settings.batch_size,
    )
    directory = RunDirectory(request.out)
    is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
    accelerator, device = initialize_accelerator(select_device(request.device), is_distributed)
    if batch_size < accelerator.num_processes:
        raise InputError(
            f"{accelerator.num_processes} processes cannot split batch_size={batch_size}. "
            "Increase it, or start fewer processes."
        )
    configure_allocator()
    run = prepare_run(resolved, str(device))
    changed_keys = reversed(dict.fromkeys(["batch_size", *request.settings]))
    with (
        directory.lock() if accelerator.is_main_process else nullcontext(),
        translate_allocation_errors(
            f"Training {model_name} with "
            + ", ".join(
                f"{key}={format_setting(run.record.settings[key])}" for key in changed_keys
            ),
            "Start a new run with a smaller model, a smaller --set batch_size=N or --preset small",
        ),
    ):
        if accelerator.is_main_process:
            directory.initialize_run(run.record)
            splits = run.splits
            counts = len(splits.training), len(splits.training_queries), len(splits.validation)
            placement = (
                f"in {accelerator.num_processes} processes" if is_distributed else f"on {device}"
            )
            log.info("Training %s %s, with %s", model_name, placement, run.record.inputs)
            log.info("Training videos: %d, training queries: %d, validation queries: %d", *counts)
        accelerator.wait_for_everyone()
        seed_global_generators(run.settings.seed)
        network = get_model_spec(model_name).network(run.settings, run.record.inputs)
        if resolved.initial_run and not resolved.initial_run.is_resumed:
            resolved.initial_run.load_weights(network)
        trainer = Trainer(network.to(device), accelerator)
        features = FeatureCache(network, run.index, run.text_sources, request.cache_gigabytes)
        session = _TrainingSession(run.record, trainer, features, run.splits, directory)
        history = session.run_epochs(request.trackers if accelerator.is_main_process else ())
    if is_distributed:
        atexit.register(accelerator.state.destroy_process_group)  # another run may follow
    return session.build_report(history, run.dropped_query_count)


class _TrainingSession:
    """Runs the remaining epochs of a run."""

    def __init__(
        self,
        record: RunRecord,
        trainer: Trainer,
        features: FeatureCache,
        splits: Splits,
        directory: RunDirectory,
    ) -> None:
        self.record, self.trainer, self.features = record, trainer, features
        self.splits, self.directory = splits, directory
        self.model: GroundingModel[Any] = trainer.model
        self.settings: Settings = trainer.settings
        self.fixed_span = (
            evaluate_fixed_span(splits.validation, splits.training_queries)
            if splits.validation
            else None
        )
        self._next_plot_seconds = time.monotonic() + PLOT_INTERVAL_SECONDS

    def run_epochs(self, trackers: Sequence[str]) -> list[EpochMetrics]:
        accelerator, history = self.trainer.accelerator, self.directory.read_history()
        if self.record.is_finished(history):
            log.info("%s has already finished, at epoch %d", self.directory.path, len(history))
            if accelerator.is_main_process and not self.directory.files.exists(CURVES_FILE):
                self._write_metrics(history)
            return history
        history = []
        if self.directory.files.exists(LAST_CHECKPOINT):
            state = self.directory.load_checkpoint(LAST_CHECKPOINT)
            try:
                self.trainer.load_state_dict(state)
            except (RuntimeError, ValueError) as error:
                if is_out_of_memory(error):
                    raise
                raise InputError(
                    f"The layers of {self.record.model_name} have changed since "
                    f"{self.directory.path} was trained. Restore them, or use a new directory."
                ) from error
            history = state["history"]
            log.info("Resuming after epoch %d", len(history))
        stored_videos = self.splits.durations_seconds
        queries = [*self.splits.training_queries, *self.splits.validation]
        self.features.get_sentences(
            [query.sentence for query in queries if query.video_id in stored_videos]
        )
        shard = accelerator.process_index, accelerator.num_processes
        loader = BatchLoader(self.model, self.splits.training, self.features, *shard)
        with open_trackers(trackers, self.directory, self.record, history) as log_epoch:
            while not self.record.is_finished(history):
                epoch, start_seconds = len(history) + 1, time.monotonic()
                losses = self.trainer.run_epoch(loader, epoch)
                if accelerator.is_main_process:
                    scores = self._validate() if self.splits.validation else {}
                    resource_usage = {
                        "seconds": time.monotonic() - start_seconds,
                        "peak_gigabytes": _get_peak_memory_gigabytes(),
                    }
                    history.append({"epoch": epoch, **losses, **scores, **resource_usage})
                    self._save_checkpoints(history)
                    log_epoch(history[-1])
                [history] = broadcast_object_list([history])  # all ranks stop at the same epoch
        if accelerator.is_main_process and len(history) < self.settings.epochs:
            log.info(
                "Stopping early: %s has not improved for %d epochs",
                *(self.settings.select_by, self.record.early_stopping),
            )
        if accelerator.is_main_process:
            self._write_metrics(history)
        accelerator.wait_for_everyone()
        return self.directory.read_history()

    def build_report(self, history: Sequence[EpochMetrics], dropped_count: int) -> TrainingReport:
        best = select_best_epoch(history, self.settings.select_by)
        return TrainingReport(
            run=self.directory.path,
            model=self.record.model_name,
            epochs=len(history),
            best_epoch=int(best["epoch"]),
            scores={key: best[key] for key in SCORE_KEYS if key in best},
            queries=len(self.splits.validation),
            fixed_span=self.fixed_span,
            missing_videos=self.splits.missing_videos,
            peak_memory_gigabytes=max(epoch["peak_gigabytes"] for epoch in history),
            dropped_query_count=dropped_count,
        )

    def _validate(self) -> dict[str, float]:
        queries, video_id_map = (
            self.splits.validation,
            {video_id: video_id for video_id in self.splits.durations_seconds},
        )
        with self.trainer.weight_average.apply_to_model():
            predictions = rank_queries(Grounder(self.model, self.features), queries, video_id_map)
        return score_spans([prediction.spans_seconds for prediction in predictions], queries)

    def _save_checkpoints(self, history: list[EpochMetrics]) -> None:
        """Save the checkpoints. `last.pt` commits the epoch: until then, resuming repeats it."""
        latest, epochs = history[-1], self.settings.epochs
        is_best = select_best_epoch(history, self.settings.select_by) is latest
        if is_best:
            with self.trainer.weight_average.apply_to_model():
                self.directory.save_checkpoint(BEST_CHECKPOINT, self.model.state_dict())
        self.directory.save_checkpoint(
            LAST_CHECKPOINT, self.trainer.state_dict() | {"history": history}
        )
        remaining_time = timedelta(seconds=round(latest["seconds"] * (epochs - len(history))))
        metric = self.settings.select_by
        score_text = (
            f", {metric} {latest[metric]:.2f}{' (best)' * is_best}" if metric in latest else ""
        )
        log.info(
            "Epoch %d of %d: loss %.4f%s, %.1f GB, about %s remaining",
            *(len(history), epochs, latest["loss"], score_text),
            *(latest["peak_gigabytes"], remaining_time),
        )
        if not self.record.is_finished(history):
            self._write_metrics(history)

    def _write_metrics(self, history: Sequence[EpochMetrics]) -> None:
        """Write the plot, rate-limited, and then the metrics log, which marks completion."""
        if self.record.is_finished(history) or time.monotonic() > self._next_plot_seconds:
            self._next_plot_seconds = time.monotonic() + PLOT_INTERVAL_SECONDS
            best = int(select_best_epoch(history, self.settings.select_by)["epoch"])
            baseline_recall = self.fixed_span["R1@0.5"] if self.fixed_span else None
            plot = plot_curves(history, self.record.model_name, best, baseline_recall)
            self.directory.files.put(CURVES_FILE, plot)
        self.directory.write_history(history)


def _get_peak_memory_gigabytes() -> float:
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 1e9
