"""Conversion of a transformers image processor into a `Resize` and a normalization."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from vidground.extractors.errors import EncoderError
from vidground.extractors.huggingface.loading import translate_loading_errors
from vidground.extractors.sampling import Resize

Color = tuple[float, float, float]

FILTERS: dict[int, Literal["bilinear", "bicubic"]] = {
    2: "bilinear",
    3: "bicubic",
}  # PIL's constants
CONVNEXT_MIN_UNCROPPED_SIDE = 384
PROBE_SIZE = (360, 640)
PROBE_TOLERANCE_LEVELS = 3


@dataclass(frozen=True)
class TruncatingResize(Resize):
    """transformers and torchvision round the long side down."""

    def get_scaled_size(self, height: int, width: int) -> tuple[int, int]:
        if self.short_side is None:
            return super().get_scaled_size(height, width)
        short = min(height, width)
        return height * self.short_side // short, width * self.short_side // short


@dataclass(frozen=True)
class TimmResize(TruncatingResize):
    def get_crop_offset(self, excess_height: int, excess_width: int) -> tuple[int, int]:
        return round(excess_height / 2), round(excess_width / 2)


@dataclass(frozen=True)
class Preprocessing:
    """`mean` and `std` are in [0, 255] and in RGB order, even for a model that reads BGR."""

    resize: Resize
    mean: Color
    std: Color
    bgr: bool = False


def load_processor(directory: Path) -> Any:
    from transformers import AutoImageProcessor, AutoVideoProcessor

    is_video_processor = (directory / "video_preprocessor_config.json").is_file()
    loader = AutoVideoProcessor if is_video_processor else AutoImageProcessor
    with translate_loading_errors(directory):
        return loader.from_pretrained(directory, trust_remote_code=False)


def infer_preprocessing(processor: Any, origin: object) -> Preprocessing:
    """Processors vary, so the result is verified against the output of `processor`."""
    resize = (
        _infer_timm_resize(processor)
        if hasattr(processor, "data_config")
        else _infer_resize(processor)
    )
    if resize and (resize.crop or resize.size):
        black, white, red = (
            _run_processor(processor, np.full((*PROBE_SIZE, 3), color)).astype(float)
            for color in (0, 255, (255, 0, 0))
        )
        if black.shape == (*(resize.crop or resize.size or ()), 3):
            bgr = bool(red[0, 0, 0] == black[0, 0, 0])
            channel_order = slice(None, None, -1 if bgr else 1)
            std = 255 / (white - black)[0, 0, channel_order]
            mean = -black[0, 0, channel_order] * std
            actual = (
                _run_processor(processor, _create_gradient(*PROBE_SIZE).round())[..., channel_order]
                * std
                + mean
            )
            if np.abs(actual - _create_resized_gradient(resize)).max() <= PROBE_TOLERANCE_LEVELS:
                return Preprocessing(resize, tuple(mean.tolist()), tuple(std.tolist()), bgr)
    raise EncoderError(
        f"Cannot run {origin}: its {type(processor).__name__} does more than a bilinear or bicubic "
        "resize, a fixed-size center crop and a per-channel normalization. Use another model."
    )


def _infer_resize(processor: Any) -> Resize | None:
    filter = FILTERS.get(getattr(processor, "resample", -1))
    size = getattr(processor, "size", None) or {}
    if not filter:
        return None
    short_side, crop = size.get("shortest_edge"), None
    if getattr(processor, "do_center_crop", False):
        crop = processor.crop_size["height"], processor.crop_size["width"]
    if size.get("height"):
        return Resize(size=(size["height"], size["width"]), crop=crop, filter=filter)
    if short_side and not crop and getattr(processor, "crop_pct", None):
        crop = short_side, short_side
        if short_side >= CONVNEXT_MIN_UNCROPPED_SIDE:
            return Resize(size=crop, filter=filter)
        short_side = int(short_side / processor.crop_pct)
    return TruncatingResize(short_side, crop=crop, filter=filter) if short_side else None


def _infer_timm_resize(processor: Any) -> Resize | None:
    data_config = processor.data_config
    _, height, width = data_config["input_size"]
    scaled = int(height / data_config["crop_pct"]), int(width / data_config["crop_pct"])
    crop, filter = (height, width), data_config["interpolation"]
    if filter not in FILTERS.values():
        return None
    if data_config["crop_mode"] == "squash":
        return TimmResize(size=scaled, crop=crop, filter=filter)
    return TimmResize(min(scaled), crop=crop, filter=filter)


def _run_processor(processor: Any, image: NDArray[Any]) -> NDArray[Any]:
    """(H, W, 3) to (h, w, 3). A video processor reads the list as a video of one frame."""
    from PIL import Image

    output = processor([Image.fromarray(image.astype(np.uint8))], return_tensors="pt")
    pixels = output[processor.model_input_names[0]].numpy()
    return np.moveaxis(pixels.reshape(pixels.shape[-3:]), 0, -1)


def _create_gradient(height: int, width: int) -> NDArray[Any]:
    """An image whose colors encode normalized coordinates, so it is invariant to resizing."""
    y, x = np.meshgrid(*((np.arange(n) + 0.5) / n for n in (height, width)), indexing="ij")
    return 255 * np.stack([x, y, 1 - x], -1)


def _create_resized_gradient(resize: Resize) -> NDArray[Any]:
    height, width = resize.get_scaled_size(*PROBE_SIZE)
    crop_height, crop_width = resize.crop or (height, width)
    if crop_height > height or crop_width > width:
        return np.array(np.inf)  # the processor pads
    top, left = (height - crop_height) // 2, (width - crop_width) // 2
    return _create_gradient(height, width)[top : top + crop_height, left : left + crop_width]
