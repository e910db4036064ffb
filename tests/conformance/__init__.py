"""The publishers' outputs for synthetic weights and inputs, generated as README.md specifies."""

import json
import math
import zlib
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

BLOCK_SIZE = 1 << 15  # values per iteration, to fit in the CPU cache
FORMULAS = {
    "weight": lambda s: 1 + 0.25 * s,
    "bias": lambda s: 0.1 * s,
    "running_mean": lambda s: 0.1 * s,
    "running_var": lambda s: 1 + 0.5 * s,
    **dict.fromkeys(["_tmp_running_mean", "_tmp_running_var", "_running_iter"], lambda s: 100 + s),
}


def generate_tensor(name, shape, formula=lambda s: s):
    """formula(S(name, shape)), rounded once to float32. S itself is exact in float32."""
    values = np.empty(math.prod(shape), np.float32)
    for start in range(0, values.size, BLOCK_SIZE):
        x = np.arange(start + 1, min(start + BLOCK_SIZE, values.size) + 1, dtype=np.uint64)
        x = zlib.crc32(name.encode()) + x * 0x9E3779B97F4A7C15
        x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
        x = (x ^ (x >> 27)) * 0x94D049BB133111EB
        values[start : start + BLOCK_SIZE] = formula(((x ^ (x >> 31)) >> 40) / 2**23 - 1)
    return torch.from_numpy(values).view(shape)


class ConformanceVectors:
    """The manifest and expected outputs in the subdirectory `model`."""

    def __init__(self, model):
        directory = Path(__file__).parent / model
        self.manifest = json.loads((directory / "manifest.json").read_text())
        self.cases = {case["name"]: case for case in self.manifest["cases"]}
        with np.load(directory / "expected.npz") as arrays:
            self.expected = dict(arrays)

    @cached_property
    def states(self):
        return [
            {
                entry["key"]: self._generate_parameter(entry["key"], entry["shape"])
                for entry in file["tensors"]
            }
            for file in self.manifest["files"]
        ]

    def _generate_parameter(self, key, shape):
        suffix = key.rpartition(".")[2]
        if suffix == "num_batches_tracked":
            return torch.tensor(0)
        if len(shape) > 1:
            scale = math.sqrt(self.manifest["gain"] / math.prod(shape[1:]))
            return generate_tensor(key, shape, lambda s: s * scale)
        return generate_tensor(key, shape, FORMULAS[suffix])

    def save_checkpoints(self, directory, layout="key"):
        """Write synthetic checkpoints in torch's legacy format, and return their paths."""
        paths = []
        for file, state in zip(self.manifest["files"], self.states, strict=True):
            renamed_state = {e[layout]: state[e["key"]] for e in file["tensors"] if e[layout]}
            checkpoint = (
                {file["wrapped_under"]: renamed_state, "epoch": 50}
                if file["wrapped_under"]
                else renamed_state
            )
            paths.append(directory / Path(file["stands_in_for"]).name)
            torch.save(checkpoint, paths[-1], _use_new_zipfile_serialization=False)
        return paths

    def generate_input(self, name):
        """(1, C, T, H, W)"""
        case = self.cases[name]
        shape, blocks = case["shape_cthw"], (1, case["p"], case["q"], case["q"])
        cell_indices = [np.arange(size) // block for size, block in zip(shape, blocks, strict=True)]
        coarse = generate_tensor(
            f"{name}:coarse", [int(cell[-1]) + 1 for cell in cell_indices]
        ).numpy()
        fine = generate_tensor(f"{name}:fine", shape).double()
        return (
            0.75 * torch.from_numpy(coarse[np.ix_(*cell_indices)]).double() + 0.25 * fine
        ).float()[None]

    def assert_matches(self, case, output, actual):
        tolerance = self.manifest["atol_overrides"].get(output, self.manifest["atol"])
        expected = self.expected[f"{case}.{output}"]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)
