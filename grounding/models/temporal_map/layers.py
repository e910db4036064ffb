"""The 2D temporal map, computed only at the cells that can change a candidate's score.

Cell (i, j) is the span from clip i to clip j. A map is (batch, cells, channels).
"""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from vidground.grounding.models.temporal_map.sparse_convolution import (
    MultiplyFunction,
    TiledConvolution,
    Tiling,
)

Aggregation = Literal["outer", "max"]

CPU_CACHE_ELEMENTS = 1_000_000


def build_candidate_mask(clips: int, dense_clips: int) -> Tensor:
    """2D-TAN's sparse candidates, (clips, clips).

    Spans of up to `dense_clips` start anywhere. Each doubling of length doubles the step.
    """
    start_indices = torch.arange(clips)[:, None]
    lengths = torch.arange(clips) - start_indices + 1
    steps = 2 ** (lengths / dense_clips).clamp(min=1).log2().ceil().long()
    return (lengths > 0) & (lengths % steps == 0) & (start_indices % steps == 0)


class CellLayer(nn.Module):
    """Convolution, batch norm, ReLU and a weight for each cell.

    Batch norm takes its statistics from the computed cells, and would cancel a bias.
    """

    cell_weights: Tensor

    def __init__(self, source: Tensor, cell_weights: Tensor, kernel: int, width: int) -> None:
        super().__init__()
        self.source, self.target, self.kernel = source, cell_weights > 0, kernel
        self.register_buffer("cell_weights", cell_weights[self.target][:, None], False)
        bound = (kernel**2 * width) ** -0.5  # nn.Conv2d's default initialization
        self.weight = nn.Parameter(torch.empty(kernel**2, width, width).uniform_(-bound, bound))
        self.norm = nn.BatchNorm1d(width)
        self._tilings: dict[tuple[torch.device, torch.dtype], Tiling] = {}
        self._folded: tuple[object, MultiplyFunction, Tensor] | None = None

    def forward(self, values: Tensor) -> Tensor:
        device = values.device
        if torch.is_autocast_enabled(device.type):
            values = values.to(torch.get_autocast_dtype(device.type))
        if (device, values.dtype) not in self._tilings:
            tiling = Tiling(self.source, self.target, self.kernel, values)
            self._tilings[device, values.dtype] = tiling
        tiling = self._tilings[device, values.dtype]
        if self.training or torch.is_grad_enabled():
            values = TiledConvolution.apply(values, self.weight.to(values.dtype), tiling)
            values = self.norm(values.flatten(0, 1)).view_as(values)
            values = values * self.cell_weights.to(values.dtype)
        else:
            multiply, bias = self._fold_batch_norm(tiling, values.dtype)
            values = tiling.convolve(values, multiply).add_(bias).mul_(self.cell_weights)
        return values.relu_()  # the weights are positive, so they may come first

    def _fold_batch_norm(
        self, tiling: Tiling, dtype: torch.dtype
    ) -> tuple[MultiplyFunction, Tensor]:
        """Return the multiplication and bias with batch norm folded in, cached until modified."""
        key = tiling, [(x.data_ptr(), x._version) for x in (*self.parameters(), *self.buffers())]
        if self._folded is None or self._folded[0] != key:
            mean, variance = map(self.norm.get_buffer, ("running_mean", "running_var"))
            scale = self.norm.weight * (variance + self.norm.eps).rsqrt()
            multiply = tiling.create_multiply((self.weight * scale).to(dtype))
            self._folded = key, multiply, (self.norm.bias - mean * scale).to(dtype)
        return self._folded[1:]


class CellMap(nn.Module):
    """Clips (batch, N, width) to the features of the candidates (batch, M, width).

    The first layer pads for all of them, and a cell's weight is one over the number of valid
    cells under its kernel, as in 2D-TAN.
    """

    start_indices: Tensor
    end_indices: Tensor

    def __init__(
        self, candidates: Tensor, aggregation: Aggregation, width: int, kernel: int, layers: int
    ) -> None:
        super().__init__()
        self.aggregation = aggregation
        paddings = [(kernel - 1) * layers // 2] + [0] * (layers - 1)
        valid, counts = candidates, []
        for padding in paddings:
            counts.append(_count_under_kernel(valid, kernel, padding))
            valid = counts[-1] > 0
        # In reverse layer order: a cell is active if a later layer reads it and it can be nonzero.
        filled = torch.ones_like(candidates) if aggregation == "outer" else candidates
        nonzero = [filled, *(count > 0 for count in counts)]
        active, reversed_layers = candidates, []
        for index in reversed(range(layers)):
            read_mask = _count_under_kernel(active, kernel, kernel - 1 - paddings[index]) > 0
            weights = torch.where(active, 1 / counts[index], 0)
            active = read_mask & nonzero[index]
            reversed_layers.append(CellLayer(active, weights, kernel, width))
        self.layers = nn.Sequential(*reversed(reversed_layers))

        start_indices, end_indices = active.nonzero().unbind(1)
        if aggregation == "max":
            # Sparse table lookup: a span is the union of two ranges of 2^level clips.
            levels = torch.frexp((end_indices - start_indices + 1).float()).exponent.long() - 1
            rows = levels * len(candidates)
            start_indices, end_indices = rows + start_indices, rows + end_indices + 1 - 2**levels
        self.register_buffer("start_indices", start_indices, persistent=False)
        self.register_buffer("end_indices", end_indices, persistent=False)

    def forward(self, clips: Tensor) -> Tensor:
        if self.training or not clips.is_cpu:
            return self._compute_candidates(clips)
        # In eval mode the items are independent, so process chunks that fit in the CPU cache.
        chunk_size = max(1, CPU_CACHE_ELEMENTS // (len(self.start_indices) * clips.shape[2]))
        return torch.cat([self._compute_candidates(chunk) for chunk in clips.split(chunk_size)])

    def _compute_candidates(self, clips: Tensor) -> Tensor:
        is_outer = self.aggregation == "outer"
        table = clips if is_outer else _build_range_max_table(clips)
        item_offsets = torch.arange(len(table), device=table.device)[:, None] * table.shape[1]
        # Unlike indexing, `embedding` sums its gradient in a fixed order.
        first, last = (
            functional.embedding(item_offsets + rows, table.flatten(0, 1))
            for rows in (self.start_indices, self.end_indices)
        )
        return self.layers(first * last if is_outer else torch.maximum(first, last))


def _count_under_kernel(mask: Tensor, kernel: int, padding: int) -> Tensor:
    padded = functional.pad(mask.float(), (padding,) * 4)
    return padded.unfold(0, kernel, 1).unfold(1, kernel, 1).sum((2, 3))


def _build_range_max_table(clips: Tensor) -> Tensor:
    """Row level * N + i is the maximum of clips i to i + 2^level - 1, where those exist."""
    levels = [clips]
    for level in range(clips.shape[1].bit_length() - 1):
        levels.append(torch.maximum(levels[-1], levels[-1].roll(-(2**level), 1)))
    return torch.cat(levels, 1)
