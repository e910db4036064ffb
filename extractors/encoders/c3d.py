"""C3D (Tran et al., 2015), trained on Sports-1M."""

import re
from collections import OrderedDict
from pathlib import Path
from typing import Any, Literal

from pydantic import Field
from torch import Tensor, nn

from vidground.extractors.base import ConvolutionalEncoder, Fps
from vidground.extractors.classifiers import Classifier, load_sports1m_labels
from vidground.extractors.layers import Normalize, initialize_weights
from vidground.extractors.sampling import Resize, Window
from vidground.extractors.weights.checkpoints import load_state_dict_strict, read_state_dict
from vidground.extractors.weights.sources import Checkpoint, Download

STAGES = {
    1: {"conv1": 64},
    2: {"conv2": 128},
    3: {"conv3a": 256, "conv3b": 256},
    4: {"conv4a": 512, "conv4b": 512},
    5: {"conv5a": 512, "conv5b": 512},
}
LINEAR_SHAPES = {"fc6": (8192, 4096), "fc7": (4096, 4096), "fc8": (4096, 487)}
SPORTS_1M_MEAN_RGB = (101.41, 97.66, 90.25)


def _build_body(last_layer: str, caffe_pool5: bool) -> nn.Sequential:
    """(B, 3, 16, 112, 112) to the output of `last_layer`."""
    pools = {
        1: nn.MaxPool3d((1, 2, 2)),
        5: nn.MaxPool3d(2, ceil_mode=True) if caffe_pool5 else nn.MaxPool3d(2, padding=(0, 1, 1)),
    }
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    input_width = 3
    for stage, convolutions in STAGES.items():
        for name, output_width in convolutions.items():
            layers[name] = nn.Conv3d(input_width, output_width, 3, padding=1)
            layers[f"{name}_relu"] = nn.ReLU(inplace=True)
            input_width = output_width
        layers[f"pool{stage}"] = pools.get(stage, nn.MaxPool3d(2))
    layers["flatten"] = nn.Flatten()
    for name, (input_width, output_width) in LINEAR_SHAPES.items():
        if name <= last_layer:
            layers[name] = nn.Linear(input_width, output_width)
            layers[f"{name}_relu"] = nn.Identity() if name == "fc8" else nn.ReLU(inplace=True)
    return nn.Sequential(layers)


class C3dNetwork(nn.Module):
    def __init__(self, body: nn.Module, caffe_pixels: bool) -> None:
        super().__init__()
        self.body, self.bgr = body, caffe_pixels
        self.normalize = Normalize(SPORTS_1M_MEAN_RGB if caffe_pixels else (0, 0, 0), (1, 1, 1))

    def forward(self, windows: Tensor) -> Tensor:
        """uint8 (B, 16, 112, 112, 3) to (B, 4096), or (B, 487) for fc8."""
        clips = self.normalize(windows)
        return self.body(clips.flip(1) if self.bgr else clips)


class C3d(ConvolutionalEncoder):
    name = "c3d"
    summary = "C3D, Sports-1M; 4096-d from fc6 or fc7, 487 logits from fc8"
    default_weights = Checkpoint(
        (Download("http://imagelab.ing.unimore.it/files/c3d_pytorch/c3d.pickle"),),
        "CC BY-NC 3.0 (non-commercial)",
    )

    fps: Fps = 16
    layer: Literal["fc6", "fc7", "fc8"] = Field("fc6", description="the layer that is stored")
    pixels: Literal["caffe", "raw"] = Field(
        "caffe", description="caffe: BGR minus the training mean; raw: RGB from 0 to 255"
    )
    pool5: Literal["padded", "caffe"] = Field(
        "padded", description="padded, as in the PyTorch ports, or rounded up, as in Caffe"
    )

    def get_feature_width(self) -> int:
        return LINEAR_SHAPES[self.layer][1]

    def get_window(self) -> Window:
        return Window(frame_count=16, fps=self.fps, stride_seconds=self.stride)

    def get_resize(self) -> Resize:
        return Resize(size=(128, 171), crop=(112, 112))

    def load_classifier(self) -> Classifier:
        full_network: Any = self.model_copy(update={"layer": "fc8"}).load_network()
        names = [name for name, _ in full_network.body.named_children()]
        head = full_network.body[names.index(self.layer) + 2 :]
        return Classifier.from_logits(load_sports1m_labels(), head)

    def build_network(self, files: list[Path]) -> nn.Module:
        body = _build_body(self.layer, self.pool5 == "caffe")
        if files:
            unused_prefixes = tuple(f"{name}." for name in LINEAR_SHAPES if name > self.layer)
            state = {
                re.sub(r"((?<=[12])a)?\.conv\.", ".", key): value  # mmaction2's conv1a.conv.bias
                for key, value in read_state_dict(files[0], state_key="state_dict").items()
                if not key.startswith(unused_prefixes)
            }
            load_state_dict_strict(body, state, files[0])
        else:
            initialize_weights(body, gain=1.0)  # less than 2, as the pixels are not scaled down
        return C3dNetwork(body, self.pixels == "caffe")
