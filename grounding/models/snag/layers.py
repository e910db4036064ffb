"""Layers that SnAG's encoders, fusion and heads share. Sequences are (..., N, channels)."""

from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import sdpa_kernel

from vidground.grounding.models.pyramid.backbone import ATTENTION_BACKENDS
from vidground.grounding.models.snag.settings import SnagSettings

HEAD_COUNT = 4
INITIAL_LAYER_SCALE = 1e-4
MASK_OFFSET_COUNT = 2**20


def compute_position_encoding(length: int, width: int, table_length: int) -> Tensor:
    """Sinusoids (length, width). Beyond `table_length`, the table is interpolated to `length`."""
    frequencies = 10_000 ** (-2 * torch.arange(width // 2) / width)
    angles = torch.arange(min(length, table_length))[:, None] * frequencies
    table = torch.cat([angles.sin(), angles.cos()], 1) / width**0.5
    if length <= table_length:
        return table
    return functional.interpolate(table.T[None], length, mode="linear", align_corners=True)[0].T


@lru_cache(8)
def _get_dropout_mask(probability: float, size: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    mask = torch.rand(size + MASK_OFFSET_COUNT, generator=generator)
    return mask.ge_(probability).div_(1 - probability)


class SlicedDropout(nn.Dropout):
    """On a CPU, the mask is a random slice of a cached one. Drawing it took a third of a step."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu):
            return super().forward(input)
        size, start = input.numel(), int(torch.randint(MASK_OFFSET_COUNT, ()))
        mask = _get_dropout_mask(self.p, max(1 << size.bit_length(), MASK_OFFSET_COUNT))
        return input * mask[start : start + size].view(input.shape)


class TemporalConvolution(nn.Conv2d):
    """A length-preserving convolution that zeroes the input rows where `valid_mask` is 0."""

    def __init__(
        self, width: int, output_width: int, kernel: int = 3, groups: int = 1, bias: bool = False
    ) -> None:
        padding = (0, kernel // 2)
        super().__init__(width, output_width, (1, kernel), 1, padding, groups=groups, bias=bias)

    def forward(self, x: Tensor, valid_mask: Tensor) -> Tensor:  # type: ignore[override]
        x = x * valid_mask
        if x.is_cuda:  # cuDNN would build a plan for each new length
            return self.convolve_unfolded(x)
        channels_last = x.reshape(-1, 1, *x.shape[-2:]).movedim(3, 1)
        return super().forward(channels_last).movedim(1, 3).reshape(*x.shape[:-1], -1)

    def convolve_unfolded(self, x: Tensor) -> Tensor:
        kernel = self.kernel_size[1]
        windows = functional.pad(x, (0, 0, kernel // 2, kernel // 2)).unfold(-2, kernel, 1)
        if self.groups > 1:  # depthwise, which has no bias
            return (windows * self.weight.flatten(1)).sum(-1)
        return functional.linear(windows.flatten(-2), self.weight.flatten(1), self.bias)


class ResidualScale(nn.Module):
    """Adds a branch to its input, after layer scale and drop path."""

    def __init__(self, width: int, drop_path: float) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.full((width,), INITIAL_LAYER_SCALE))
        self.drop_path = drop_path

    def forward(self, x: Tensor, branch: Tensor, row_samples: Tensor) -> Tensor:
        """Rows with the same index in `row_samples` (..., N) are dropped together.

        Every index must be less than `row_samples.numel()`.
        """
        if self.training and self.drop_path:
            is_kept = functional.dropout(branch.new_ones(row_samples.numel()), self.drop_path)
            branch = branch * is_kept[row_samples, None]
        return torch.addcmul(x, branch, self.scale)


class FeedForward(nn.Module):
    """The residual MLP of a block."""

    def __init__(self, width: int, settings: SnagSettings) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            SlicedDropout(settings.dropout),
            nn.Linear(4 * width, width),
            SlicedDropout(settings.dropout),
        )
        self.residual = ResidualScale(width, settings.drop_path)

    def forward(self, x: Tensor, row_samples: Tensor) -> Tensor:
        return self.residual(x, self.mlp(x), row_samples)


def compute_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Multi-head attention of (B, M, D) to (B, L, D), where `mask` (B, M or 1, L) is true."""
    query, key, value = (
        x.unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2) for x in (query, key, value)
    )
    with sdpa_kernel(ATTENTION_BACKENDS):
        attended = functional.scaled_dot_product_attention(query, key, value, mask[:, None])
    return attended.transpose(1, 2).flatten(2)
