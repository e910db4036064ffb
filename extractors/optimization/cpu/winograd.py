"""Winograd's convolution, which trades most multiplications for small fixed transforms."""

import math
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional

from vidground.extractors.optimization.convolutions import Convolution
from vidground.extractors.optimization.cpu.onednn import OneDnnConvolution

POINTS = (0.0, 1.0, -1.0, 2.0, -0.5, 0.5, -2.0)  # in this order they amplify rounding the least
TILE_SIZE = 4
BLOCK_TILES = 300  # fits in cache, and amortizes reading the weights
# With fewer channels, in or out, the transforms cost more than they save.
MIN_CHANNELS = 96 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 48


def build_winograd_matrices(tile: int, kernel: int) -> tuple[Tensor, Tensor, Tensor]:
    """The float64 matrices AT (tile, n), G (n, kernel) and BT (n, n), for n = tile + kernel - 1.

    `AT @ ((G @ weights) * (BT @ inputs))` gives `tile` outputs of the correlation of n inputs.
    """
    n = tile + kernel - 1
    points = torch.tensor(POINTS[: n - 1], dtype=torch.float64)

    def build_evaluation_matrix(terms: int) -> Tensor:
        at_infinity = torch.eye(terms, dtype=torch.float64)[-1:]
        return torch.cat([points[:, None] ** torch.arange(terms), at_infinity])

    return (
        build_evaluation_matrix(tile).T,
        build_evaluation_matrix(kernel),
        torch.linalg.inv(build_evaluation_matrix(n)).T,
    )


class WinogradConvolution(Convolution):
    """Float32 on the CPU, by 4 x 4 output tiles over height and width. The time axis is direct.

    A spatial stride is first turned into channels, so 7 x 7 at stride 2 becomes 4 x 4 at 1.
    """

    @staticmethod
    def supports(layer: nn.Conv2d | nn.Conv3d) -> bool:
        kernel, stride = layer.kernel_size[-2:], layer.stride[-2:]
        inputs = layer.in_channels * math.prod(layer.kernel_size[:-2]) * math.prod(stride)
        return (
            (kernel, stride) in [((3, 3), (1, 1)), ((7, 7), (2, 2))]
            and (layer.groups, *set(layer.dilation)) == (1, 1)
            and min(inputs, layer.out_channels) >= MIN_CHANNELS
        )

    def __init__(
        self, layer: nn.Conv2d | nn.Conv3d, ceiling: float | None, dtype: torch.dtype
    ) -> None:
        super().__init__(layer, ceiling, dtype)
        axes = zip(layer.kernel_size, layer.stride, map(int, layer.padding), strict=True)
        self.axes = [(1, 1, 0), *axes][-3:]
        (frames, frame_stride, frame_padding), (kernel, self.step, top), (_, _, left) = self.axes
        self.margins = (top, left)
        taps = math.ceil(kernel / self.step)
        self.patch_size = TILE_SIZE + taps - 1
        self.to_outputs, to_weights, self.to_inputs = (
            torch.kron(m.contiguous(), m.contiguous()).float()
            for m in build_winograd_matrices(TILE_SIZE, taps)
        )
        weight = self._fold_stride(_to_channels_last_clips(self.weight), taps, taps, (0, 0))
        outputs, inputs = len(weight), weight.shape[-1]
        weight = to_weights @ weight.permute(2, 3, 0, 1, 4).reshape(taps**2, -1)
        points = len(weight)
        bias = torch.zeros(points, outputs)
        bias[self.patch_size + 1] = self.bias  # every output of a tile takes the point (1, 1) once

        # One convolution over (time, tile), with a group for each point, does all the products.
        products = nn.Conv2d(
            points * inputs,
            points * outputs,
            kernel_size=(frames, 1),
            stride=(frame_stride, 1),
            padding=(frame_padding, 0),
            groups=points,
            device="meta",
        )
        products.weight = nn.Parameter(weight.view(-1, frames, 1, inputs).movedim(-1, 1))
        products.bias = nn.Parameter(bias.flatten())
        self.products = OneDnnConvolution(products, None, dtype)
        del self.weight

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        clips = _to_channels_last_clips(x)
        frames, height, width = (
            (size + 2 * padding - kernel) // stride + 1
            for size, (kernel, stride, padding) in zip(clips.shape[1:4], self.axes, strict=True)
        )
        tile_rows, tile_columns = math.ceil(height / TILE_SIZE), math.ceil(width / TILE_SIZE)
        halo = self.patch_size - TILE_SIZE
        padded = self._fold_stride(
            clips, tile_rows * TILE_SIZE + halo, tile_columns * TILE_SIZE + halo, self.margins
        )
        tiles = padded.unfold(2, self.patch_size, TILE_SIZE).unfold(3, self.patch_size, TILE_SIZE)
        tiles = tiles.permute(
            1, 0, 2, 3, 5, 6, 4
        )  # (T, B, tile_rows, tile_columns, patch_size, patch_size, C)
        y = padded.new_empty(
            len(x), frames, tile_rows * TILE_SIZE, tile_columns * TILE_SIZE, len(self.bias)
        )
        targets = (
            y.unfold(2, TILE_SIZE, TILE_SIZE)
            .unfold(3, TILE_SIZE, TILE_SIZE)
            .permute(1, 0, 2, 3, 5, 6, 4)
        )

        target_rows = BLOCK_TILES / (frames * tile_columns)
        rows, samples = (
            _find_nearest_divisor(tile_rows, target_rows),
            _find_nearest_divisor(len(x), target_rows / tile_rows),
        )
        for sample, row in product(range(0, len(x), samples), range(0, tile_rows, rows)):
            block = (slice(None), slice(sample, sample + samples), slice(row, row + rows))
            targets[block] = self._convolve(tiles[block]).view(targets[block].shape)
        y = y[:, :, :height, :width].movedim(-1, 1)
        return self.apply_epilogue(y if x.ndim == 5 else y[:, :, 0], residual)

    def _fold_stride(self, x: Tensor, height: int, width: int, margins: tuple[int, int]) -> Tensor:
        """(B, T, H, W, C), zero-padded, to (B, T, height, width, step * step * C)."""
        top, left = margins
        bottom, right = self.step * height - top - x.shape[2], self.step * width - left - x.shape[3]
        x = functional.pad(x, (0, 0, left, right, top, bottom)).contiguous()
        return x.view(*x.shape[:2], height, self.step, width, -1).transpose(3, 4).flatten(4)

    def _convolve(self, tiles: Tensor) -> Tensor:
        """(T, ..., patch_size, patch_size, C) to (T' * tiles, TILE_SIZE * TILE_SIZE, outputs)."""
        points, inputs = self.patch_size**2, tiles.shape[-1]
        x = _transform_tiles(self.to_inputs, tiles.reshape(-1, points, inputs))
        y = self.products(x.view(1, len(tiles), -1, points * inputs).movedim(-1, 1))
        return _transform_tiles(
            self.to_outputs, y.movedim(1, -1).reshape(-1, points, len(self.bias))
        )


def _to_channels_last_clips(x: Tensor) -> Tensor:
    """(B, C, H, W) or (B, C, T, H, W) to (B, T, H, W, C)."""
    return (x if x.ndim == 5 else x.unsqueeze(2)).movedim(1, -1)


def _transform_tiles(matrix: Tensor, tiles: Tensor) -> Tensor:
    return torch.bmm(matrix.expand(len(tiles), -1, -1), tiles)


def _find_nearest_divisor(count: int, target: float) -> int:
    """The divisor of `count` nearest to `target`, since blocks of one shape share a kernel."""
    divisors = (size for size in range(1, count + 1) if count % size == 0)
    return min(divisors, key=lambda size: abs(math.log(size / target)))
