"""Dense reference implementation of the 2D temporal map: nn.Conv2d over all N x N cells.

It is the benchmark's baseline, and the tests check that the sparse implementation matches it.
"""

import copy
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from vidground.grounding.models.temporal_map.layers import CellLayer, CellMap
from vidground.grounding.models.temporal_map.model import TemporalMapModel


class DenseMap(nn.Module):
    """A drop-in replacement for a `CellMap`, with the same weights."""

    def __init__(self, sparse: CellMap, candidates: Tensor) -> None:
        super().__init__()
        self.aggregation, self.candidates = sparse.aggregation, candidates
        self.convolutions, self.norms = nn.ModuleList(), nn.ModuleList()
        self.cell_weights = []
        valid_mask = candidates[None, None].float()
        for index, layer in enumerate(cast(list[CellLayer], sparse.layers)):
            kernel_size, width = layer.kernel, layer.norm.num_features
            padding = (kernel_size - 1) * len(sparse.layers) // 2 if index == 0 else 0
            convolution = nn.Conv2d(width, width, kernel_size, padding=padding, bias=False)
            weight = layer.weight.detach().permute(2, 1, 0).unflatten(2, (kernel_size, kernel_size))
            convolution.weight = nn.Parameter(weight.contiguous())
            norm = nn.BatchNorm2d(width)
            norm.load_state_dict(layer.norm.state_dict())
            self.convolutions.append(convolution)
            self.norms.append(norm)
            valid_counts = functional.conv2d(
                valid_mask, torch.ones(1, 1, kernel_size, kernel_size), padding=padding
            )
            valid_mask = (valid_counts > 0.5).float()
            self.cell_weights.append(valid_mask / valid_counts.round().clamp(min=1))

    def forward(self, clips: Tensor) -> Tensor:
        """(batch, N, width) to (batch, M, width)."""
        if self.aggregation == "outer":
            cells = clips[:, :, None] * clips[:, None]
        else:
            cells = clips.new_zeros(len(clips), *self.candidates.shape, clips.shape[2])
            for i, j in self.candidates.nonzero().tolist():
                cells[:, i, j] = clips[:, i : j + 1].amax(1)
        cells = cells.permute(0, 3, 1, 2)  # channels last, which is the faster layout on a CPU
        for convolution, norm, weights in zip(
            self.convolutions, self.norms, self.cell_weights, strict=True
        ):
            cells = norm(convolution(cells)).relu() * weights.to(cells)
        return cells.permute(0, 2, 3, 1)[:, self.candidates]


def create_dense_model(model: TemporalMapModel) -> TemporalMapModel:
    dense: Any = copy.deepcopy(model)
    for module in filter(None, (dense, dense.conditioned)):
        module.map = DenseMap(module.map, model.candidates).to(model.device)
    return cast(TemporalMapModel, dense.train(model.training))
