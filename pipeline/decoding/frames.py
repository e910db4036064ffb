"""Decoded frames: their times, pixel layout, display geometry and size limits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from vidground.extractors.sampling import Resize
from vidground.pipeline.errors import VideoError

type Pixels = NDArray[np.uint8]

MAX_SIDE_PIXELS = 8192
MAX_ASPECT_RATIO = 32
MAX_DURATION_SECONDS = 24 * 3600

# The luma weights of red and blue by AVColorSpace: BT.709, untagged, BT.601 twice, and BT.2020.
LUMA_WEIGHTS = {
    1: (0.2126, 0.0722),
    2: (0.299, 0.114),
    5: (0.299, 0.114),
    6: (0.299, 0.114),
    9: (0.2627, 0.0593),
}


def validate_frame_size(height: int, width: int) -> None:
    short_side, long_side = sorted([height, width])
    if long_side > MAX_SIDE_PIXELS or long_side > MAX_ASPECT_RATIO * short_side or not short_side:
        raise VideoError(
            f"its frames are {width}x{height}; the limits are {MAX_SIDE_PIXELS} pixels a side "
            f"and an aspect ratio of {MAX_ASPECT_RATIO}:1"
        )


def validate_duration(duration_seconds: float) -> None:
    if duration_seconds > MAX_DURATION_SECONDS:
        raise VideoError(
            f"it lasts {duration_seconds / 3600:.1f} hours or more; the limit is "
            f"{MAX_DURATION_SECONDS // 3600}. Split it into shorter files"
        )


@dataclass(frozen=True)
class Geometry:
    """The display size, and the transposition and flips that make a stored frame upright."""

    height: int
    width: int
    transposed: bool = False
    flipped_vertically: bool = False
    flipped_horizontally: bool = False

    def get_crop(self, resize: Resize) -> tuple[slice, slice]:
        """The rows and columns that `resize` keeps of the scaled, upright frame."""
        height, width = resize.get_scaled_size(self.height, self.width)
        crop_height, crop_width = resize.crop or (height, width)
        top, left = resize.get_crop_offset(height - crop_height, width - crop_width)
        return slice(top, top + crop_height), slice(left, left + crop_width)

    def transform_frame(self, rgb: Pixels, resize: Resize) -> Pixels:
        """Stored RGB of any size to upright RGB, resized in a single step and cropped."""
        size = resize.get_scaled_size(self.height, self.width)
        # Transposing after the resize moves fewer pixels.
        pixels = _resize_image(rgb, size[::-1] if self.transposed else size, resize.filter)
        if self.transposed:
            pixels = pixels.swapaxes(0, 1)
        row_step = -1 if self.flipped_vertically else 1
        column_step = -1 if self.flipped_horizontally else 1
        return pixels[::row_step, ::column_step][self.get_crop(resize)]


def _resize_image(pixels: Pixels, size: tuple[int, int], mode: str) -> Pixels:
    if pixels.shape[:2] == size:
        return pixels
    import torch  # its uint8 resize agrees with PIL's to one level, at five times the speed

    image = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    image = torch.nn.functional.interpolate(image, size, mode=mode, antialias=True)
    return image.permute(0, 2, 3, 1)[0].numpy()


@dataclass(frozen=True)
class PixelLayout:
    """The meaning of a frame's bytes, with its planes concatenated and no row padding."""

    pixel_format: Literal["rgb24", "yuv420p", "nv12"]
    height: int
    width: int
    color_space: int = 0  # a key of LUMA_WEIGHTS, for YUV
    full_range: bool = False

    @property
    def size_bytes(self) -> int:
        return self.height * self.width * 3 // (1 if self.pixel_format == "rgb24" else 2)


@dataclass(frozen=True)
class FramePlanes:
    """A frame's planes, as views of the decoder's memory."""

    layout: PixelLayout
    planes: list[Pixels]


@dataclass(frozen=True)
class DecodedFrame:
    """A frame and its display interval. Pixels are converted on demand, as that is expensive.

    `get_yuv` is None where the decoder or the pixel format can only provide RGB.
    """

    start_seconds: float  # -inf for the first frame, which also covers earlier times
    end_seconds: float
    is_last: bool  # then `end_seconds` is the video's duration
    get_rgb: Callable[[], Pixels]
    get_yuv: Callable[[], FramePlanes] | None = None

    def get_planes(self, prefer_yuv: bool) -> FramePlanes:
        if prefer_yuv and self.get_yuv:
            return self.get_yuv()
        rgb = self.get_rgb()
        return FramePlanes(PixelLayout("rgb24", rgb.shape[0], rgb.shape[1]), [rgb])
