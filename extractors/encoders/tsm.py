"""The Temporal Shift Module on a ResNet-50 (Lin et al., 2019), trained on Kinetics-400."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from vidground.extractors.base import RANDOM_WEIGHTS, ConvolutionalEncoder, Fps
from vidground.extractors.classifiers import Classifier, load_kinetics400_labels
from vidground.extractors.errors import WeightsError
from vidground.extractors.layers import build_imagenet_normalize, initialize_weights
from vidground.extractors.sampling import Resize, Window
from vidground.extractors.weights.checkpoints import load_state_dict_strict, read_state_dict
from vidground.extractors.weights.sources import Checkpoint, Download, WeightSource

CHECKPOINTS = {
    frames: Checkpoint(
        (
            Download(
                "https://hanlab18.mit.edu/projects/tsm/models/"
                f"TSM_kinetics_RGB_resnet50_shift8_blockres_avg_segment{frames}_e50.pth"
            ),
        ),
        "MIT",
    )
    for frames in (8, 16)
}


class TemporalShift(nn.Module):
    """An eighth of the channels come from a window's next frame, an eighth from its previous."""

    def __init__(self, frames: int) -> None:
        super().__init__()
        self.shift_frames = frames

    def forward(self, x: Tensor) -> Tensor:
        """(B * frames, C, H, W) to the same."""
        shifted = torch.empty_like(x)
        source, target = (tensor.unflatten(0, (-1, self.shift_frames)) for tensor in (x, shifted))
        fold = x.shape[1] // 8
        target[:, :-1, :fold] = source[:, 1:, :fold]
        target[:, 1:, fold : 2 * fold] = source[:, :-1, fold : 2 * fold]
        target[:, :, 2 * fold :] = source[:, :, 2 * fold :]
        target[:, -1, :fold] = target[:, 0, fold : 2 * fold] = 0
        return shifted


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, frames: int) -> None:
        super().__init__()
        outputs = 4 * width
        self.shift = TemporalShift(frames)
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, outputs, 1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if inputs != outputs:
            self.downsample += nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(self.shift(x))).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        return (self.bn3(self.conv3(y)) + self.downsample(x)).relu_()


def _build_resnet(frames: int) -> nn.Sequential:
    """(B * frames, 3, 224, 224) to (B * frames, 2048, 7, 7)."""
    body = nn.Sequential()
    body.conv1, body.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    body.relu, body.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    inputs = 64
    for layer, (blocks, width) in enumerate([(3, 64), (4, 128), (6, 256), (3, 512)], start=1):
        first_block = Bottleneck(inputs, width, 1 if layer == 1 else 2, frames)
        inputs = 4 * width
        other_blocks = (Bottleneck(inputs, width, 1, frames) for _ in range(blocks - 1))
        body.add_module(f"layer{layer}", nn.Sequential(first_block, *other_blocks))
    return body


class TsmNetwork(nn.Module):
    def __init__(self, frames: int) -> None:
        super().__init__()
        self.normalize = build_imagenet_normalize()
        self.body: nn.Module = _build_resnet(frames)
        self.classifier = nn.Linear(2048, 400)

    def forward(self, windows: Tensor) -> Tensor:
        """uint8 (B, frames, 224, 224, 3) to (B, 2048)."""
        maps = self.body(self.normalize(windows.flatten(0, 1)))
        return maps.float().mean((2, 3)).unflatten(0, windows.shape[:2]).mean(1)


class Tsm(ConvolutionalEncoder):
    name = "tsm"
    summary = "TSM ResNet-50, Kinetics-400, the mean over a window's frames; 2048-d"
    width = 2048
    default_weights = CHECKPOINTS[16]

    fps: Fps = 16
    frames: int = Field(16, ge=8, le=16, multiple_of=8, description="8 or 16, as the weights were")

    @model_validator(mode="before")
    @classmethod
    def _set_default_frames(cls, settings: dict[str, Any]) -> dict[str, Any]:
        trained_frames = _parse_trained_frames(settings.get("weights"))
        return {"frames": trained_frames, **settings} if trained_frames in CHECKPOINTS else settings

    def fetch_weight_files(self) -> list[Path]:
        files = super().fetch_weight_files()
        if (trained_frames := _parse_trained_frames(self.weights)) not in (None, self.frames):
            raise WeightsError(
                f"{self.weights} is named as a checkpoint trained on {trained_frames} frames, "
                f"but frames={self.frames}. Set frames to match (8 or 16), or use another file."
            )
        return files

    def list_warnings(self) -> list[str]:
        if self.weights in (None, RANDOM_WEIGHTS) or "frames" in self.model_fields_set:
            return []
        return [
            f"{self.weights} is assumed to be trained on {self.frames} frames, since neither its "
            "name nor its tensors state the count. Set frames=8 or frames=16."
        ]

    def get_weight_source(self) -> WeightSource:
        return CHECKPOINTS[self.frames]

    def get_window(self) -> Window:
        return Window(self.frames, self.fps, self.stride)

    def get_resize(self) -> Resize:
        return Resize(short_side=256, crop=(224, 224))

    def load_classifier(self) -> Classifier:
        network: Any = self.load_network()
        return Classifier.from_logits(load_kinetics400_labels(), network.classifier)

    def build_network(self, files: list[Path]) -> nn.Module:
        network = TsmNetwork(self.frames)
        if files:
            state = read_state_dict(files[0], state_key="state_dict")
            load_state_dict_strict(network, {_rename_key(k): v for k, v in state.items()}, files[0])
        else:
            initialize_weights(network, gain=1.0)  # less than 2, as every block adds to its input
        return network


def _parse_trained_frames(weights: object) -> int | None:
    """The tensors do not record the frame count, but TSM's code writes it into the path.

    Published files end in `_segment8_e50.pth`, training runs in `_segment8_e50/ckpt.best.pth.tar`.
    """
    if not isinstance(weights, str) or weights == RANDOM_WEIGHTS:
        return None
    for path in (weights, os.path.realpath(Path(weights).expanduser())):
        if counts := re.findall(r"_segment(\d+)(?![^_./])", "/".join(Path(path).parts[-2:])):
            return int(counts[-1])
    return None


def _rename_key(key: str) -> str:
    key = key.replace("base_model.classifier.", "classifier.").replace("new_fc.", "classifier.")
    return key.replace("base_model.", "body.").replace(".conv1.net.", ".conv1.")
