"""The weights of a user's encoder that declares no published source."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from blake3 import blake3

from vidground.extractors.errors import WeightsError


class CustomWeights:
    """There is nothing to download. `weights=PATH` is a file, or a directory of files."""

    origin = "the encoder's own"
    license = "not stated"

    def is_cached(self) -> bool:
        return True

    def fetch_files(self) -> list[Path]:
        return []

    def resolve_local_files(self, path: Path) -> list[Path]:
        if not (files := sorted(filter(Path.is_file, [path, *path.rglob("*")]))):
            raise WeightsError(f"There is no weights file at {path}.")
        return files


def compute_state_digest(state: Mapping[str, Any], prefix: str = "") -> str:
    """BLAKE3 of `prefix` and the tensors of a `state_dict`."""
    digest = blake3(prefix.encode())
    for tensor in filter(torch.is_tensor, state.values()):
        digest.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()
