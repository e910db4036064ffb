"""Strict loading of transformers models."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from vidground.extractors.errors import WeightsError
from vidground.extractors.weights.checkpoints import read_checkpoint
from vidground.extractors.weights.hub import TENSOR_PATTERNS
from vidground.extractors.weights.legacy_checkpoints import is_legacy_checkpoint


@contextmanager
def translate_loading_errors(directory: Path | str) -> Iterator[None]:
    """Silence transformers' logging, and translate its errors to a WeightsError for `directory`."""
    from safetensors import SafetensorError
    from transformers.utils import logging as transformers_logging

    verbosity = transformers_logging.get_verbosity()
    was_progress_bar_enabled = transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    except (
        OSError,
        ValueError,
        RuntimeError,
        EOFError,
        pickle.UnpicklingError,
        SafetensorError,
    ) as error:
        reason = str(error).strip().partition("\n")[0]
        raise WeightsError(f"Cannot load the model in {directory}: {reason}") from error
    finally:
        transformers_logging.set_verbosity(verbosity)
        if was_progress_bar_enabled:
            transformers_logging.enable_progress_bar()


def load_config(directory: Path) -> Any:
    from transformers import AutoConfig

    with translate_loading_errors(directory):
        return AutoConfig.from_pretrained(directory, trust_remote_code=False)


@contextmanager
def _convert_legacy_checkpoints(directory: Path) -> Iterator[Path]:
    """Yield `directory`, or a temporary copy if its tensors are in torch's pre-1.6 format."""
    safetensors_paths, torch_paths = (list(directory.glob(pattern)) for pattern in TENSOR_PATTERNS)
    if safetensors_paths or not any(map(is_legacy_checkpoint, torch_paths)):
        yield directory
        return
    with TemporaryDirectory(ignore_cleanup_errors=True) as converted_directory:
        for path in directory.iterdir():
            if path in torch_paths:
                torch.save(read_checkpoint(path), Path(converted_directory, path.name))
            else:
                Path(converted_directory, path.name).symlink_to(path.absolute())
        yield Path(converted_directory)


def load_model(
    model_class: Any, directory: Path, optional_key_prefix: str | None = None, **options: Any
) -> Any:
    """Ignore unexpected keys. Only keys that start with `optional_key_prefix` may be missing."""
    with translate_loading_errors(directory), _convert_legacy_checkpoints(directory) as source:
        model, loading_info = model_class.from_pretrained(
            source,
            dtype=torch.float32,
            weights_only=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    missing_keys = sorted(loading_info["missing_keys"])
    if optional_key_prefix:
        missing_keys = [key for key in missing_keys if not key.startswith(optional_key_prefix)]
    if missing_keys:
        raise WeightsError(
            f"{directory} is not a checkpoint of {type(model).__name__}: "
            f"{len(missing_keys)} tensors are missing, such as {missing_keys[0]}."
        )
    return model
