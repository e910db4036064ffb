"""`vidground flow` and `vidground serve`, which `make features` and `make serve` run."""

import shlex
import shutil
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vidground.cli import options
from vidground.cli.commands.extract import handle_stop_signal
from vidground.cli.console import print_stdout
from vidground.cli.formatting import print_report_and_exit
from vidground.pipeline.extraction.request import DEFAULT_STORE, ExtractionRequest

if TYPE_CHECKING:
    from vidground.flows.preparation import PreparedExtraction

app = typer.Typer()

ParentOption = Annotated[int | None, typer.Option(hidden=True, help="Exit when this PID exits.")]


@app.command("flow")
def run_flow_command(
    context: typer.Context,
    videos: options.VideosArgument = None,
    store: options.StoreOption = DEFAULT_STORE,
    encoders: options.EncodersOption = None,
    recipe: options.RecipeOption = ExtractionRequest.recipe,
    annotations: options.AnnotationsOption = None,
    weights: options.WeightsOption = ExtractionRequest.weights,
    frame_rate: options.FrameRateOption = ExtractionRequest.frame_rate,
    cluster: Annotated[
        str,
        typer.Option(
            metavar="SPEC",
            help="none, local[:workers=N], tcp://HOST:PORT or slurm:jobs=N,...; "
            "auto is local if there are several GPUs.",
        ),
    ] = "auto",
    device: options.DeviceOption = ExtractionRequest.device,
    workers: options.WorkersOption = ExtractionRequest.workers,
    shard: options.ShardOption = None,
    ids: options.IdsOption = ExtractionRequest.ids,
    replace: options.ReplaceOption = ExtractionRequest.replace,
    decoder: options.DecoderOption = ExtractionRequest.decoder,
    precision: options.PrecisionOption = ExtractionRequest.precision,
    batch_size: options.BatchSizeOption = ExtractionRequest.batch_size,
    decoder_timeout: options.DecoderTimeoutOption = ExtractionRequest.decoder_timeout,
    as_json: options.JsonOption = False,
    parent: ParentOption = None,
) -> None:
    """Extract as a Prefect flow, locally or on a Dask cluster. Without paths, use a sample."""
    _exit_with_parent(parent)
    signal.signal(signal.SIGTERM, handle_stop_signal)
    from vidground.flows.server.embedded import run_embedded_flow

    request_options = options.select_request_options(context.params)
    prepared, report = run_embedded_flow(cluster=cluster, **request_options)
    print_report_and_exit(report, as_json)
    if not as_json:
        _print_next_commands(prepared)


@app.command("serve")
def run_serve(
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1.")] = 4200,
    parent: ParentOption = None,
) -> None:
    """Run a Prefect server with the deployments of prefect.yaml, and a worker for them."""
    _exit_with_parent(parent)
    signal.signal(signal.SIGTERM, handle_stop_signal)
    from vidground.flows.server.deployments import serve_deployments

    serve_deployments(port)


def _exit_with_parent(parent: int | None) -> None:
    if parent:
        from vidground.pipeline.process_lifetime import die_with_parent

        die_with_parent(parent)


def _print_next_commands(prepared: "PreparedExtraction") -> None:
    from vidground.pipeline.videos.sample_dataset import VIDEOS

    program = Path(sys.executable).with_name("vidground")
    if shutil.which("vidground") == str(program):
        program = Path("vidground")
    elif program.is_relative_to(Path.cwd()):
        program = program.relative_to(Path.cwd())
    commands = [["status"]]
    videos = [*prepared.plan.completed_videos, *(job.video for job in prepared.plan.jobs)]
    if any(encoder.get_paired_encoders() for encoder in prepared.plan.encoders.values()):
        is_sample = {video.id for video in videos} == VIDEOS.keys()
        commands.append(["search", "a tabby cat" if is_sample else "a person walks in"])
    if videos:
        commands.append(["view"])
    print_stdout("\nNext, try:")
    for command in commands:
        print_stdout(f"  {shlex.join([str(program), *command, '--store', prepared.request.store])}")
