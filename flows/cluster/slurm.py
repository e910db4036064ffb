"""SLURM's commands, and the scripts of extraction, training and sweep jobs."""

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from vidground.pipeline.errors import InputError

SIGNAL_LEAD_SECONDS = 60  # before a job's time limit
COMMAND_TIMEOUT_SECONDS = 120

# The options of a group set the same thing. sbatch rejects most combinations within a group.
_OPTION_GROUPS = (
    {"--mem", "--mem-per-cpu", "--mem-per-gpu"},
    {"--cpus-per-task", "-c", "--cpus-per-gpu"},
    {"--gres", "--gpus", "-G", "--gpus-per-node", "--gpus-per-socket", "--gpus-per-task"},
    {"--time", "-t"},
    {"--array", "-a"},
    {"--job-name", "-J"},
    {"--chdir", "-D"},
    {"--output", "-o"},
    {"--requeue", "--no-requeue"},
)

_SCRIPT_TEMPLATE = """\
#!/bin/bash
{directives}

cd {directory} || exit 2
set -e
# Environment setup, such as `module load cuda`. `vidground sbatch --setup LINE` adds a line.
{setup}set +e
{command} &
pid=$!
# SLURM sends USR1 shortly before the time limit. Stop cleanly, and requeue for the remaining work.
trap 'timed_out=1; kill -TERM $pid' USR1
trap 'kill -TERM $pid' TERM
wait $pid
status=$?
while kill -0 $pid 2>/dev/null; do
    wait $pid
    status=$?
done
if [[ -n $timed_out && $status -gt 128 && ${{SLURM_RESTART_COUNT:-0}} -lt {max_requeues} ]]; then
    scontrol requeue "{job_id}"
fi
exit $status
"""


def build_script(
    subcommand: str,
    arguments: Sequence[str],
    options: Sequence[str],
    max_requeues: int,
    shard_count: int | None = None,
    shard_indices: Sequence[int] | None = None,
    setup_lines: Sequence[str] = (),
) -> str:
    """`arguments` are those of `vidground SUBCOMMAND`, and `options` those of sbatch.

    With `shard_count` it is an array, with a job for each of `shard_indices`, by default for every
    shard. `setup_lines` are shell commands, which run first.
    """
    program = shlex.join([sys.executable, "-P", "-m", "vidground", subcommand])
    array_options, log_suffix, job_id = [], "%j", "$SLURM_JOB_ID"
    if shard_count:
        indices = range(shard_count) if shard_indices is None else shard_indices
        array_options, log_suffix = [f"--array={_format_ranges(indices)}"], "%A_%a"
        job_id = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
        program += f' --shard "$SLURM_ARRAY_TASK_ID/{shard_count}"'
    default_options = [
        "--job-name=vidground",
        *array_options,
        f"--chdir={Path.cwd()}",
        f"--output={create_log_directory()}/%x-{log_suffix}.log",
        "--open-mode=append",
        "--requeue",
        f"--signal=B:USR1@{SIGNAL_LEAD_SECONDS}",
    ]
    return _SCRIPT_TEMPLATE.format(
        directives="\n".join(map(_format_directive, merge_options(default_options, options))),
        directory=shlex.quote(str(Path.cwd())),
        setup="".join(f"{line}\n" for line in setup_lines),
        command=f"{program} {shlex.join(arguments)}",
        max_requeues=max_requeues,
        job_id=job_id,
    )


def merge_options(default_options: Sequence[str], user_options: Sequence[str]) -> list[str]:
    """Return `user_options`, after those `default_options` that they do not override.

    `--mem-per-cpu=4G` overrides `--mem=32G`. `--gres=tmp:1G` extends `--gres=gpu:1`.
    """
    overrides = []
    default_gres = next((o for o in default_options if o.startswith("--gres=")), None)
    has_gpu_option = any(has_option([o], "--gres") and not _is_other_gres(o) for o in user_options)
    for option in user_options:
        if default_gres and _is_other_gres(option) and not has_gpu_option:
            option = f"{default_gres},{_split_option(option)[1]}"
        overrides.append(option)
    defaults = [o for o in default_options if not has_option(overrides, _split_option(o)[0])]
    return defaults + overrides


def has_option(options: Sequence[str], name: str) -> bool:
    """Whether `options` has the option `name`, or another of its group."""
    group = next((group for group in _OPTION_GROUPS if name in group), {name})
    return any(_split_option(option)[0] in group for option in options)


def validate_option(option: str) -> None:
    if not re.match(r"--?\w", option) or not option.isprintable():
        raise InputError(f"{option!r} is not an option of sbatch. Write it as in --qos=long.")


def _split_option(option: str) -> tuple[str, str]:
    """Return the name and value of `--time=5`, `--time 5`, `-t 5` or `-t5`."""
    match = re.match(r"\s*(--[\w-]+|-\w)[=\s]*(.*)", option)
    return (match[1], match[2]) if match else (option, "")


def _is_other_gres(option: str) -> bool:
    """Whether `option` requests only generic resources other than a GPU or a share of one."""
    name, value = _split_option(option)
    return name == "--gres" and not re.search(r"\b(gpu|mps|shard|none)\b", value)


def _format_ranges(indices: Sequence[int]) -> str:
    """`[0, 1, 2, 5]` gives `0-2,5`."""
    index_set = set(indices)
    starts = [index for index in indices if index - 1 not in index_set]
    ends = [index for index in indices if index + 1 not in index_set]
    return ",".join(
        f"{start}-{end}" if start < end else str(start)
        for start, end in zip(starts, ends, strict=True)
    )


def _format_directive(option: str) -> str:
    validate_option(option)
    name, equals, value = option.partition("=")
    return f"#SBATCH {name}{equals}{shlex.quote(value) if equals else ''}"


def build_gpu_options(gpu_count: int) -> list[str]:
    return [f"--gres=gpu:{gpu_count}"] if gpu_count else []


def create_log_directory() -> Path:
    """Return the log directory. SLURM fails a job silently if it does not exist."""
    directory = Path("slurm-logs")
    try:
        directory.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {directory.absolute()}: {error.strerror}.") from error
    return directory


def submit_script(script: str, *options: str) -> str:
    """Run sbatch, and return the job id."""
    return _run_command(["sbatch", "--parsable", *options], script).partition(";")[0]


def has_queued_jobs(job_name: str) -> bool:
    try:
        return bool(_run_command(["squeue", "--noheader", "--name", job_name]))
    except InputError:  # the controller is busy, so the jobs may still exist
        return True


def _run_command(command: list[str], stdin_text: str = "") -> str:
    try:
        result = subprocess.run(
            command,
            input=stdin_text,
            capture_output=True,
            errors="surrogateescape",
            timeout=COMMAND_TIMEOUT_SECONDS,
        )
    except FileNotFoundError as error:
        raise InputError(f"{command[0]} was not found. Run this on a SLURM cluster.") from error
    except subprocess.TimeoutExpired as error:
        raise InputError(f"{command[0]} timed out after {COMMAND_TIMEOUT_SECONDS} s.") from error
    if result.returncode:
        raise InputError(f"SLURM rejected the request: {result.stderr.strip()}")
    return result.stdout.strip()
