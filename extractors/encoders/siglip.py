"""SigLIP: frames and sentences in one embedding space, compared by cosine similarity."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from vidground.extractors.base import RANDOM_WEIGHTS, Encoder, VideoEncoder
from vidground.extractors.errors import WeightsError
from vidground.extractors.huggingface.loading import load_model
from vidground.extractors.huggingface.preprocessing import Preprocessing
from vidground.extractors.huggingface.towers import PixelNetwork, TextTower, Tower
from vidground.extractors.sampling import Resize, Window
from vidground.extractors.weights.hub import HubModel

SIGLIP = HubModel("google/siglip-base-patch16-224", "Apache-2.0")
IMAGE_SIZE = 224
HALF_RANGE = (127.5, 127.5, 127.5)
PREPROCESSING = Preprocessing(
    Resize(size=(IMAGE_SIZE, IMAGE_SIZE), filter="bicubic"), HALF_RANGE, HALF_RANGE
)


class Siglip(Tower, VideoEncoder):
    name = "siglip"
    summary = "SigLIP base image tower on each row's middle frame; 768-d"
    width = 768
    default_weights = SIGLIP
    cpu_batch_size = 4
    gpu_batch_size = 128

    def get_window(self) -> Window:
        return Window(frame_count=1, fps=1, stride_seconds=self.stride)

    def get_resize(self) -> Resize:
        return PREPROCESSING.resize

    def get_paired_encoders(self) -> list[Encoder]:
        return (
            []
            if self.weights == RANDOM_WEIGHTS
            else [SiglipText(weights=self.weights, dtype=self.dtype)]
        )

    def build_network(self, files: list[Path]) -> nn.Module:
        from transformers import SiglipVisionConfig, SiglipVisionModel

        if not files:
            return PixelNetwork(
                SiglipVisionModel(SiglipVisionConfig()), PREPROCESSING, _compute_pooled_features
            )
        model = load_model(SiglipVisionModel, files[0].parent)
        if model.config.image_size != IMAGE_SIZE:
            raise WeightsError(
                f"{files[0].parent} is not a SigLIP with image_size={IMAGE_SIZE}. Use hf-clip."
            )
        return PixelNetwork(model, PREPROCESSING, _compute_pooled_features)


class SiglipText(TextTower):
    name = "siglip-text"
    summary = "SigLIP base text tower, which joins every run of siglip; 768-d"
    width = 768
    default_weights = SIGLIP


def _compute_pooled_features(model: Any, clips: Tensor) -> Tensor:
    pooled: Tensor = model(clips[:, 0]).pooler_output
    return pooled
