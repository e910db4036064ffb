"""`vidground train`, `sweep` and `predict`."""

import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vidground.cli.console import print_json, print_stderr, print_stdout, print_table
from vidground.cli.options import (
    DeviceOption,
    JsonOption,
    QueriesOption,
    ShardOption,
    StoreOption,
    create_option,
)
from vidground.cli.plugins import (
    EncoderClassesOption,
    RunModelOption,
    load_plugins,
    register_encoders,
)
from vidground.cli.scores import format_percentages, format_query_count, print_scores
from vidground.json_output import serialize_prediction_summary, serialize_training_report
from vidground.pipeline.errors import InputError

if TYPE_CHECKING:
    from vidground.grounding.training.request import TrainingRequest

app = typer.Typer()


MODEL_HELP = "pyramid, snag, dptmo, mmn, lgi, mml, mac, tall or my_module.MyModel."
TrainOption = Annotated[list[Path], create_option("--train", "FILE", "Training annotations.")]
ValOption = Annotated[
    list[Path] | None,
    create_option(
        "--val", "FILE", "Annotations that select the checkpoint. Default: a tenth of --train."
    ),
]
PresetOption = Annotated[
    str | None,
    create_option(
        "--preset", "NAME", "default, small (for a CPU), or one of the model's data sets."
    ),
]
SetOption = Annotated[list[str] | None, create_option("--set", "KEY=VALUE", "Change one setting.")]
VideoFeaturesOption = Annotated[
    list[str] | None,
    create_option("--video-features", "[ROLE=]NAME", "A stored set. Several are joined by time."),
]
TextFeaturesOption = Annotated[
    list[str] | None,
    create_option("--text-features", "[ROLE=]NAME", "A stored set, or an encoder."),
]
CacheOption = Annotated[
    float, create_option("--cache-gigabytes", "GB", "Memory for caching videos between epochs.")
]
TrackerOption = Annotated[
    list[str] | None, create_option("--tracker", "NAME", "Also log to tensorboard or wandb.")
]
InitFromOption = Annotated[
    str | None,
    create_option("--init-from", "RUN", "Start from its weights, settings and feature sets."),
]
EarlyStoppingOption = Annotated[
    int | None, create_option("--early-stopping", "N", "Stop after N epochs without improvement.")
]


@app.command("train")
def run_train(
    context: typer.Context,
    store: StoreOption,
    train: TrainOption,
    out: Annotated[str, create_option("--out", "RUN", "The run's directory.")],
    model: Annotated[
        str | None, create_option("--model", "NAME", f"{MODEL_HELP} Default: pyramid.")
    ] = None,
    val: ValOption = None,
    no_validation: Annotated[
        bool,
        typer.Option("--no-validation", help="Train on all of --train, and keep the last epoch."),
    ] = False,
    preset: PresetOption = None,
    overrides: SetOption = None,
    video_features: VideoFeaturesOption = None,
    text_features: TextFeaturesOption = None,
    encoders: EncoderClassesOption = None,
    init_from: InitFromOption = None,
    early_stopping: EarlyStoppingOption = None,
    trackers: TrackerOption = None,
    device: DeviceOption = "auto",
    cache_gigabytes: CacheOption = 4,
    as_json: JsonOption = False,
) -> None:
    """Train a grounding model. The same command resumes a run that was stopped."""
    with _exit_on_stop_signal(out):
        from vidground.grounding.training.runner import resolve_request, run_training

        report = run_training(resolve_request(parse_training_request(context.params)))
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        print_json(serialize_training_report(report))
    else:
        if report.fixed_span:
            print_stdout(f"Best epoch of {report.run}: {report.best_epoch} of {report.epochs}.")
            print_scores(report.model, report.scores, report.fixed_span, report.queries)
        else:
            print_stdout(f"{report.run} has the weights of its last epoch, {report.epochs}.")
        if report.dropped_query_count:
            print_stdout(f"Queries dropped as invalid: {report.dropped_query_count}.")
    raise typer.Exit(1 if report.missing_videos else 0)


@app.command("sweep")
def run_sweep(
    context: typer.Context,
    store: StoreOption,
    train: TrainOption,
    out: Annotated[
        str, create_option("--out", "DIR", "Gets a directory for each run, and sweep.json.")
    ],
    model: Annotated[
        str | None,
        create_option("--model", "NAME", f"{MODEL_HELP} Default: pyramid, or mml for its axes."),
    ] = None,
    axes: Annotated[
        list[str] | None,
        create_option("--axis", "KEY=A,B,...", "A setting's values. Default: MML's three axes."),
    ] = None,
    val: ValOption = None,
    preset: PresetOption = None,
    overrides: SetOption = None,
    video_features: VideoFeaturesOption = None,
    text_features: TextFeaturesOption = None,
    encoders: EncoderClassesOption = None,
    init_from: InitFromOption = None,
    early_stopping: EarlyStoppingOption = None,
    trackers: TrackerOption = None,
    shard: ShardOption = None,
    device: DeviceOption = "auto",
    cache_gigabytes: CacheOption = 4,
    as_json: JsonOption = False,
) -> None:
    """Train every combination of some settings, and rank them on validation data."""
    with _exit_on_stop_signal(out):
        from vidground.grounding.training import sweep

        results = sweep.run_sweep(parse_training_request(context.params), parse_axes(axes), shard)
    if as_json:
        print_json(results)
    else:
        metric_names = ["R1@0.5", "R5@0.5", "R1@0.7", "mIoU"]
        rows = [
            [*row["settings"].values(), *format_percentages(row, metric_names)] for row in results
        ]
        print_table([*results[0]["settings"], *metric_names], rows)
    raise typer.Exit(1 if any("error" in row for row in results) else 0)


@app.command("predict")
def run_predict(
    store: StoreOption,
    annotations: QueriesOption,
    out: Annotated[Path, create_option("--out", "FILE", "Predictions, as .json or .jsonl.")],
    run: Annotated[
        str | None, create_option("--run", "RUN", "A trained run. Default: zero-shot.")
    ] = None,
    model: RunModelOption = None,
    encoders: EncoderClassesOption = None,
    submission: Annotated[
        Path | None, create_option("--submission", "FILE", "Also write a YouMakeup submission.")
    ] = None,
    count: Annotated[
        int | None,
        create_option(
            "--top", "N", "Spans for each query. Default: 5, or 10 if any query has several spans."
        ),
    ] = None,
    video_features: Annotated[
        str | None,
        create_option("--video-features", "NAME", "The set for zero-shot. Default: siglip."),
    ] = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Rank spans for every query of an annotation file."""
    from vidground.grounding.inference.prediction import predict

    predictions = predict(
        annotations,
        store=store,
        run=load_plugins(run, model, encoders, device),
        out=out,
        submission=submission,
        count=count,
        video_features=video_features,
        device=device,
    )
    empty_predictions = [prediction for prediction in predictions if not prediction.spans_seconds]
    if as_json:
        print_json(serialize_prediction_summary(predictions, out))
    else:
        predicted_count = len(predictions) - len(empty_predictions)
        print_stdout(
            f"{out} has spans for {predicted_count} of {format_query_count(len(predictions))}."
        )
    raise typer.Exit(1 if empty_predictions else 0)


def parse_training_request(parameters: Mapping[str, Any]) -> "TrainingRequest":
    """Convert the parsed parameters of `train` or `sweep`."""
    from vidground.grounding.training.request import TrainingRequest

    register_encoders(parameters["encoders"])
    names = {field.name for field in fields(TrainingRequest)} & parameters.keys()
    return TrainingRequest(
        settings=_parse_key_values(parameters["overrides"], "--set"),
        **{name: parameters[name] for name in names},
    )


def parse_axes(items: list[str] | None) -> dict[str, list[str]]:
    pairs = _parse_key_values(items, "--axis")
    return {key: text.replace(",", " ").split() for key, text in pairs.items()}


@contextmanager
def _exit_on_stop_signal(output_directory: str) -> Iterator[None]:
    """On SIGINT or SIGTERM, say how to resume, and exit with 128 plus the signal's number."""

    def handle_signal(signal_number: int, _: object) -> None:
        if os.environ.get("RANK", "0") == "0":
            print_stderr(
                f"Stopping. Completed epochs are kept in {output_directory}. "
                "Repeat the same command to resume."
            )
        raise SystemExit(128 + signal_number)

    handlers = {n: signal.signal(n, handle_signal) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)


def _parse_key_values(items: list[str] | None, option: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items or []:
        key, equals, value = (part.strip() for part in item.partition("="))
        key = key.replace("-", "_")
        if not equals or key in pairs:
            raise InputError(f"Cannot read {option} {item!r}. Write KEY=VALUE, with each key once.")
        pairs[key] = value
    return pairs
