"""A bottom-up and top-down feature pyramid over packed rows."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from vidground.grounding.models.pyramid.layout import GAP, KERNEL_SIZE, Level

HEAD_COUNT = 4
# All but cuDNN, which builds a plan for each new length.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """`rows[indices]`, with a gradient that is summed in a fixed order, so resuming is exact."""
    return functional.embedding(indices, rows)


class ConvolutionBlock(nn.Module):
    """A residual depthwise convolution and MLP on (N, width)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, (1, KERNEL_SIZE), padding=(0, GAP), groups=width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.Linear(2 * width, width),
        )

    def forward(self, x: Tensor, level: Level) -> Tensor:
        rows = (x * level.valid_mask)[None, None].movedim(3, 1)  # channels-last, for oneDNN
        if rows.is_cuda:  # avoids cuDNN, which spends a second on a plan for each new length
            rows = rows.contiguous()
        return x + self.mlp(self.depthwise(rows).movedim(1, 3)[0, 0])


class AttentionBlock(nn.Module):
    """Residual self-attention on (N, width), within each video."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.input = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, level: Level) -> Tensor:
        grouped = gather_rows(self.input(x), level.groups).unflatten(2, (3, HEAD_COUNT, -1))
        query, key, value = grouped.permute(2, 0, 3, 1, 4)
        mask = level.group_mask[:, None, None]
        with sdpa_kernel(ATTENTION_BACKENDS):
            attended = functional.scaled_dot_product_attention(query, key, value, mask)
        attended = attended.transpose(1, 2).reshape(-1, x.shape[1])
        return x + self.output(gather_rows(attended, level.group_positions))


class FeaturePyramid(nn.Module):
    """Input rows (T, width) to the features of all levels' points, (P, width)."""

    def __init__(self, width: int, level_count: int, attention_levels: int) -> None:
        super().__init__()
        self.bottom_up, self.top_down = (
            nn.ModuleList(ConvolutionBlock(width) for _ in range(level_count)) for _ in range(2)
        )
        self.attention = nn.ModuleList(
            AttentionBlock(width) for _ in range(min(attention_levels, level_count))
        )
        self.level_embeddings = nn.Parameter(torch.zeros(level_count, width))

    def forward(self, x: Tensor, levels: Sequence[Level]) -> Tensor:
        lateral: list[Tensor] = []
        for block, level in zip(self.bottom_up, levels, strict=True):
            first, second = (gather_rows(x, rows) for rows in level.children.T)
            x = block(torch.maximum(first, second) if lateral else first, level)
            lateral.append(x)
        outputs = []
        for depth, index in enumerate(reversed(range(len(levels)))):
            level = levels[index]
            x = lateral[index] + gather_rows(x, level.parents) if depth else lateral[index]
            if depth < len(self.attention):
                x = self.attention[depth](x, level)
            x = self.top_down[index](x, level)
            outputs.append(gather_rows(x, level.points) + self.level_embeddings[index])
        return torch.cat(outputs[::-1])
