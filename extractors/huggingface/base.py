"""Base classes of the encoders that take a Hugging Face model id."""

import re
from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from pydantic import Field, field_validator, model_validator
from torch import nn

from vidground.extractors.base import RANDOM_WEIGHTS, Encoder, VideoEncoder
from vidground.extractors.errors import EncoderError, WeightsError
from vidground.extractors.huggingface.architectures import ModelFamily, validate_family
from vidground.extractors.huggingface.loading import (
    load_config,
    load_model,
    translate_loading_errors,
)
from vidground.extractors.huggingface.preprocessing import (
    Preprocessing,
    infer_preprocessing,
    load_processor,
)
from vidground.extractors.sampling import Resize, Window
from vidground.extractors.weights.hub import HUB_URL, HubModel

# Trained models of these types keep a cosine of 0.999 in bfloat16. A ResNet-50 does not.
HALF_PRECISION_MODEL_TYPES = {"bert", "dinov2", "distilbert", "roberta", "siglip", "vit"}
WIDTH_KEYS = ("projection_dim", "num_features", "hidden_size", "hidden_sizes", "hidden_dim")


def normalize_model_id(id_or_url: str, alternative_hint: str) -> str:
    model_id = id_or_url.removeprefix(f"{HUB_URL}/").rstrip("/")
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model_id, re.ASCII):
        raise ValueError(f"write an id as owner/name, {alternative_hint}")
    return model_id


class HubEncoder(Encoder):
    """`model` defaults to `default_weights`. With `weights=DIRECTORY` alone, it is None."""

    family: ClassVar[ModelFamily]
    default_weights: ClassVar[HubModel]

    model: str | None = Field(default=None, description="a Hugging Face id, else that of Weights")

    @model_validator(mode="before")
    @classmethod
    def _set_default_model(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if settings.get("weights") in (None, RANDOM_WEIGHTS):
            return {"model": cls.default_weights.repo, **settings}
        return settings

    @field_validator("model")
    @classmethod
    def _validate_model_id(cls, model: str | None) -> str | None:
        hint = "or pass a local model as weights=DIRECTORY"
        return None if model is None else normalize_model_id(model, hint)

    def get_weight_source(self) -> HubModel:
        if self.model is None and self.weights in (None, RANDOM_WEIGHTS):
            raise WeightsError(f"{self.name} needs model=ID or weights=DIRECTORY.")
        if self.model is None or self.model == self.default_weights.repo:
            return self.default_weights
        return HubModel(self.model, "see the model's card")

    @property
    def origin(self) -> str:
        return (
            self.get_weight_source().repo
            if self.weights in (None, RANDOM_WEIGHTS)
            else str(self.weights)
        )

    @cached_property
    def config_directory(self) -> Path:
        """The directory of the model's config and processor files."""
        if self.weights and self.weights != RANDOM_WEIGHTS:
            return self.get_weight_source().resolve_local_files(Path(self.weights))[0].parent
        return self.get_weight_source().fetch_config_directory()

    def load_validated_config(self) -> Any:
        config = load_config(self.config_directory)
        validate_family(config, self.family, self.origin)
        return config

    @property
    def supports_half_precision(self) -> bool:  # type: ignore[override]
        return self.load_validated_config().model_type in HALF_PRECISION_MODEL_TYPES

    def fetch_weight_files(self) -> list[Path]:
        if not self.has_local_weights():
            self.load_validated_config()  # reject an unsupported model before the download
        return super().fetch_weight_files()

    def get_feature_width(self) -> int:
        """The first of WIDTH_KEYS in the config. For a few architectures it is an estimate."""
        config = self.load_validated_config()
        configs = config, getattr(config, "vision_config", None)
        widths = (getattr(subconfig, key, None) for subconfig in configs for key in WIDTH_KEYS)
        width = next(filter(None, widths), 1024)
        return int(width[-1] if isinstance(width, list | tuple) else width)


class HubVideoEncoder(HubEncoder, VideoEncoder):
    cpu_batch_size = 4
    gpu_batch_size = 64

    @abstractmethod
    def build_default_config(self) -> tuple[Any, Any]:
        """The default model's config and processor, so that random weights need no download."""

    @abstractmethod
    def build_from_config(self, config: Any, files: list[Path]) -> nn.Module: ...

    @property
    def _uses_default_config(self) -> bool:
        return self.weights == RANDOM_WEIGHTS and self.get_weight_source() is self.default_weights

    def load_validated_config(self) -> Any:
        if self._uses_default_config:
            return self.build_default_config()[0]
        return super().load_validated_config()

    @cached_property
    def preprocessing(self) -> Preprocessing:
        self.load_validated_config()
        if self._uses_default_config:
            _, processor = self.build_default_config()
        else:
            processor = load_processor(self.config_directory)
        with translate_loading_errors(self.origin):
            return infer_preprocessing(processor, self.origin)

    def get_window(self) -> Window:
        return Window(frame_count=1, fps=1, stride_seconds=self.stride)

    def get_resize(self) -> Resize:
        return self.preprocessing.resize

    def create_model(self, loader: Any, config: Any, files: list[Path]) -> Any:
        if files:
            return load_model(
                loader, files[0].parent, optional_key_prefix="pooler.dense.", config=config
            )
        with translate_loading_errors(self.origin):
            return loader.from_config(config, dtype=torch.float32, trust_remote_code=False)

    def build_network(self, files: list[Path]) -> nn.Module:
        network = self.build_from_config(self.load_validated_config(), files).eval()
        if self._uses_default_config:
            return network
        size = self.get_resize().crop or self.get_resize().size or ()
        try:
            with torch.no_grad():
                network(torch.zeros(1, self.get_window().frame_count, *size, 3, dtype=torch.uint8))
        except (TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise EncoderError(
                f"{self.origin} cannot run on frames alone ({error}). Use another model."
            ) from error
        return network
