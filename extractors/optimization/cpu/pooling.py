"""Max pooling for the CPU."""

from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional

from vidground.extractors.optimization.convolutions import get_pool_geometry


class ShiftedMaxPool(nn.Module):
    """Max pooling as maxima of shifted views, an axis at a time, without torch's indices."""

    def __init__(self, layer: nn.MaxPool2d | nn.MaxPool3d) -> None:
        super().__init__()
        self.kernel, self.stride, self.padding = get_pool_geometry(layer)

    def forward(self, x: Tensor) -> Tensor:
        if any(self.padding):
            sides = [side for side in reversed(self.padding) for _ in range(2)]
            x = functional.pad(x, sides, value=-torch.inf)
        for axis, (kernel, stride) in enumerate(zip(self.kernel, self.stride, strict=True), 2):
            x = reduce(torch.maximum, x.unfold(axis, kernel, stride).unbind(-1))
        return x
