"""`vidground sbatch`."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import typer

from vidground.cli.commands import extract, training
from vidground.cli.console import print_stderr, print_stdout
from vidground.cli.formatting import format_count
from vidground.cli.options import select_request_options
from vidground.pipeline.errors import InputError
from vidground.pipeline.extraction.request import ExtractionRequest

app = typer.Typer()


@app.command("sbatch", context_settings={"ignore_unknown_options": True})
def submit_script(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="[train|sweep] ARGUMENT...",
            help="Those of that command, or else of `vidground extract`; see --sbatch for SLURM's.",
        ),
    ],
    shards: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Maximum jobs in the array. Extraction needs it."),
    ] = None,
    gpus: Annotated[int, typer.Option(min=0, max=1, metavar="N", help="For each job.")] = 1,
    cores: Annotated[int, typer.Option(min=1, metavar="N", help="For each job.")] = 8,
    memory: Annotated[str, typer.Option(metavar="SIZE", help="For each job.")] = "32G",
    time: Annotated[str, typer.Option(metavar="HH:MM:SS", help="Each job's limit.")] = "08:00:00",
    requeues: Annotated[
        int, typer.Option(min=0, metavar="N", help="Maximum requeues of a job at its time limit.")
    ] = 10,
    sbatch_options: Annotated[
        list[str] | None,
        typer.Option("--sbatch", metavar="OPTION", help="As in --sbatch=--partition=gpu; repeat."),
    ] = None,
    setup_lines: Annotated[
        list[str] | None,
        typer.Option("--setup", metavar="LINE", help="As in --setup 'module load cuda'; repeat."),
    ] = None,
    submit: Annotated[bool, typer.Option("--submit", help="Submit instead of printing.")] = False,
) -> None:
    """Write or submit a SLURM job that runs `vidground extract`, `train` or `sweep`."""
    from vidground.flows.cluster import slurm
    from vidground.flows.cluster.specs import SlurmClusterSpec

    SlurmClusterSpec.parse({"memory": memory, "time": time})
    resources = [f"--cpus-per-task={cores}", f"--mem={memory.rstrip('iB')}", f"--time={time}"]
    options = slurm.merge_options(
        [*resources, *slurm.build_gpu_options(gpus)], sbatch_options or []
    )
    for option in options:
        slurm.validate_option(option)
    has_array_option = slurm.has_option(options, "--array")  # its indices refer to --shards
    subcommand, arguments = _split_subcommand(arguments)
    command = typer.main.get_command(extract.app if subcommand == "extract" else training.app)
    command = getattr(command, "commands", {}).get(subcommand, command)
    parameters = command.make_context(f"vidground {subcommand}", [*arguments]).params
    if parameters.get("shard") or parameters.get("dry_run"):
        raise InputError("Leave out --shard and --dry-run: each job does its own shard.")
    if subcommand == "train" and (shards or has_array_option):
        raise InputError("A training run is one job. Leave out --shards and --array.")
    if not shards and (subcommand == "extract" or has_array_option):
        raise InputError("Pass --shards N, the maximum number of jobs.")
    if gpus and parameters["device"] == "auto":
        # A job that cannot use its GPU must fail, not fall back to the CPU.
        arguments = ["--device", "cuda", *_remove_device_option(arguments)]

    shard_indices = None  # every shard: a saved script may run later, on more videos
    if subcommand == "extract":
        shard_count, pending_indices, work = _plan_extraction(parameters, shards or 1)
        if submit and not pending_indices:
            print_stdout("The store is up to date, so no job was submitted.")
            return
        shard_indices = pending_indices if submit and not has_array_option else None
    else:
        run_count = _validate_training(subcommand, parameters)
        shard_count, work = min(shards or 0, run_count), format_count(run_count, "run")
    if has_array_option:
        shard_count = shards or 0
    script = slurm.build_script(
        subcommand, arguments, options, requeues, shard_count, shard_indices, setup_lines or []
    )
    job_count = len(shard_indices) if shard_indices else shard_count or 1
    print_stderr(f"{work} to do in {format_count(job_count, 'job')}.")
    if submit:
        job_id = slurm.submit_script(script)
        print_stdout(f"Submitted job {job_id}. Its logs go to {slurm.create_log_directory()}.")
    else:
        typer.echo(script.encode(errors="surrogateescape"), nl=False)


def _split_subcommand(arguments: list[str]) -> tuple[str, list[str]]:
    """`train` may also be a directory of videos to extract, so it needs one of its own options."""
    option_names = {argument.partition("=")[0] for argument in arguments}
    if arguments[0] in ("train", "sweep") and option_names & {"--train", "--out"}:
        return arguments[0], arguments[1:]
    is_explicit = arguments[0] == "extract" and not Path("extract").exists()
    return "extract", arguments[1:] if is_explicit else arguments


def _remove_device_option(arguments: list[str]) -> list[str]:
    """Remove an explicit `--device auto`."""
    return [
        argument
        for previous, argument in pairwise(["", *arguments])
        if "--device" not in (previous, argument.partition("=")[0])
    ]


def _plan_extraction(parameters: Mapping[str, Any], max_shards: int) -> tuple[int, list[int], str]:
    """Return the shard count, the indices of the shards with work, and a summary of that work."""
    from vidground.flows.preparation import plan_remote_extraction, plan_shards

    request = ExtractionRequest.parse(**select_request_options(parameters))
    plan = plan_remote_extraction(request)  # validate and download weights once, not per node
    return *plan_shards(plan, max_shards), format_count(len(plan.jobs), "video")


def _validate_training(subcommand: str, parameters: Mapping[str, Any]) -> int:
    """Raise now what a job would raise after its time in the queue. Return the run count."""
    from vidground.grounding.training.runner import resolve_request, validate_request
    from vidground.grounding.training.sweep import plan_sweep

    request = training.parse_training_request(parameters)
    if subcommand == "sweep":
        runs = [r.resolved for r in plan_sweep(request, training.parse_axes(parameters["axes"]))]
    else:
        runs = [resolve_request(request)]
    validate_request(runs[0])
    return len(runs)
