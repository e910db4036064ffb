"""Kinetics-400 probabilities from torchvision's R(2+1)D-18: MAC's "activity concepts"."""

from pathlib import Path

from torch import Tensor, nn

from vidground.extractors.base import ConvolutionalEncoder, Fps, Frames
from vidground.extractors.classifiers import Classifier, load_kinetics400_labels
from vidground.extractors.layers import Normalize, initialize_weights
from vidground.extractors.sampling import Resize, Window
from vidground.extractors.weights.checkpoints import load_state_dict_strict, read_state_dict
from vidground.extractors.weights.sources import Checkpoint, Download


class ConceptsNetwork(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.normalize = Normalize(
            mean=(255 * 0.43216, 255 * 0.394666, 255 * 0.37645),
            std=(255 * 0.22803, 255 * 0.22145, 255 * 0.216989),
        )
        self.body = body

    def forward(self, windows: Tensor) -> Tensor:
        """uint8 (B, T, 112, 112, 3) to (B, 400)."""
        logits: Tensor = self.body(self.normalize(windows))
        return logits.float().softmax(-1)


class Concepts(ConvolutionalEncoder):
    name = "concepts"
    summary = "The 400 Kinetics probabilities of R(2+1)D-18"
    width = 400
    default_weights = Checkpoint(
        (Download("https://download.pytorch.org/models/r2plus1d_18-91a641e6.pth", "91a641e6"),),
        "BSD-3-Clause",
    )
    supports_half_precision = False  # a softmax magnifies the rounding of its logits

    fps: Fps = 15
    frames: Frames = 16

    def get_window(self) -> Window:
        return Window(self.frames, self.fps, self.stride)

    def get_resize(self) -> Resize:
        return Resize(size=(128, 171), crop=(112, 112))

    def build_network(self, files: list[Path]) -> nn.Module:
        from torchvision.models.video import r2plus1d_18

        body = r2plus1d_18()
        if files:
            load_state_dict_strict(body, read_state_dict(files[0]), files[0])
        else:
            initialize_weights(body, gain=1.5)
        return ConceptsNetwork(body)

    def load_classifier(self) -> Classifier:
        return Classifier(load_kinetics400_labels(), nn.Identity())
