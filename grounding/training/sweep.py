"""Grid search over settings. The default grid is the MML paper's."""

import gc
import itertools
import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from vidground.grounding.data.roles import FeatureSpecs, group_specs_by_role
from vidground.grounding.data.splits import hold_out_videos
from vidground.grounding.evaluation.metrics import SCORE_KEYS
from vidground.grounding.evaluation.outputs import OutputType
from vidground.grounding.evaluation.queries import get_labeled_queries
from vidground.grounding.inference.memory import OutOfMemoryError
from vidground.grounding.inference.run_directory import (
    LAST_CHECKPOINT,
    RunDirectory,
    select_best_epoch,
)
from vidground.grounding.models.presets import MODELS
from vidground.grounding.models.registry import (
    DEFAULT_MODEL,
    ModelLike,
)
from vidground.grounding.models.settings import OBJECTS, VIDEO, SettingValue
from vidground.grounding.training.preparation import ResolvedRequest
from vidground.grounding.training.request import TrainingRequest
from vidground.grounding.training.runner import resolve_request, run_training
from vidground.grounding.training.trainer import DivergedError
from vidground.pipeline.annotations import Annotations, AnnotationsLike, read_annotations
from vidground.pipeline.errors import InputError
from vidground.pipeline.extraction.request import parse_shard
from vidground.storage.backends.base import PathLike
from vidground.storage.store import StoreLike

log = logging.getLogger("vidground.sweep")

MML_AXES = {
    "object_scale": (0, 0.005, 0.05, 0.1, 0.25, 0.5, 0.75, 1),
    "object_dropout": (0, 0.1, 0.25, 0.5),
    "concept_dropout": (0, 0.1, 0.25, 0.5),
}
RESULTS_FILE = "sweep.json"

# A row of sweep.json. A run has either "error", or "best_epoch" and the scores.
SweepResult = TypedDict(
    "SweepResult",
    {
        "run": str,
        "settings": dict[str, SettingValue],
        "error": NotRequired[str],
        "best_epoch": NotRequired[int],
        "R1@0.3": NotRequired[float],
        "R1@0.5": NotRequired[float],
        "R1@0.7": NotRequired[float],
        "R5@0.3": NotRequired[float],
        "R5@0.5": NotRequired[float],
        "R5@0.7": NotRequired[float],
        "mIoU": NotRequired[float],
    },
)


def _is_results_file(data: bytes) -> bool:
    rows = json.loads(data)
    return isinstance(rows, list) and all(
        isinstance(row, dict) and isinstance(row.get("run"), str) and "settings" in row
        for row in rows
    )


RESULTS_OUTPUT = OutputType("vidground sweep", _is_results_file)


@dataclass(frozen=True)
class SweepRun:
    directory: RunDirectory
    point: dict[str, SettingValue]  # the value of each axis
    resolved: ResolvedRequest

    def create_result(self, **outcome: object) -> dict[str, Any]:
        return {"run": str(self.directory.path), "settings": self.point, **outcome}


def sweep(
    model: ModelLike | None = None,
    *,
    store: StoreLike,
    train: AnnotationsLike,
    out: PathLike,
    axes: Mapping[str, Sequence[SettingValue]] | None = None,
    val: AnnotationsLike | None = None,
    preset: str | None = None,
    settings: Mapping[str, SettingValue] | None = None,
    video_features: FeatureSpecs = (),
    text_features: FeatureSpecs = (),
    device: str = "auto",
    cache_gigabytes: float = 4,
    init_from: PathLike | None = None,
    early_stopping: int | None = None,
    trackers: Sequence[str] = (),
    shard: str | tuple[int, int] | None = None,
) -> list[SweepResult]:
    """Train every combination of `axes`; return each run's settings and scores, best first.

    `model` defaults to that of `init_from`, or to pyramid, or to mml without `axes` or with a
    setting that pyramid lacks. `shard` I/N trains every Nth run, and lists the other shards' runs
    that have ended. The other arguments are those of `train`. Each run gets a subdirectory of
    `out`, and repeating the call resumes the sweep. All runs validate on the same videos. A run
    that diverges or runs out of memory has "error" instead of scores.
    """
    options = {key: value for key, value in locals().items() if key not in ("axes", "shard")}
    return run_sweep(TrainingRequest(**options), axes, shard)


def plan_sweep(
    request: TrainingRequest, axes: Mapping[str, Sequence[SettingValue]] | None
) -> list[SweepRun]:
    """Resolve every combination of `axes`, without writing anything."""
    request, axes = _apply_defaults(request, axes)
    if conflicts := axes.keys() & request.settings.keys():
        raise InputError(f"{min(conflicts)} is both an axis and a fixed setting. Choose one.")
    if empty_axes := [key for key, values in axes.items() if not values]:
        raise InputError(f"The axis {empty_axes[0]} has no values. Write {empty_axes[0]}=A,B,...")
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    resolved = [
        resolve_request(replace(request, settings={**request.settings, **point}))
        for point in points
    ]
    axis_options = [("axis", f"{key}={','.join(map(str, axes[key]))}") for key in axes]
    command = request.format_command(
        resolved[0].model_name, resolved[0].settings, "sweep", axis_options
    )
    train = read_annotations(request.train)
    val = read_annotations(request.val) if request.val else None
    if val is None:
        unseeded = {key: value for key, value in points[0].items() if key != "seed"}
        seed = resolve_request(
            replace(request, settings={**request.settings, **unseeded})
        ).settings.seed
        training_queries, validation_queries = hold_out_videos(
            resolved[0].open_video_index()[0], get_labeled_queries(train, "training"), seed
        )
        if validation_queries:  # otherwise `train` raises an error that names the cause
            train = replace(train, queries=tuple(training_queries), issues=())
            val = Annotations(tuple(validation_queries))
    runs = []
    for item in resolved:
        point = {key: getattr(item.settings, key) for key in axes}
        name = re.sub(r"[^\w.=,+-]", "", ",".join(f"{key}={value}" for key, value in point.items()))
        directory = RunDirectory(Path(request.out, name))
        run_request = replace(item.request, train=train, val=val, out=directory.path)
        runs.append(
            SweepRun(directory, point, replace(resolve_request(run_request), command=command))
        )
    return runs


def run_sweep(
    request: TrainingRequest,
    axes: Mapping[str, Sequence[SettingValue]] | None,
    shard: str | tuple[int, int] | None = None,
) -> list[SweepResult]:
    shard_index, shard_count = parse_shard(shard)
    results_path = RESULTS_OUTPUT.validate_path(RunDirectory(request.out).path / RESULTS_FILE)
    runs = plan_sweep(request, axes)
    if shard_count > len(runs):
        raise InputError(f"A sweep of {len(runs)} runs cannot have {shard_count} shards.")
    unknown_items = _read_unknown_items(results_path)
    other_runs = [run for index, run in enumerate(runs) if index % shard_count != shard_index]
    own_results: list[dict[str, Any]] = []
    results: list[dict[str, Any]] = []
    for index in range(shard_index, len(runs), shard_count):
        run = runs[index]
        log.info("Run %d of %d: %s", index + 1, len(runs), run.directory.path.name)
        own_results.append(_train_run(run))
        gc.collect()  # reference cycles hold the finished run's networks and feature cache
        metric = run.resolved.settings.select_by
        # Reading again after each write keeps a concurrent shard's result from being overwritten.
        while (latest := _rank_results(own_results, other_runs, metric, results_path)) != results:
            results = latest
            rows = [row | unknown_items.get(Path(row["run"]).name, {}) for row in results]
            RESULTS_OUTPUT.write_file(results_path, json.dumps(rows, indent=1).encode())
    return cast(list[SweepResult], results)


def _apply_defaults(
    request: TrainingRequest, axes: Mapping[str, Sequence[SettingValue]] | None
) -> tuple[TrainingRequest, Mapping[str, Sequence[SettingValue]]]:
    model, settings = request.model, dict(request.settings)
    if model is None and request.init_from is None:
        default_keys = MODELS[DEFAULT_MODEL].network.settings_type.model_fields.keys()
        model = DEFAULT_MODEL if axes and {*axes, *settings} <= default_keys else "mml"
    if not axes:
        if model != "mml":
            raise InputError("Only --model mml has a default sweep. Pass --axis KEY=A,B,...")
        axes = {key: values for key, values in MML_AXES.items() if key not in settings}
        settings.setdefault("tsm", False)
    video_selectors = group_specs_by_role(request.video_features, VIDEO)
    if model == "mml" and {"object_scale", "object_dropout"} & axes.keys():
        video_selectors.setdefault(OBJECTS, ["ade20k"])  # these axes have no effect without it
    return replace(request, model=model, settings=settings, video_features=video_selectors), axes


def _train_run(run: SweepRun) -> dict[str, Any]:
    try:
        report = run_training(run.resolved)
    except (DivergedError, OutOfMemoryError) as error:
        log.warning("%s", error)
        return run.create_result(error=str(error))
    (run.directory.path / LAST_CHECKPOINT).unlink(missing_ok=True)  # 75% of a run's size
    return run.create_result(best_epoch=report.best_epoch, **report.scores)


def _rank_results(
    own_results: Sequence[dict[str, Any]], other_runs: Sequence[SweepRun], metric: str, path: Path
) -> list[dict[str, Any]]:
    """Sort `own_results` with those of the `other_runs` that have finished or failed."""
    results, stored_rows = list(own_results), _read_rows(path)
    for run in other_runs:
        history = run.directory.read_history()
        if history and run.directory.read_record().is_finished(history):
            best = select_best_epoch(history, run.resolved.settings.select_by)
            scores = {key: best[key] for key in SCORE_KEYS}
            results.append(run.create_result(best_epoch=best["epoch"], **scores))
        elif error := stored_rows.get(run.directory.path.name, {}).get("error"):
            results.append(run.create_result(error=error))
    return sorted(results, key=lambda row: -row.get(metric, -1))


def _read_rows(path: Path) -> dict[str, dict[str, Any]]:
    """Return the rows of sweep.json by run name."""
    rows = json.loads(path.read_bytes() or b"[]") if path.exists() else []
    return {Path(row["run"]).name: row for row in rows}


def _read_unknown_items(path: Path) -> dict[str, dict[str, object]]:
    """Return the items of sweep.json that `SweepResult` does not define, by run name."""
    known_keys = SweepResult.__required_keys__ | SweepResult.__optional_keys__
    return {
        name: {key: row[key] for key in row if key not in known_keys}
        for name, row in _read_rows(path).items()
    }
