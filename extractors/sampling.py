"""An encoder's input specification: frame sampling and resizing."""

from dataclasses import dataclass
from typing import Literal

SAMPLE_RATE = 16_000  # of the mono audio that speech encoders take


@dataclass(frozen=True)
class Window:
    """`frame_count` frames sampled at `fps`, centered on the `row_count` output rows."""

    frame_count: int
    fps: float
    stride_seconds: float
    row_count: int = 1


@dataclass(frozen=True)
class Resize:
    """An antialiased resize of the upright frame, then a center crop.

    `short_side` preserves the aspect ratio and `size` does not. Sizes are (height, width).
    """

    short_side: int | None = None
    size: tuple[int, int] | None = None
    crop: tuple[int, int] | None = None
    filter: Literal["bilinear", "bicubic"] = "bilinear"

    def get_scaled_size(self, height: int, width: int) -> tuple[int, int]:
        if self.short_side is None:
            return self.size or (height, width)
        scale = self.short_side / min(height, width)
        return round(height * scale), round(width * scale)

    def get_crop_offset(self, excess_height: int, excess_width: int) -> tuple[int, int]:
        """The crop's (top, left) offset. Libraries round an odd excess differently."""
        return excess_height // 2, excess_width // 2
