"""A 2D convolution from some cells of one grid to some cells of another.

Values are (batch, cells, channels), with the true cells of a boolean grid in row-major order.
Every other cell is zero. Weights are (kernel², channels in, channels out).

It has three steps: a sparse matrix makes patches from cells, the patches are multiplied by the
weights, and another sparse matrix makes cells from the products. In the direct form a patch is
one cell's neighbours. In Winograd's, a patch is 36 combinations of a 6 x 6 square, each with a
matrix of its own, which for a 3 x 3 kernel give 16 cells with a quarter of the multiplications.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vidground.extractors.optimization.backend_selection import supports_onednn_training
from vidground.extractors.optimization.cpu.onednn import OneDnnConvolution, compute_weight_gradient
from vidground.extractors.optimization.cpu.winograd import build_winograd_matrices

WINOGRAD_SIDE = 6  # a larger patch loses too much precision in float32
CPU_CHUNK_ELEMENTS = 2_000_000  # in the patches of one pass, so that they stay in cache
GPU_CHUNK_ELEMENTS = 128_000_000
MIN_ONEDNN_GRADIENT_CHANNELS = 256

MultiplyFunction = Callable[[Tensor], Tensor]


class SparseMatrix:
    """Multiplies each item of a batch, through `embedding_bag`, which is fast on every device."""

    def __init__(self, rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]):
        self.rows, order = rows.sort(stable=True)
        self.columns, self.values, self.shape = columns[order], values[order], shape
        self._batch_capacity = 0

    @cached_property
    def T(self) -> "SparseMatrix":
        return SparseMatrix(self.columns, self.rows, self.values, self.shape[::-1])

    def __matmul__(self, dense: Tensor) -> Tensor:
        """(batch, columns, C) to (batch, rows, C)."""
        batch_size, (height, width), entry_count = len(dense), self.shape, len(self.values)
        if (
            batch_size > self._batch_capacity
        ):  # block-diagonal copies; a prefix serves a smaller batch
            item = torch.arange(batch_size, device=dense.device)[:, None]
            starts = torch.searchsorted(self.rows, torch.arange(height, device=dense.device))
            copies = self.columns + width * item, starts + entry_count * item
            self._diagonal = copies[0].int(), copies[1].int(), self.values.repeat(batch_size, 1)
            self._batch_capacity = batch_size
        columns, starts, values = (chunk[:batch_size].flatten() for chunk in self._diagonal)
        sums = functional.embedding_bag(
            columns, dense.flatten(0, 1), starts, mode="sum", per_sample_weights=values
        )
        return sums.unflatten(0, (batch_size, height))


class Tiling:
    """Covers the target cells with square tiles, and maps each tile to its source cells."""

    def __init__(self, source: Tensor, target: Tensor, kernel: int, like: Tensor) -> None:
        """`source` and `target` are concentric. `like` gives the device and dtype."""
        cells = target.nonzero()
        tile, corners = 1, cells
        matrices = torch.ones(1, 1), torch.eye(kernel), torch.eye(kernel)
        # Half precision and a GPU's TF32 are too imprecise for Winograd's form.
        if (
            supports_onednn_training(like.device)
            and like.dtype == torch.float32
            and 1 < kernel < WINOGRAD_SIDE
        ):
            cover = _find_minimal_cover(cells, WINOGRAD_SIDE - kernel + 1)
            if len(cover) * WINOGRAD_SIDE**2 < len(cells) * kernel**2:
                tile, corners = WINOGRAD_SIDE - kernel + 1, cover
                matrices = build_winograd_matrices(tile, kernel)
        to_tile, from_kernel, from_patch = (
            torch.kron(matrix.contiguous(), matrix.contiguous()) for matrix in matrices
        )
        padding = (len(target) - len(source) + kernel - 1) // 2
        self.is_direct, self.from_kernel = tile == 1, from_kernel.to(like)
        self.to_patches = _build_patch_matrix(from_patch, source, corners - padding, like)
        self.from_cells = _build_patch_matrix(to_tile.T, target, corners, like)

    def create_multiply(self, weight: Tensor, transposed: bool = False) -> MultiplyFunction:
        """The multiplication of patches (batch, rows, C) by the weight, or by its transpose."""
        if self.is_direct:
            matrix = weight.flatten(0, 1).T if transposed else weight.flatten(0, 1)
            width = weight.shape[1 if transposed else 2]
            return lambda x: (x.view(-1, len(matrix)) @ matrix).view(len(x), -1, width)
        # As one grouped convolution, since on AMD's processors `bmm` is half as fast.
        weight = weight if transposed else weight.mT
        points, (_, width_out, width_in) = len(self.from_kernel), weight.shape
        eager = nn.Conv2d(points, points, 1, groups=points, device="meta")
        eager.weight = nn.Parameter((self.from_kernel @ weight.flatten(1)).view(-1, width_in, 1, 1))
        eager.bias = nn.Parameter(torch.zeros(points * width_out))
        grouped = OneDnnConvolution(eager, None, weight.dtype)

        def multiply(patches: Tensor) -> Tensor:
            products = grouped(patches.view(1, -1, 1, points * width_in).movedim(3, 1))
            return products.movedim(1, 3).reshape(len(patches), -1, width_out)

        return multiply

    def convolve(self, values: Tensor, multiply: MultiplyFunction) -> Tensor:
        chunks = [
            self._convert_to_cells(multiply(self.to_patches @ x))
            for x in self._split_chunks(values)
        ]
        return torch.cat(chunks) if len(chunks) > 1 else chunks[0]

    def compute_gradients(
        self, values: Tensor, weight: Tensor, output_gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients with respect to `values` and `weight`."""
        multiply, value_gradients = self.create_multiply(weight, transposed=True), []
        weight_gradient = weight.new_zeros(len(self.from_kernel), *weight.shape[1:])
        groups = weight_gradient.flatten(0, 1)[None] if self.is_direct else weight_gradient
        chunks = self._split_chunks(values)
        for chunk, gradient in zip(
            chunks, output_gradient.split(list(map(len, chunks))), strict=True
        ):
            product_gradient = (
                gradient.contiguous() if self.is_direct else self.from_cells @ gradient
            )
            value_gradients.append(self.to_patches.T @ multiply(product_gradient))
            patches = (self.to_patches @ chunk).view(-1, *groups.shape[:2])
            self._accumulate_products(
                groups, patches, product_gradient.view(len(patches), len(groups), -1)
            )
        if not self.is_direct:
            weight_gradient = (self.from_kernel.T @ weight_gradient.flatten(1)).view_as(weight)
        return torch.cat(value_gradients), weight_gradient

    def _convert_to_cells(self, products: Tensor) -> Tensor:
        return products if self.is_direct else self.from_cells.T @ products

    def _accumulate_products(self, totals: Tensor, left: Tensor, right: Tensor) -> None:
        """Add left[:, g].T @ right[:, g] to totals[g]."""
        if self.is_direct or left.shape[2] < MIN_ONEDNN_GRADIENT_CHANNELS:
            totals.baddbmm_(left.permute(1, 2, 0), right.transpose(0, 1))
            return
        for total, a, b in zip(totals, left.unbind(1), right.unbind(1), strict=True):
            total += compute_weight_gradient(a, b, total)

    def _split_chunks(self, values: Tensor) -> Sequence[Tensor]:
        max_elements = CPU_CHUNK_ELEMENTS if values.is_cpu else GPU_CHUNK_ELEMENTS
        max_chunk_size = max(1, max_elements // (self.to_patches.shape[0] * values.shape[2]))
        return values.chunk(-(-len(values) // max_chunk_size))


class TiledConvolution(torch.autograd.Function):
    """Keeps its input for the backward pass, and not the patches, which are many times larger."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, tiling: Tiling) -> Tensor:
        ctx.save_for_backward(values, weight)
        ctx.tiling = tiling
        return tiling.convolve(values, tiling.create_multiply(weight))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.tiling.compute_gradients(*ctx.saved_tensors, gradients[0]), None


def _find_minimal_cover(cells: Tensor, tile: int) -> Tensor:
    """Top left corners (tiles, 2), from the alignment of the tile grid that needs fewest."""
    side = int(cells.max()) // tile + 2
    covers = []
    for shift in map(torch.tensor, product(range(tile), repeat=2)):
        used = torch.zeros(side, side, dtype=torch.bool)
        used[((cells + shift) // tile).unbind(1)] = True
        covers.append(used.nonzero() * tile - shift)
    return min(covers, key=len)


def _build_patch_matrix(
    matrix: Tensor, grid: Tensor, corners: Tensor, like: Tensor
) -> SparseMatrix:
    """Applies `matrix` (rows, side²) to the grid's cells in the square at each corner."""
    side = round(matrix.shape[1] ** 0.5)
    cell_indices = torch.where(grid, grid.flatten().cumsum(0).view_as(grid) - 1, -1)
    padded = functional.pad(cell_indices, (1, 1, 1, 1), value=-1)
    offsets = torch.cartesian_prod(torch.arange(side), torch.arange(side))
    squares = padded[(corners[:, None] + offsets + 1).clamp(0, len(grid) + 1).unbind(2)]
    row, column = (matrix.abs() > 1e-9).nonzero().unbind(1)
    square, entry = (squares[:, column] >= 0).nonzero().unbind(1)
    return SparseMatrix(
        (square * len(matrix) + row[entry]).to(like.device),
        squares[square, column[entry]].to(like.device),
        matrix[row, column][entry].to(like),
        (len(corners) * len(matrix), int(grid.sum())),
    )
