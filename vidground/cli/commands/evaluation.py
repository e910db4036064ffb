"""`vidground evaluate` and `compare`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from vidground.cli.console import print_json, print_stderr, print_stdout, print_table
from vidground.cli.options import DeviceOption, JsonOption, QueriesOption, create_option
from vidground.cli.plugins import EncoderClassesOption, load_plugins
from vidground.cli.scores import format_percentages, print_breakdown, print_scores

app = typer.Typer()

IouOption = Annotated[str, create_option("--iou", "A,B,...", "IoU thresholds for recall.")]


@app.command("evaluate")
def run_evaluate(
    predictions: Annotated[
        Path,
        typer.Argument(help="A file of vidground or Moment-DETR, or a challenge submission."),
    ],
    annotations: QueriesOption,
    train: Annotated[
        list[Path] | None,
        create_option(
            "--train", "FILE", "Choose the fixed span on these. Default: on --annotations."
        ),
    ] = None,
    iou_thresholds: IouOption = "0.3,0.5,0.7",
    by: Annotated[
        list[str] | None,
        create_option(
            "--by", "length|position|video|FIELD", "Also score each group. Repeat for more."
        ),
    ] = None,
    per_query: Annotated[
        Path | None, create_option("--per-query", "FILE.csv", "Write each query's spans and IoU.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Score predictions, beside the best fixed span."""
    from vidground.grounding.evaluation.evaluator import evaluate

    result = evaluate(
        predictions,
        annotations,
        train,
        iou_thresholds=iou_thresholds,
        by=by or (),
        per_query=per_query,
    )
    if as_json:
        print_json(result)
        return
    print_scores("predictions", result, result["fixed_span"], result["queries"])
    other_names = [key for key in result if key.startswith(("Rank@", "mAP"))]
    print_table(["", *other_names], [["predictions", *format_percentages(result, other_names)]])
    if dropped_count := result["queries_dropped"]:
        print_stdout(
            f"Queries dropped as invalid, and not scored: {dropped_count} of "
            f"{result['queries'] + dropped_count}."
        )
    if unclipped_count := result["queries_without_duration"]:
        print_stdout(
            f"Queries without an annotated duration, whose ends are not clipped: {unclipped_count}."
        )
    if clipped_count := result["true_ends_clipped"]:
        print_stdout(
            f"True ends clipped to their video's duration: {clipped_count}. "
            "Predictions are clipped too."
        )
    for name, groups in result.get("by", {}).items():
        print_breakdown(name, groups)
    if result["most_spans_per_query"] == 1:
        print_stderr("There is one span for each query, so R5 equals R1.")


@app.command("compare")
def run_compare(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="[NAME=]RUN_OR_PREDICTIONS...",
            help="Runs, directories of runs, or prediction files. Those with one NAME form a row.",
        ),
    ],
    annotations: QueriesOption,
    store: Annotated[
        str | None, create_option("--store", "DIR", "The feature store, which runs need.")
    ] = None,
    models: Annotated[
        list[str] | None,
        create_option("--model", "MODULE.CLASS", "Your own model, for its runs. Repeat for more."),
    ] = None,
    encoders: EncoderClassesOption = None,
    table_format: Annotated[
        Literal["markdown", "latex", "csv"],
        create_option("--format", "markdown|latex|csv", "The table's format."),
    ] = "markdown",
    metrics: Annotated[
        str | None,
        create_option("--metrics", "A,B,...", "The table's scores. Default: each R1, and mIoU."),
    ] = None,
    iou_thresholds: IouOption = "0.3,0.5,0.7",
    differences: Annotated[
        bool, typer.Option("--differences", help="Show each row's difference from the first.")
    ] = False,
    resample_count: Annotated[
        int, create_option("--resamples", "N", "Bootstrap resamples. 0 omits the intervals.")
    ] = 2000,
    curves: Annotated[
        Path | None, create_option("--curves", "FILE", "Write overlaid curves: .png, .pdf or .svg.")
    ] = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Put runs and predictions in one table, with statistics over seeds and videos."""
    from vidground.grounding.comparison.runner import compare

    load_plugins(None, None, encoders, device)
    comparison = compare(
        sources,
        annotations,
        store=store,
        model=models or (),
        iou_thresholds=iou_thresholds,
        metrics=metrics or (),
        resample_count=resample_count,
        curves=curves,
        device=device,
    )
    if as_json:
        print_json(comparison.to_json())
        return
    print_stdout(comparison.format_table(table_format, differences=differences).removesuffix("\n"))
    print_stderr(comparison.format_caption())
