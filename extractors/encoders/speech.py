"""Encoders of a video's audio: Whisper's states, and a transcript with its sentence embeddings."""

import math
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, field_validator
from torch import nn

from vidground.extractors.base import RANDOM_WEIGHTS, RowEncoder
from vidground.extractors.digests import get_cached_digest
from vidground.extractors.encoders.huggingface import HubText, create_sentence_encoder
from vidground.extractors.errors import EncoderError
from vidground.extractors.huggingface import architectures
from vidground.extractors.huggingface.base import HubEncoder, normalize_model_id
from vidground.extractors.huggingface.loading import load_model
from vidground.extractors.speech.voice_activity import get_detector_weights_path
from vidground.extractors.speech.whisper_encoder import (
    STATE_SECONDS,
    WINDOW_SECONDS,
    PooledStateNetwork,
    StateNetwork,
)
from vidground.extractors.speech.whisper_generation import WhisperGenerator
from vidground.extractors.weights.hub import HubModel

_WHISPER_SMALL_CONFIG = {
    "d_model": 768,
    "encoder_layers": 12,
    "encoder_attention_heads": 12,
    "encoder_ffn_dim": 3072,
}


class SpeechEncoder(HubEncoder, RowEncoder):
    """It reads the audio and no frames. Its network takes windows of WINDOW_SECONDS."""

    family = architectures.WHISPER
    default_weights = HubModel("openai/whisper-small", "Apache-2.0")
    cpu_batch_size = 1
    gpu_batch_size = 16

    def load_validated_config(self) -> Any:
        from transformers import WhisperConfig

        if self.weights == RANDOM_WEIGHTS and self.get_weight_source() is self.default_weights:
            return WhisperConfig(**_WHISPER_SMALL_CONFIG)
        return super().load_validated_config()

    def load_whisper_encoder(self, files: list[Path]) -> nn.Module:
        from transformers.models.whisper.modeling_whisper import WhisperEncoder, WhisperModel

        config = self.load_validated_config()
        return (
            load_model(WhisperModel, files[0].parent).encoder if files else WhisperEncoder(config)
        )


class Whisper(SpeechEncoder):
    name = "whisper"
    summary = "The states of Whisper's audio encoder, averaged over each row; 768-d"

    stride: float = Field(
        default=1.0, ge=STATE_SECONDS, le=WINDOW_SECONDS, description="seconds per row"
    )

    @property
    def rows_per_window(self) -> int:
        return math.floor(round(WINDOW_SECONDS / self.stride, 9))

    def get_feature_width(self) -> int:
        if self.get_weight_source() is self.default_weights and not self.weights:
            return _WHISPER_SMALL_CONFIG["d_model"]
        return int(self.load_validated_config().d_model)

    def build_network(self, files: list[Path]) -> nn.Module:
        encoder = self.load_whisper_encoder(files)
        return PooledStateNetwork(encoder, self.rows_per_window, self.stride)


class TranscriptEncoder(SpeechEncoder):
    name = "transcript"
    summary = "Timed text from subtitles or Whisper, and a sentence embedding for each row; 384-d"

    language: str | None = Field(
        default=None,
        pattern="^([a-z]{2}|haw|yue)$",
        description="the spoken language, such as en or zh; by default it is detected",
    )
    subtitles: bool = Field(default=True, description="false ignores subtitle files and tracks")
    context: float = Field(
        default=1.0, ge=0, le=60, description="seconds on each side of a row whose text it includes"
    )
    text_model: str = Field(
        default=HubText.default_weights.repo,
        description="the sentence encoder: a Hugging Face id, or a path that starts with / . or ~",
    )

    @field_validator("text_model")
    @classmethod
    def _normalize_text_model(cls, text_model: str) -> str:
        if text_model.startswith(("/", ".", "~")):
            return str(Path(text_model).expanduser().absolute())
        return normalize_model_id(text_model, "or a directory's path that starts with / or .")

    def get_sentence_encoder(self) -> HubText:
        return create_sentence_encoder(self.text_model)

    def get_feature_width(self) -> int:
        return self.get_sentence_encoder().get_feature_width()

    def has_local_weights(self) -> bool:
        return super().has_local_weights() and self.get_sentence_encoder().has_local_weights()

    def fetch_weight_files(self) -> list[Path]:
        """Whisper's files come first."""
        if self.weights == RANDOM_WEIGHTS:
            raise EncoderError(f"{self.name} does not support weights=random. Remove that setting.")
        return [
            *super().fetch_weight_files(),
            get_detector_weights_path(),
            *self.get_sentence_encoder().fetch_weight_files(),
        ]

    def get_weights_digest(self) -> str:
        """It starts with the sentence encoder's digest, so that a search needs no other weights."""
        digest = super().get_weights_digest()
        return f"{get_cached_digest(self.get_sentence_encoder().fetch_weight_files())}+{digest}"

    def build_network(self, files: list[Path]) -> nn.Module:
        return StateNetwork(self.load_whisper_encoder(files))

    def load_generator(self, device: torch.device, dtype: torch.dtype) -> nn.Module:
        """Whisper's decoder, which maps the network's states to `WindowTranscript`s."""
        generator = WhisperGenerator(self.fetch_weight_files()[0].parent)
        generator.validate_language(self.language)
        return self.optimize_network(
            generator.eval().requires_grad_(False).to(dtype), device, dtype
        )
