"""SnAG's sentence fusion and heads, which run on all of a video's levels as one sequence."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vidground.grounding.models.pyramid.backbone import gather_rows
from vidground.grounding.models.pyramid.layout import ROW_MULTIPLE, Layout
from vidground.grounding.models.snag.layers import (
    HEAD_COUNT,
    FeedForward,
    SlicedDropout,
    TemporalConvolution,
)
from vidground.grounding.models.snag.settings import SnagSettings

FUSION_LAYER_COUNT = 2
HEAD_RADIUS = 3  # of the receptive field of a head's three convolutions
RECEPTIVE_RADIUS = FUSION_LAYER_COUNT + HEAD_RADIUS  # of a logit, in rows of the fusion's input


class PointSequence(NamedTuple):
    """Rows (Q or 1, N) of points to fuse. An invalid row between two levels separates them."""

    points: Tensor  # indices into the layout's points
    valid_mask: Tensor  # (Q or 1, N, 1)
    levels: Tensor


def build_point_sequence(layout: Layout, video_index: int) -> PointSequence:
    """All of a video's points, (1, N)."""
    points = (layout.video_indices == video_index).nonzero()[:, 0]
    levels = layout.strides[points].log2().round().long()
    rows = torch.arange(len(points)) + levels
    columns = torch.zeros(3, 1, round_row_count(int(rows[-1]) + 1), dtype=torch.long)
    columns[:, 0, rows] = torch.stack([points, torch.ones_like(rows), levels])
    return PointSequence(columns[0], columns[1, ..., None].float(), columns[2])


def round_row_count(row_count: int) -> int:
    return row_count + -row_count % ROW_MULTIPLE


class FusionLayer(nn.Module):
    """Cross-attention from points to tokens gives each point a scale and a shift."""

    def __init__(self, settings: SnagSettings) -> None:
        super().__init__()
        width, text_width = settings.width, settings.text_width
        self.norm, self.query_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.convolution = TemporalConvolution(width, width, groups=width)
        self.text_norm = nn.LayerNorm(text_width)
        self.query, self.output = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.key, self.value = nn.Linear(text_width, width), nn.Linear(text_width, width)
        self.dropout = SlicedDropout(settings.dropout)
        self.modulation_norm = (
            nn.LayerNorm(width, elementwise_affine=False)
            if settings.modulation == "adaln"
            else nn.Identity()
        )
        self.feed_forward = FeedForward(width, settings)

    def forward(
        self, x: Tensor, valid_mask: Tensor, row_samples: Tensor, text: Tensor, text_mask: Tensor
    ) -> Tensor:
        """`x` (Q or 1, N, D) and `text` (Q, L, text_width) give (Q, N, D).

        There are far fewer tokens than points, so the query and output projections are
        multiplied into the keys and values, and never applied to the points.
        """
        text, head_width = self.text_norm(text), x.shape[2] // HEAD_COUNT
        keys, values = (
            layer(text).unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2)
            for layer in (self.key, self.value)
        )
        keys = keys / head_width**0.5
        biases = keys @ self.query.bias.view(HEAD_COUNT, -1, 1)
        biases = biases.masked_fill(~text_mask[:, None, :, None], -torch.inf)
        keys = torch.einsum(
            "qhlc,hcd->qhld", keys, self.query.weight.unflatten(0, (HEAD_COUNT, -1))
        )
        output_weight = self.output.weight.unflatten(1, (HEAD_COUNT, -1))
        # Each head's weights sum to 1, so its values can carry a share of the output bias.
        values = torch.einsum("qhlc,dhc->qhld", values, output_weight)
        values = (values + self.output.bias / HEAD_COUNT).flatten(1, 2)

        queries = self.query_norm(self.convolution(self.norm(x), valid_mask))
        queries = queries.expand(len(text), -1, -1)
        logits = torch.baddbmm(biases.flatten(1, 2), keys.flatten(1, 2), queries.mT)
        weights = logits.unflatten(1, (HEAD_COUNT, -1)).softmax(2).flatten(1, 2).mT
        scales, shifts = (self.dropout(weights @ half) for half in values.chunk(2, 2))
        modulated = torch.addcmul(shifts, scales, self.modulation_norm(x))
        return self.feed_forward(modulated, row_samples)


class Fusion(nn.Module):
    def __init__(self, settings: SnagSettings) -> None:
        super().__init__()
        self.level_count = settings.levels
        self.layers = nn.ModuleList(FusionLayer(settings) for _ in range(FUSION_LAYER_COUNT))
        self.norm = nn.LayerNorm(settings.width)

    def forward(
        self, x: Tensor, sequence: PointSequence, text: Tensor, lengths: Sequence[int]
    ) -> Tensor:
        """Fuse `x` (Q or 1, N, D) with Q sentences, each of `lengths` valid tokens in `text`."""
        text = text[:, : max(lengths)]
        text_mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(x.device)
        # Drop path is drawn for each sentence and level.
        sentence_indices = torch.arange(len(text), device=x.device)
        row_samples = sentence_indices[:, None] * self.level_count + sequence.levels
        for layer in self.layers:
            x = layer(x, sequence.valid_mask, row_samples, text, text_mask)
        return self.norm(x)


class Head(nn.Module):
    def __init__(self, width: int, output_width: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(TemporalConvolution(width, width) for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.output = TemporalConvolution(width, output_width, bias=True)

    def forward(self, x: Tensor, valid_mask: Tensor) -> Tensor:
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = norm(convolution(x, valid_mask)).relu_()
        return self.output(x, valid_mask).float()

    def compute_at(self, x: Tensor, valid_mask: Tensor, sentences: Tensor, rows: Tensor) -> Tensor:
        """Equal to `self(x, valid_mask)[sentences, rows]`, from those rows' receptive fields."""
        if not len(rows):
            return x.new_zeros(0, self.output.out_channels)
        offsets = torch.arange(-HEAD_RADIUS, HEAD_RADIUS + 1, device=x.device)
        neighbors = rows[:, None] + offsets
        is_inside = (neighbors >= 0) & (neighbors < x.shape[1])
        indices = sentences[:, None] * x.shape[1] + neighbors * is_inside
        window_mask = valid_mask.expand(len(x), -1, -1).flatten()[indices] * is_inside
        windows = gather_rows(x.flatten(0, 1), indices)
        return self(windows, window_mask[..., None])[:, HEAD_RADIUS]
