"""`vidground extract`."""

import signal
from typing import Annotated

import typer

from vidground.cli import options
from vidground.cli.console import print_json, print_stderr
from vidground.cli.formatting import print_estimate, print_report_and_exit
from vidground.json_output import serialize_estimate
from vidground.pipeline.extraction.request import ExtractionRequest

app = typer.Typer()


@app.command("extract")
def run_extract(
    context: typer.Context,
    store: options.StoreOption,
    videos: options.VideosArgument = None,
    encoders: options.EncodersOption = None,
    recipe: options.RecipeOption = ExtractionRequest.recipe,
    annotations: options.AnnotationsOption = None,
    weights: options.WeightsOption = ExtractionRequest.weights,
    frame_rate: options.FrameRateOption = ExtractionRequest.frame_rate,
    device: options.DeviceOption = ExtractionRequest.device,
    workers: options.WorkersOption = ExtractionRequest.workers,
    shard: options.ShardOption = None,
    ids: options.IdsOption = ExtractionRequest.ids,
    replace: options.ReplaceOption = ExtractionRequest.replace,
    decoder: options.DecoderOption = ExtractionRequest.decoder,
    precision: options.PrecisionOption = ExtractionRequest.precision,
    batch_size: options.BatchSizeOption = ExtractionRequest.batch_size,
    decoder_timeout: options.DecoderTimeoutOption = ExtractionRequest.decoder_timeout,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Estimate the work and disk space, and write nothing.")
    ] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Extract features from videos and sentences into a store."""
    request = ExtractionRequest.parse(**options.select_request_options(context.params))
    if dry_run:
        from vidground.pipeline.extraction.dry_run import estimate_extraction

        estimate = estimate_extraction(request)
        print_json(serialize_estimate(estimate)) if as_json else print_estimate(estimate)
        return

    signal.signal(signal.SIGTERM, handle_stop_signal)
    signal.signal(signal.SIGINT, handle_stop_signal)
    from vidground.pipeline.extraction.planning import plan_extraction
    from vidground.pipeline.extraction.runner import run_plan

    print_report_and_exit(run_plan(request, plan_extraction(request)), as_json)


def handle_stop_signal(signal_number: int, _: object) -> None:
    signal.signal(signal_number, signal.SIG_IGN)
    print_stderr("Stopping. Stored features are kept, and the same command resumes the run.")
    raise SystemExit(128 + signal_number)
