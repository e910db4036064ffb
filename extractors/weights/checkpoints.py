"""Strict loading of torch checkpoints."""

import pickle
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vidground.extractors.errors import WeightsError
from vidground.extractors.weights.legacy_checkpoints import (
    is_legacy_checkpoint,
    load_legacy_checkpoint,
)


def read_checkpoint(path: Path, mmap: bool = False) -> Any:
    """Read either of torch's formats, allowing only tensors and plain containers."""
    try:
        if is_legacy_checkpoint(path):
            return load_legacy_checkpoint(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except (
        pickle.UnpicklingError,
        struct.error,
        RuntimeError,
        EOFError,
        OSError,
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
        OverflowError,
        MemoryError,
    ) as error:
        raise WeightsError(
            f"{path} is not a torch checkpoint that holds only tensors. Check the path. If it "
            "is a download, it may be truncated or an error page: download it again."
        ) from error


def read_state_dict(path: Path, state_key: str | None = None) -> dict[str, Tensor]:
    """Read a state dict, nested in `state_key` if present, without `module.` prefixes."""
    state = read_checkpoint(path)
    if isinstance(state, Mapping) and state_key in state:
        state = state[state_key]
    if not isinstance(state, Mapping) or not all(isinstance(v, Tensor) for v in state.values()):
        raise WeightsError(f"{path} does not hold a state dict. Save `model.state_dict()`.")
    return {key.removeprefix("module."): value for key, value in state.items()}


def load_state_dict_strict(network: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    """Keys and shapes must match, except that `num_batches_tracked` is optional."""
    expected = network.state_dict()
    counters = {
        key: value for key, value in expected.items() if key.endswith("num_batches_tracked")
    }
    state = {**counters, **state}
    mismatches = {
        "missing": [key for key in expected if key not in state],
        "unexpected": [key for key in state if key not in expected],
        "with a different shape": [
            k for k in expected if k in state and state[k].shape != expected[k].shape
        ],
    }
    if any(mismatches.values()):
        details = "; ".join(
            f"{len(keys)} {mismatch}, such as {keys[0]}"
            for mismatch, keys in mismatches.items()
            if keys
        )
        raise WeightsError(f"{path} is not a checkpoint of this network. Tensors: {details}.")
    network.load_state_dict(state)
