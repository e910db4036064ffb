"""Wrappers of transformers' vision and image-text models, and their optimization."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vidground.extractors.base import Encoder
from vidground.extractors.huggingface.architectures import IMAGE_TEXT, validate_family
from vidground.extractors.huggingface.loading import load_config, load_model
from vidground.extractors.huggingface.preprocessing import Preprocessing
from vidground.extractors.huggingface.sentences import (
    SentenceNetwork,
    SentenceTokenizer,
    TokenizedTextEncoder,
)
from vidground.extractors.layers import Normalize
from vidground.extractors.optimization.cpu.onednn import PackedLinear

FeatureFunction = Callable[[Any, Tensor], Tensor]


class PixelNetwork(nn.Module):
    """`compute_features(model, clips)` maps normalized (B, T, 3, H, W) to (B, D)."""

    def __init__(
        self,
        model: Any,
        preprocessing: Preprocessing,
        compute_features: FeatureFunction,
        head: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.model, self.compute_features, self.head = model, compute_features, head
        self.normalize = Normalize(preprocessing.mean, preprocessing.std)
        self.bgr = preprocessing.bgr

    def forward(self, windows: Tensor) -> Tensor:
        """uint8 (B, T, H, W, 3) to (B, D)."""
        clips = self.normalize(windows).transpose(1, 2)
        return self.compute_features(self.model, clips.flip(2) if self.bgr else clips)


class SequenceFirstAttention(nn.Module):
    """SigLIP's attention pooling. With `batch_first`, torch copies the weights for every patch."""

    def __init__(self, attention: nn.MultiheadAttention) -> None:
        super().__init__()
        self.attention = attention
        attention.batch_first = False

    def forward(self, *inputs: Tensor, **options: Any) -> tuple[Tensor, None]:
        sequence_first = (part.transpose(0, 1).contiguous() for part in inputs)
        pooled, _ = self.attention(*sequence_first, **{**options, "need_weights": False})
        return pooled.transpose(0, 1), None


class Tower(Encoder):
    """The image or the text encoder of an image-text model."""

    def optimize_network(
        self, network: nn.Module, device: torch.device, dtype: torch.dtype
    ) -> nn.Module:
        network = super().optimize_network(network, device, dtype)
        modules: list[Any] = list(network.modules())
        for module in modules:
            class_name = type(module).__name__
            if class_name == "SiglipMultiheadAttentionPoolingHead":
                module.attention = SequenceFirstAttention(module.attention)
            if (
                class_name == "SiglipMLP"
                and module.config.hidden_act == "gelu_pytorch_tanh"
                and isinstance(module.fc1, PackedLinear)
            ):
                module.fc1.gelu, module.activation_fn = "tanh", nn.Identity()
        return network


class TextTower(Tower, TokenizedTextEncoder):
    """Its pooled vector is in the same embedding space as the image tower's rows."""

    def load_tokenizer(self, directory: Path) -> SentenceTokenizer:
        config = load_config(directory)
        validate_family(config, IMAGE_TEXT, directory)
        return SentenceTokenizer(directory, config.text_config.max_position_embeddings)

    def build_network(self, files: list[Path]) -> nn.Module:
        from transformers import AutoModel

        directory = files[0].parent
        tokenizer, model = self.load_tokenizer(directory), load_model(AutoModel, directory)
        model.vision_model = None
        # SigLIP was trained at one length and without a mask: it attends to its padding.
        pad_to_limit = model.config.model_type.startswith("siglip")

        def encode_tokens(model: Any, token_ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
            output = model.get_text_features(
                input_ids=token_ids, attention_mask=None if pad_to_limit else mask
            )
            return output.last_hidden_state, output.pooler_output

        return SentenceNetwork(model, tokenizer, encode_tokens, pad_to_limit)
