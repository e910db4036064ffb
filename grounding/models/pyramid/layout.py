"""The points of a batch of videos at every pyramid level, packed without padding to one length."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

KERNEL_SIZE = 7
GAP = KERNEL_SIZE // 2  # zero rows after each video, so that a convolution does not mix two
ROW_MULTIPLE = 16  # few distinct lengths let oneDNN reuse its kernels
MAX_ATTENTION_POINTS = 256  # longer sequences attend in chunks, which keeps the cost linear


class Level(NamedTuple):
    """Index tensors for the N rows of one level, P of which are points."""

    valid_mask: Tensor  # (N, 1), 1.0 at points
    points: Tensor  # (P,) the rows of the points
    children: Tensor  # (N, 2) rows of the finer level; at level 0, indices of the input rows
    parents: Tensor  # (N,) rows of the coarser level
    groups: Tensor  # (G, W) the rows that attend to each other
    group_mask: Tensor  # (G, W)
    group_positions: Tensor  # (N,) each row's index in `groups.flatten()`


class Layout(NamedTuple):
    """The other fields describe all levels' points, concatenated. The unit is a level-0 stride."""

    levels: list[Level]
    video_indices: Tensor
    centers: Tensor
    strides: Tensor
    video_lengths: Tensor


def build_layout(lengths: Sequence[int], level_count: int) -> Layout:
    """`lengths` are the videos' point counts at level 0. Each level halves them, rounding up."""
    counts = [-(-np.asarray(lengths) // 2**level) for level in range(level_count)]
    starts = [np.cumsum(count + GAP) - count - GAP for count in counts]
    levels, columns = [], []
    for level, count in enumerate(counts):
        videos = np.repeat(np.arange(len(count)), count)
        positions = np.arange(count.sum()) - (np.cumsum(count) - count)[videos]
        rows = starts[level][videos] + positions
        row_count = -(-(rows[-1] + 1) // ROW_MULTIPLE) * ROW_MULTIPLE
        children = np.arange(len(rows))[:, None].repeat(2, 1)
        if level:
            pairs = np.minimum(2 * positions[:, None] + [0, 1], counts[level - 1][videos, None] - 1)
            children = starts[level - 1][videos, None] + pairs
        parents = starts[min(level + 1, level_count - 1)][videos] + positions // 2
        groups, group_mask, group_positions = _group_rows(rows, count[videos], positions)
        arrays = (
            _scatter_rows(np.ones((len(rows), 1), np.float32), rows, row_count),
            rows,
            _scatter_rows(children, rows, row_count),
            _scatter_rows(parents, rows, row_count),
            groups,
            group_mask,
            _scatter_rows(group_positions, rows, row_count),
        )
        levels.append(Level(*map(torch.from_numpy, arrays)))
        stride, video_lengths = 2**level, np.asarray(lengths)[videos]
        # A video's last point may cover less than a stride.
        centers = (positions * stride + np.minimum((positions + 1) * stride, video_lengths)) / 2
        columns.append(np.stack([videos, centers, np.full(len(rows), stride), video_lengths]))
    video_indices, *others = torch.from_numpy(np.hstack(columns)).float()
    return Layout(levels, video_indices.long(), *others)


def _scatter_rows[T: np.generic](
    values: NDArray[T], rows: NDArray[np.int64], row_count: int
) -> NDArray[T]:
    scattered = np.zeros((row_count, *values.shape[1:]), values.dtype)
    scattered[rows] = values
    return scattered


def _group_rows(
    rows: NDArray[np.int64], counts: NDArray[np.int64], positions: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.bool_], NDArray[np.int64]]:
    """Split each video into the fewest chunks of equal size."""
    chunk_sizes = -(-counts // -(-counts // MAX_ATTENTION_POINTS))
    offsets = positions % chunk_sizes
    group_indices = np.cumsum(offsets == 0) - 1
    groups = np.full((group_indices[-1] + 1, offsets.max() + 1), -1)
    groups[group_indices, offsets] = rows
    return np.maximum(groups, 0), groups >= 0, group_indices * groups.shape[1] + offsets
