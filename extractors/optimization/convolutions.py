"""An inference-only convolution with a fused epilogue, on channels-last tensors."""

import torch
from torch import Tensor, nn
from torch.nn import functional

MAX_STEM_CHANNELS = 4


def to_channels_last(x: Tensor, dtype: torch.dtype) -> Tensor:
    layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    return x.to(dtype, memory_format=layout).contiguous(memory_format=layout)


def _round_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A stem's filters keep their sums, so that an edge filter still gives zero on flat areas."""
    if weight.shape[1] > MAX_STEM_CHANNELS:
        return weight.to(dtype)
    taps = weight.flatten(2)
    rounded = taps.to(dtype).float()
    smallest_tap = taps.abs().argmin(2, keepdim=True)  # it has the least rounding error
    rounded = rounded.scatter_add(2, smallest_tap, (taps - rounded).sum(2, keepdim=True))
    return rounded.view(weight.shape).to(dtype)


class Convolution(nn.Module):
    """A convolution, plus `residual` if given, then clamped to [0, `ceiling`] if that is set.

    So a ceiling of infinity is ReLU, and one of 6 is ReLU6. This class runs on any device.
    """

    weight: Tensor
    bias: Tensor
    may_overwrite_residual = False

    def __init__(
        self, layer: nn.Conv2d | nn.Conv3d, ceiling: float | None, dtype: torch.dtype
    ) -> None:
        super().__init__()
        bias = torch.zeros(layer.out_channels) if layer.bias is None else layer.bias
        weight = to_channels_last(_round_weight(layer.weight.detach(), dtype), dtype)
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias.detach().float())  # the most sensitive to rounding
        self.stride, self.padding, self.dilation = layer.stride, layer.padding, layer.dilation
        self.groups, self.ceiling = layer.groups, ceiling

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.convolve(x)
        y.movedim(1, -1).add_(self.bias)
        return self.apply_epilogue(y, residual)

    def convolve(self, x: Tensor) -> Tensor:
        convolve = functional.conv2d if x.ndim == 4 else functional.conv3d
        x = to_channels_last(x, self.weight.dtype)
        with torch.autocast(x.device.type, enabled=False):  # the weights' precision decides
            return convolve(
                x, self.weight, None, self.stride, self.padding, self.dilation, self.groups
            )

    def apply_epilogue(self, y: Tensor, residual: Tensor | None) -> Tensor:
        if residual is not None:
            y += residual
        return y if self.ceiling is None else y.clamp_(0, self.ceiling)


def get_pool_geometry(layer: nn.MaxPool2d | nn.MaxPool3d) -> list[tuple[int, ...]]:
    """The kernel size, stride and padding, each with one value for each axis."""
    rank = 2 if isinstance(layer, nn.MaxPool2d) else 3
    settings = layer.kernel_size, layer.stride, layer.padding
    return [(value,) * rank if isinstance(value, int) else tuple(value) for value in settings]
