"""pytorchvideo's Kinetics-400 models. A row is the classifier's input, averaged over positions."""

from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Literal
from unittest.mock import patch

import torch
from pydantic import Field
from torch import Tensor, nn

from vidground.extractors.base import ConvolutionalEncoder
from vidground.extractors.classifiers import Classifier, load_kinetics400_labels
from vidground.extractors.layers import Normalize, initialize_weights
from vidground.extractors.optimization.graph_rewrite import optimize_convolutions
from vidground.extractors.sampling import Resize, Window
from vidground.extractors.weights.checkpoints import load_state_dict_strict, read_state_dict
from vidground.extractors.weights.sources import Checkpoint, Download, WeightSource

ZOO_URL = "https://dl.fbaipublicfiles.com/pytorchvideo/model_zoo/kinetics/"


@dataclass(frozen=True)
class ZooModelSpec:
    hub_name: str
    filename: str
    frame_count: int
    fps: float
    crop_size: int
    slow_frame_indices: tuple[int, ...] = ()  # the input of SlowFast's slow pathway

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint((Download(ZOO_URL + self.filename),), "Apache-2.0")


I3D_R50 = ZooModelSpec("i3d_r50", "I3D_8x8_R50.pyth", 8, 30 / 8, 256)
SLOWFAST = ZooModelSpec(
    "slowfast_r50", "SLOWFAST_8x8_R50.pyth", 32, 30 / 2, 256, (0, 4, 8, 13, 17, 22, 26, 31)
)
X3D = {
    "xs": ZooModelSpec("x3d_xs", "X3D_XS.pyth", 4, 30 / 12, 182),
    "s": ZooModelSpec("x3d_s", "X3D_S.pyth", 13, 30 / 6, 182),
    "m": ZooModelSpec("x3d_m", "X3D_M.pyth", 16, 30 / 5, 256),
}


class ZooNetwork(nn.Module):
    def __init__(self, body: Any, slow_frame_indices: tuple[int, ...]) -> None:
        super().__init__()
        self.normalize = Normalize((255 * 0.45,) * 3, (255 * 0.225,) * 3)
        self.body, self.slow_frame_indices = body, list(slow_frame_indices)
        head = body.blocks[-1]
        self.classifier, head.proj, head.activation = head.proj, None, None

    def forward(self, windows: Tensor) -> Tensor:
        """uint8 (B, T, side, side, 3) to (B, D)."""
        clips = self.normalize(windows)
        if self.slow_frame_indices:
            clips = [self.normalize(windows[:, self.slow_frame_indices]), clips]
        features: Tensor = self.body(clips)
        return features


class ZooEncoder(ConvolutionalEncoder):
    width = 2048
    gpu_batch_size = 16
    default_spec: ClassVar[ZooModelSpec]

    @property
    def model_spec(self) -> ZooModelSpec:
        return self.default_spec

    def get_weight_source(self) -> WeightSource:
        return self.model_spec.checkpoint

    def get_window(self) -> Window:
        return Window(self.model_spec.frame_count, self.model_spec.fps, self.stride)

    def get_resize(self) -> Resize:
        side = self.model_spec.crop_size
        return Resize(short_side=side, crop=(side, side))

    def build_network(self, files: list[Path]) -> nn.Module:
        body = getattr(import_model_hub(), self.model_spec.hub_name)()
        if files:
            load_state_dict_strict(
                body, read_state_dict(files[0], state_key="model_state"), files[0]
            )
        else:
            initialize_weights(body)
        return ZooNetwork(body, self.model_spec.slow_frame_indices)

    def optimize_network(self, network: Any, device: torch.device, dtype: torch.dtype) -> nn.Module:
        for module in network.modules():
            for name, child in module.named_children():
                if type(child).__name__ == "Swish":  # SiLU takes one pass over memory, not two
                    setattr(module, name, nn.SiLU())
        return optimize_convolutions(network, device, dtype, self.float32_layer_count)

    def load_classifier(self) -> Classifier:
        network: Any = self.load_network()
        return Classifier.from_logits(load_kinetics400_labels(), network.classifier)


class I3dR50(ZooEncoder):
    name = "i3d-r50"
    summary = "pytorchvideo's inflated ResNet-50, Kinetics-400; 2048-d"
    default_weights = I3D_R50.checkpoint
    default_spec = I3D_R50
    float32_layer_count = 11  # the stem and first stage, as some trained ResNet-50s need


class SlowFast(ZooEncoder):
    name = "slowfast"
    summary = "pytorchvideo's SlowFast 8x8 ResNet-50, Kinetics-400; 2304-d"
    width = 2304
    default_weights = SLOWFAST.checkpoint
    default_spec = SLOWFAST
    float32_layer_count = 23  # the stems and first stage of both pathways


class X3d(ZooEncoder):
    name = "x3d"
    summary = "pytorchvideo's X3D, Kinetics-400; 2048-d"
    default_weights = X3D["m"].checkpoint
    supports_half_precision = False  # not measured with trained weights

    size: Literal["xs", "s", "m"] = Field(default="m", description="xs, s or m")

    @property
    def model_spec(self) -> ZooModelSpec:
        return X3D[self.size]


def import_model_hub() -> ModuleType:
    """On import, fvcore passes two unused losses to `torch.jit.script`, which torch 2.16 lacks."""
    with patch.object(torch.jit, "script", lambda function: function, create=True):
        from pytorchvideo.models import hub
    return hub
