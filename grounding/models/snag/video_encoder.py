"""SnAG's video encoder: a local-attention pyramid, over the packed rows of a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from vidground.grounding.models.base import FeatureInput
from vidground.grounding.models.pyramid.backbone import gather_rows
from vidground.grounding.models.pyramid.layout import ROW_MULTIPLE, Layout, Level, build_layout
from vidground.grounding.models.snag.layers import (
    FeedForward,
    ResidualScale,
    SlicedDropout,
    TemporalConvolution,
    compute_attention,
    compute_position_encoding,
)
from vidground.grounding.models.snag.settings import SnagSettings


class PackedVideos(NamedTuple):
    rows: Tensor  # (T, input width), concatenated
    input_levels: list[Level]  # before and, with a stride of 2, after the first convolution
    positions: Tensor  # (level-0 points, width)
    layout: Layout  # a point's center is its index times its stride
    row_videos: list[Tensor]  # for each level, (N,): the video index plus 1, or 0 between videos


def pack_videos(videos: Sequence[Tensor], settings: SnagSettings) -> PackedVideos:
    row_counts = [len(rows) for rows in videos]
    lengths = [-(-count // settings.embedding_stride) for count in row_counts]
    layout = build_layout(lengths, settings.levels)
    row_videos = []
    for index, level in enumerate(layout.levels):
        indices = torch.zeros(len(level.valid_mask), dtype=torch.long)
        indices[level.points] = layout.video_indices[layout.strides == 2**index] + 1
        row_videos.append(indices)
    return PackedVideos(
        torch.cat(list(videos)),
        build_layout(row_counts, settings.embedding_stride).levels,
        torch.cat([_encode_positions(length, settings) for length in lengths]),
        layout._replace(centers=layout.centers // layout.strides * layout.strides),
        row_videos,
    )


def _encode_positions(length: int, settings: SnagSettings) -> Tensor:
    if not settings.position_encoding:
        return torch.zeros(length, settings.width)
    # The published model stretches the table over a long video and its padding to this multiple.
    multiple = (settings.window - 1) * 2 ** (settings.levels - 1)
    padded_length = length + -length % multiple * (length > settings.length)
    return compute_position_encoding(padded_length, settings.width, settings.length)[:length]


def compute_local_attention(
    query: Tensor, key: Tensor, value: Tensor, row_videos: Tensor, window: int
) -> Tensor:
    """Each row of (N, D) attends to the `window` rows around it that belong to the same video.

    Chunks of queries attend to overlapping chunks of keys, so the cost is linear in N.
    """
    radius, size = window // 2, ROW_MULTIPLE + window - 1

    def split_keys(x: Tensor) -> Tensor:
        return functional.pad(x, (0, 0, radius, radius)).unfold(0, size, ROW_MULTIPLE).mT

    indices = torch.arange(size, device=query.device)
    is_near = (indices - radius - indices[:ROW_MULTIPLE, None]).abs() <= radius
    is_same_video = row_videos.view(-1, ROW_MULTIPLE, 1) == split_keys(row_videos[:, None]).mT
    key, value = (split_keys(x).contiguous() for x in (key, value))
    chunks = query.unflatten(0, (-1, ROW_MULTIPLE))
    return compute_attention(chunks, key, value, is_near & is_same_video).flatten(0, 1)


class VideoBlock(nn.Module):
    """A transformer block whose query, key and value each pass a depthwise convolution."""

    def __init__(self, settings: SnagSettings) -> None:
        super().__init__()
        width, self.window = settings.width, settings.window
        self.norm = nn.LayerNorm(width)
        self.convolutions = nn.ModuleList(
            TemporalConvolution(width, width, groups=width) for _ in range(3)
        )
        self.projections = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width)) for _ in range(3)
        )
        self.output = nn.Sequential(nn.Linear(width, width), SlicedDropout(settings.dropout))
        self.residual = ResidualScale(width, settings.drop_path)
        self.feed_forward = FeedForward(width, settings)

    def forward(
        self, x: Tensor, valid_mask: Tensor, row_videos: Tensor, even_rows: Tensor | None = None
    ) -> Tensor:
        """`even_rows` makes the stride 2. `valid_mask` describes the input's rows."""
        normalized = self.norm(x)
        inputs = [convolution(normalized, valid_mask) for convolution in self.convolutions]
        if even_rows is not None:
            inputs = [gather_rows(rows, even_rows) for rows in inputs]
            neighbors = torch.stack([even_rows - 1, even_rows, even_rows + 1]).clamp(0, len(x) - 1)
            neighbors = neighbors.where(valid_mask[neighbors, 0] > 0, even_rows)
            x = gather_rows(x, neighbors).amax(0)
        query, key, value = (
            projection(rows) for projection, rows in zip(self.projections, inputs, strict=True)
        )
        attended = compute_local_attention(query, key, value, row_videos, self.window)
        return self.feed_forward(self.residual(x, self.output(attended), row_videos), row_videos)


class VideoEncoder(nn.Module):
    """Encodes the points of all levels, (P, width), in the order of the layout."""

    def __init__(self, input_width: int, settings: SnagSettings) -> None:
        super().__init__()
        width = settings.width
        self.input = nn.Sequential(
            FeatureInput(input_width, settings), nn.Linear(input_width, width)
        )
        self.first_convolution = TemporalConvolution(
            width, width, 2 * settings.embedding_stride + 1
        )
        self.second_convolution = TemporalConvolution(width, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.stem = nn.ModuleList(VideoBlock(settings) for _ in range(settings.stem_blocks))
        self.branch = nn.ModuleList(VideoBlock(settings) for _ in range(settings.levels))

    def forward(self, videos: PackedVideos) -> Tensor:
        (input_level, *strided_levels), levels = videos.input_levels, videos.layout.levels
        x = gather_rows(self.input(videos.rows), input_level.children[:, 0])
        x = self.first_convolution(x, input_level.valid_mask)
        for level in strided_levels:
            x = gather_rows(x, level.children[:, 0])
        valid_mask = levels[0].valid_mask
        x = self.second_norm(self.second_convolution(self.first_norm(x).relu(), valid_mask)).relu()
        x = x + gather_rows(videos.positions, levels[0].children[:, 0])
        for block in self.stem:
            x = block(x, valid_mask, videos.row_videos[0])
        outputs: list[Tensor] = []
        for block, level, row_videos in zip(self.branch, levels, videos.row_videos, strict=True):
            x = block(x, valid_mask, row_videos, level.children[:, 0] if outputs else None)
            valid_mask = level.valid_mask
            outputs.append(gather_rows(x, level.points))
        return torch.cat(outputs)
