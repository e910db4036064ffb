"""From a batch of decoded frames to upright RGB at each encoder's size."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vidground.extractors.sampling import Resize
from vidground.pipeline.decoding.frames import LUMA_WEIGHTS, Geometry, PixelLayout

type FramesByResize = dict[Resize, dict[int, Tensor]]

_FIXED_POINT_SCALE = 8192  # of swscale's color coefficients


class FrameTransform(Protocol):
    def __call__(
        self,
        pixels: Tensor,
        layout: PixelLayout,
        geometry: Geometry,
        indices_by_resize: Mapping[Resize, Sequence[int]],
    ) -> FramesByResize:
        """uint8 (N, bytes) to the selected frames, each uint8 (H, W, 3) and not a view of it."""


def transform_each_frame(
    pixels: Tensor,
    layout: PixelLayout,
    geometry: Geometry,
    indices_by_resize: Mapping[Resize, Sequence[int]],
) -> FramesByResize:
    """For RGB on the CPU, where the integer resize is several times faster than matrix products."""
    rgb = pixels.numpy().reshape(-1, layout.height, layout.width, 3)
    return {
        resize: {
            index: torch.from_numpy(
                np.array(geometry.transform_frame(rgb[index], resize), order="C")
            )
            for index in indices
        }
        for resize, indices in indices_by_resize.items()
    }


def transform_batch(
    pixels: Tensor,
    layout: PixelLayout,
    geometry: Geometry,
    indices_by_resize: Mapping[Resize, Sequence[int]],
    dtype: torch.dtype = torch.float32,
) -> FramesByResize:
    """For any layout on any device. A resize, flip and crop is two matrix products in `dtype`."""
    rgb = convert_to_rgb(pixels, layout, dtype)
    if geometry.transposed:
        rgb = rgb.mT
    frames_by_resize = {}
    for resize, indices in indices_by_resize.items():
        selected = rgb
        if 2 * len(indices) < len(rgb):  # otherwise the copy costs more than the unused frames
            selected = torch.stack([rgb[index] for index in indices])
        else:
            indices = range(len(rgb))
        rows, columns = _get_resize_matrices(geometry, resize, rgb.shape[2:], rgb.device, dtype)
        # As in PIL, the horizontal pass comes first and is clipped, which matters for bicubic.
        resized = rows @ (selected @ columns.T).clamp_(0, 255)
        resized = resized.round_().clamp_(0, 255).movedim(1, -1)
        frames = resized.to(torch.uint8, memory_format=torch.contiguous_format)
        frames_by_resize[resize] = dict(zip(indices, frames.unbind(), strict=True))
    return frames_by_resize


def convert_to_rgb(pixels: Tensor, layout: PixelLayout, dtype: torch.dtype) -> Tensor:
    """uint8 (N, bytes) to (N, 3, H, W) in [0, 255].

    Each term is rounded down as in FFmpeg's swscale, so the result is that of the RGB path.
    """
    count, height, width = len(pixels), layout.height, layout.width
    if layout.pixel_format == "rgb24":
        rgb = pixels.view(count, height, width, 3).movedim(-1, 1)
        return rgb.to(dtype, memory_format=torch.contiguous_format)
    luma, chroma = pixels.split([height * width, height * width // 2], 1)
    if layout.pixel_format == "nv12":
        chroma = chroma.view(count, -1, 2).mT
    chroma = chroma.view(count, 1, 2, height // 2, width // 2)
    luma_offset, luma_gain, chroma_gains = _get_color_coefficients(layout, pixels.device)
    luma = torch.add(luma_offset, luma, alpha=luma_gain).floor_().to(dtype)
    chroma = ((chroma - 128.0) * chroma_gains).floor_().sum(2).to(dtype)
    chroma = chroma.repeat_interleave(2, 3)[:, :, :, None]
    rgb = luma.view(count, 1, height // 2, 2, width) + chroma
    return rgb.clamp_(0, 255).view(count, 3, height, width)


@lru_cache(maxsize=64)
def _get_color_coefficients(
    layout: PixelLayout, device: torch.device
) -> tuple[Tensor, float, Tensor]:
    """The luma offset and gain, and the gains (3, 2, 1, 1) from U and V to R, G and B."""
    red, blue = LUMA_WEIGHTS[layout.color_space]
    green = 1 - red - blue
    black, luma_gain, scale = (0, 1, 1) if layout.full_range else (16, 255 / 219, 255 / 224)
    from_u, from_v = 2 * scale * (1 - blue), 2 * scale * (1 - red)
    gains = torch.tensor(
        [[0, from_v], [-from_u * blue / green, -from_v * red / green], [from_u, 0]]
    )
    gains = (gains * _FIXED_POINT_SCALE).round() / _FIXED_POINT_SCALE
    luma_gain = round(luma_gain * _FIXED_POINT_SCALE) / _FIXED_POINT_SCALE
    luma_offset = torch.tensor([-black * luma_gain], device=device)
    return luma_offset, luma_gain, gains[..., None, None].to(device)


@lru_cache(maxsize=64)
def _get_resize_matrices(
    geometry: Geometry,
    resize: Resize,
    source_size: torch.Size,
    device: torch.device,
    dtype: torch.dtype,
) -> list[Tensor]:
    """(output rows, source rows) and (output columns, source columns), after any transposition."""
    axes = zip(
        source_size,
        resize.get_scaled_size(geometry.height, geometry.width),
        (geometry.flipped_vertically, geometry.flipped_horizontally),
        geometry.get_crop(resize),
        strict=True,
    )
    matrices = []
    for source_length, scaled_length, is_flipped, crop in axes:
        identity = torch.eye(source_length)[None, None]
        size = scaled_length, source_length
        matrix = functional.interpolate(identity, size, mode=resize.filter, antialias=True)[0, 0]
        matrices.append((matrix.flip(0) if is_flipped else matrix)[crop].to(device, dtype))
    return matrices
