"""A directory of numbered images as a video."""

import math
import os
import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vidground.pipeline.decoding.backends.base import DecodeRequest
from vidground.pipeline.decoding.frames import (
    DecodedFrame,
    Geometry,
    Pixels,
    validate_duration,
    validate_frame_size,
)
from vidground.pipeline.decoding.probe import Probe
from vidground.pipeline.errors import VideoError

# frame_000123.jpg: the last number is the index, and the rest is the same for every frame.
_FRAME_NAME = re.compile(r"(?!\.)(.*?)(\d+)(\D*)\.(?:jpe?g|png|bmp|webp|tiff?)", re.IGNORECASE)


def is_frame_name(name: str) -> bool:
    return _FRAME_NAME.fullmatch(name) is not None


def list_frame_files(directory: Path) -> list[Path]:
    """The directory's frames by number. They must be one sequence, without gaps."""
    names = os.listdir(directory)  # noqa: PTH208
    matches = sorted(filter(None, map(_FRAME_NAME.fullmatch, names)), key=lambda m: int(m[2]))
    if not matches:
        raise VideoError("the directory holds no numbered images")
    pairs = list(pairwise(matches))
    step = min((int(after[2]) - int(before[2]) for before, after in pairs), default=1)
    for before, after in pairs:
        if before.group(1, 3) != after.group(1, 3) or int(before[2]) == int(after[2]):
            raise VideoError(f"it mixes two image sequences, as in {before[0]} and {after[0]}")
    for before, after in pairs:
        if int(after[2]) - int(before[2]) != step:
            raise VideoError(f"frames are missing between {before[0]} and {after[0]}")
    return [directory / match[0] for match in matches]


def probe_directory(directory: Path, frame_rate: float) -> Probe:
    files = list_frame_files(directory)
    validate_duration(len(files) / frame_rate)
    height, width, _ = read_image(files[0]).shape
    return Probe("images", Geometry(height, width), len(files) / frame_rate)


def get_unsupported_reason(probe: Probe, is_explicit: bool) -> str | None:
    return "a video file" if probe.stream else None


def iter_frames(request: DecodeRequest) -> Iterator[DecodedFrame]:
    files, frame_rate = list_frame_files(request.path), request.frame_rate
    assert frame_rate
    for index, file in enumerate(files):
        start_seconds = index / frame_rate if index else -math.inf
        is_last = index == len(files) - 1
        yield DecodedFrame(
            start_seconds, (index + 1) / frame_rate, is_last, partial(read_image, file)
        )


def read_image(path: Path) -> Pixels:
    try:
        with Image.open(path) as image:
            validate_frame_size(image.height, image.width)
            if image.mode.startswith("I"):  # 16-bit grayscale, which convert() would clip to white
                return np.dstack([np.asarray(image) >> 8] * 3).astype(np.uint8)
            return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise VideoError(f"its frame {path.name} is damaged ({error})") from error
