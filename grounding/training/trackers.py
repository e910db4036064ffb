"""Logging of each epoch's metrics to TensorBoard and Weights & Biases, through accelerate."""

import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from accelerate.tracking import GeneralTracker, TensorBoardTracker, WandBTracker

from vidground.grounding.inference.run_directory import EpochMetrics, RunDirectory, RunRecord
from vidground.pipeline.errors import InputError

WANDB_ID_FILE = "wandb/run-id"


def _start_tensorboard(directory: RunDirectory, record: RunRecord) -> tuple[GeneralTracker, int]:
    """Return the tracker, and the first epoch that it lacks."""
    # purge_step hides the events of earlier processes, since every epoch is logged again.
    tracker = TensorBoardTracker("tensorboard", directory.path, purge_step=0)
    tracker.start()
    tracker.log({"command": f"    {record.command}"}, step=0)  # indented, it is not Markdown
    return tracker, 1


def _start_wandb(directory: RunDirectory, record: RunRecord) -> tuple[GeneralTracker, int]:
    import wandb

    if not (run_id := directory.files.get(WANDB_ID_FILE)):
        directory.files.put(WANDB_ID_FILE, run_id := secrets.token_hex(8).encode())
    tracker = WandBTracker(
        os.environ.get("WANDB_PROJECT", "vidground"),
        name=os.environ.get("WANDB_NAME", directory.path.resolve().name),
        id=run_id.decode(),
        resume="allow",
        reinit="create_new",  # the caller may have a run of its own
        dir=directory.path,
        config={"model": record.model_name, "features": str(record.inputs), **record.settings},
        allow_val_change=True,
    )
    try:
        tracker.start()
    except wandb.Error as error:
        raise InputError(
            f"Cannot start the tracker wandb: {error} Run `wandb login`, or set WANDB_MODE=offline."
        ) from error
    return tracker, tracker.run.step


_START_FUNCTIONS = {"tensorboard": _start_tensorboard, "wandb": _start_wandb}


def validate_trackers(names: Sequence[str]) -> None:
    for name in names:
        if name not in _START_FUNCTIONS:
            choices = ", ".join(_START_FUNCTIONS)
            raise InputError(f"There is no tracker {name!r}. Choose from: {choices}.")
        # In a run directory, `wandb/` and `tensorboard/` are found as namespace packages.
        if not getattr(find_spec(name), "origin", None):
            raise InputError(f"The tracker {name} is not installed. Run `pip install {name}`.")


@contextmanager
def open_trackers(
    names: Sequence[str],
    directory: RunDirectory,
    record: RunRecord,
    history: Sequence[EpochMetrics],
) -> Iterator[Callable[[EpochMetrics], None]]:
    """Log the epochs of `history` that a tracker lacks, and yield a function that logs one more."""
    with ExitStack() as stack:
        trackers = []
        for name in names:
            tracker, first_epoch = _START_FUNCTIONS[name](directory, record)
            stack.callback(tracker.finish)
            trackers.append(tracker)
            for metrics in history[max(first_epoch, 1) - 1 :]:
                _log_epoch([tracker], metrics)
        yield lambda metrics: _log_epoch(trackers, metrics)


def _log_epoch(trackers: Sequence[GeneralTracker], metrics: EpochMetrics) -> None:
    for tracker in trackers:
        options = {"commit": True} if isinstance(tracker, WandBTracker) else {}  # or it lags
        tracker.log(dict(metrics), step=int(metrics["epoch"]), **options)
