"""How much of a frame each ADE20K class covers, by CSAIL's MobileNetV2dilated + C1 segmenter."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from vidground.extractors.base import ConvolutionalEncoder, Fps
from vidground.extractors.classifiers import Classifier, load_ade20k_labels
from vidground.extractors.layers import build_imagenet_normalize, initialize_weights
from vidground.extractors.sampling import Resize, Window
from vidground.extractors.weights.checkpoints import load_state_dict_strict, read_state_dict
from vidground.extractors.weights.sources import Checkpoint, Download

CSAIL_URL = "http://sceneparsing.csail.mit.edu/model/pytorch/ade20k-mobilenetv2dilated-c1_deepsup/"
MAX_LONG_SIDE = 1000
OUTPUT_STRIDE = 8
ROWS_PER_OVERLAPPING_WINDOW = 8

# Output channels, stride and dilation of blocks 2 to 17.
BLOCKS = [
    *[(24, 2, 1), (24, 1, 1), (32, 2, 1), (32, 1, 1), (32, 1, 1), (64, 1, 1)],
    *[(64, 1, 2), (64, 1, 2), (64, 1, 2), (96, 1, 2), (96, 1, 2), (96, 1, 2), (160, 1, 2)],
    *[(160, 1, 4), (160, 1, 4), (320, 1, 4)],
]
TRAINING_ONLY_KEYS = ("_tmp_running_mean", "_tmp_running_var", "_running_iter", "_deepsup.")


@dataclass(frozen=True)
class SegmenterResize(Resize):
    """CSAIL's rule: the long side is capped, and both sides are stretched to a multiple of 8."""

    def get_scaled_size(self, height: int, width: int) -> tuple[int, int]:
        assert self.short_side is not None
        scale = min(self.short_side / min(height, width), MAX_LONG_SIDE / max(height, width))
        new_height, new_width = (
            math.ceil(max(int(side * scale), 1) / OUTPUT_STRIDE) * OUTPUT_STRIDE
            for side in (height, width)
        )
        return new_height, new_width


def _build_conv_norm(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, dilation: int = 1, groups: int = 1
) -> list[nn.Module]:
    padding = dilation * (kernel // 2)
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, stride: int, dilation: int) -> None:
        super().__init__()
        self.adds_input = inputs == outputs
        self.conv = nn.Sequential(
            *(
                [*_build_conv_norm(inputs, hidden), nn.ReLU6(inplace=True)]
                if hidden != inputs
                else []
            ),
            *_build_conv_norm(hidden, hidden, 3, stride, dilation, groups=hidden),
            nn.ReLU6(inplace=True),
            *_build_conv_norm(hidden, outputs),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x) + x if self.adds_input else self.conv(x)


def _build_encoder() -> nn.Module:
    """(B, 3, H, W) to (B, 320, H / 8, W / 8)."""
    features = nn.Sequential(
        nn.Sequential(*_build_conv_norm(3, 32, 3, stride=2), nn.ReLU6(inplace=True)),
        InvertedResidual(32, 32, 16, 1, 1),
    )
    inputs = 16
    for outputs, stride, dilation in BLOCKS:
        features.append(InvertedResidual(inputs, 6 * inputs, outputs, stride, dilation))
        inputs = outputs
    return nn.Sequential(OrderedDict(features=features))


def _build_decoder() -> nn.Module:
    """(B, 320, h, w) to logits, (B, 150, h, w)."""
    cbr = nn.Sequential(*_build_conv_norm(320, 80, 3), nn.ReLU(inplace=True))
    return nn.Sequential(OrderedDict(cbr=cbr, conv_last=nn.Conv2d(80, 150, 1)))


def compute_frame_shares(logits: Tensor, size: tuple[int, int]) -> Tensor:
    """A frame's logits (classes, h, w), upsampled to `size`, to its mean softmax (classes,)."""
    upsampled = functional.interpolate(logits[None].float(), size, mode="bilinear")
    return upsampled[0].softmax(0).mean((1, 2))


def compute_frame_shares_by_rows(logits: Tensor, size: tuple[int, int]) -> Tensor:
    """The same, a row at a time, since a frame's 200 MB of probabilities exceed a CPU's cache."""
    columns = logits.permute(2, 1, 0).float().contiguous()
    rows = torch.stack(list(_iter_interpolated(columns, size[1])), 1)
    total = torch.zeros_like(rows[0])
    for row in _iter_interpolated(rows, size[0]):
        total += row.softmax(1)
    return total.mean(0) / size[0]


def _iter_interpolated(slices: Tensor, count: int) -> Iterator[Tensor]:
    """Linear interpolation along the first axis."""
    sources = slices.unbind()
    for index in range(count):
        before, fraction = divmod(max((index + 0.5) * len(sources) / count - 0.5, 0), 1)
        yield sources[int(before)].lerp(sources[min(int(before) + 1, len(sources) - 1)], fraction)


def _compute_eager_shares(logits: Tensor, size: tuple[int, int]) -> Tensor:
    return torch.stack([compute_frame_shares(frame_logits, size) for frame_logits in logits])


def compute_class_shares(logits: Tensor, size: tuple[int, int]) -> Tensor:
    """(B, classes, h, w) to (B, classes), in the fastest implementation for its device."""
    if logits.is_cpu:
        return torch.stack(
            [compute_frame_shares_by_rows(frame_logits, size) for frame_logits in logits]
        )
    return _compute_eager_shares(logits, size)


class Ade20kNetwork(nn.Module):
    """A row is the maximum over `frames` frames, and the next row starts `hop` frames later."""

    def __init__(self, body: nn.Module, frames: int, hop: int) -> None:
        super().__init__()
        self.normalize = build_imagenet_normalize()
        self.body, self.frames, self.hop = body, frames, hop
        self.compute_shares: Callable[[Tensor, tuple[int, int]], Tensor] = _compute_eager_shares

    def forward(self, windows: Tensor) -> Tensor:
        """uint8 (B, T, H, W, 3) to (B, rows, 150)."""
        size = (windows.shape[2], windows.shape[3])
        logits = (self.body(self.normalize(step)) for step in windows.unbind(1))
        shares = [self.compute_shares(step_logits, size) for step_logits in logits]
        return torch.stack(shares, 1).unfold(1, self.frames, self.hop).amax(-1)


class Ade20k(ConvolutionalEncoder):
    name = "ade20k"
    summary = "Each ADE20K class's share of a frame, the maximum over a row's frames; 150-d"
    width = 150
    default_weights = Checkpoint(
        (
            Download(CSAIL_URL + "encoder_epoch_20.pth"),
            Download(CSAIL_URL + "decoder_epoch_20.pth"),
        ),
        "BSD-3-Clause",
    )
    gpu_batch_size = 16
    float32_layer_count = 6  # the stem and two blocks

    fps: Fps = 2
    frames: int = Field(2, ge=1, le=32, description="frames in a window")
    short_side: int = Field(450, ge=32, le=MAX_LONG_SIDE, description="in pixels, after resizing")

    @property
    def _hop_frames(self) -> int:
        """Frames from one row's first to the next row's, in a window that holds both."""
        hop = self.stride * self.fps
        rows_overlap = math.isclose(hop, round(hop)) and round(hop) < self.frames
        return round(hop) if rows_overlap else self.frames

    def get_window(self) -> Window:
        rows = ROWS_PER_OVERLAPPING_WINDOW if self._hop_frames < self.frames else 1
        return Window(self.frames + (rows - 1) * self._hop_frames, self.fps, self.stride, rows)

    def get_resize(self) -> Resize:
        return SegmenterResize(short_side=self.short_side)

    def load_classifier(self) -> Classifier:
        return Classifier(load_ade20k_labels(), nn.Identity())

    def build_network(self, files: list[Path]) -> nn.Module:
        body = nn.Sequential(_build_encoder(), _build_decoder())
        if files:
            for submodule, file in zip(body, files, strict=True):
                state = read_state_dict(file)
                inference_state = {
                    k: v for k, v in state.items() if not any(t in k for t in TRAINING_ONLY_KEYS)
                }
                load_state_dict_strict(submodule, inference_state, file)
        else:
            initialize_weights(body, gain=1.5)
        return Ade20kNetwork(body, self.frames, self._hop_frames)

    def optimize_network(self, network: Any, device: torch.device, dtype: torch.dtype) -> nn.Module:
        network.compute_shares = compute_class_shares
        return super().optimize_network(network, device, dtype)
