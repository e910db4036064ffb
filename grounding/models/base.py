"""The interface of grounding models, and their shared components."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from vidground.extractors.optimization.backend_selection import supports_onednn_linear
from vidground.extractors.optimization.cpu.onednn import pack_linears
from vidground.grounding.evaluation.metrics import Float64Array
from vidground.grounding.models.settings import Settings
from vidground.pipeline.annotations import Query
from vidground.storage.records import FeatureSet, Rows, TextFeatures

Batch = dict[str, Any]


@dataclass(frozen=True)
class ModelInputs:
    """A model's input feature sets, by role. The video sets of one role are concatenated."""

    video_sets: dict[str, list[FeatureSet]]
    text_sets: dict[str, FeatureSet]
    widths: dict[str, int]
    vocabulary: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        sets = self.video_sets | {role: [text_set] for role, text_set in self.text_sets.items()}
        return ", ".join(f"{role}={'+'.join(map(str, group))}" for role, group in sets.items())


@dataclass(frozen=True)
class VideoFeatures:
    """A video's features by role, as returned by `preprocess_video`."""

    duration_seconds: float
    rows: dict[str, Rows]


@dataclass(frozen=True)
class SentenceFeatures:
    text: str
    features: Mapping[str, TextFeatures]  # by role


@dataclass(frozen=True)
class LabeledVideo:
    video_id: str  # the id used in the annotations
    duration_seconds: float
    queries: tuple[Query, ...]


class FeatureProvider(Protocol):
    def get_video(self, video_id: str) -> VideoFeatures: ...

    def get_sentences(self, texts: Sequence[str]) -> list[SentenceFeatures]: ...


class GroundingModel[S: Settings](nn.Module, ABC):
    """Preprocessing, `build_examples` and collation run on loader threads, without weights."""

    settings_type: ClassVar[type[Settings]]

    def __init__(self, settings: S, inputs: ModelInputs) -> None:
        super().__init__()
        self.settings, self.inputs = settings, inputs
        self.cached_text_sets = inputs.text_sets

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def optimize_for_inference(self) -> Self:
        """Optimize in place for inference on this device. The model is no longer trainable."""
        self.eval()
        if supports_onednn_linear(self.device):
            pack_linears(self, torch.float32)
        return self

    @classmethod
    def derive_settings(
        cls, settings: S, videos: Sequence[LabeledVideo], stride_seconds: float
    ) -> S:
        """Fill in the settings that depend on the training videos and the finest feature stride."""
        return settings

    @classmethod
    def build_vocabulary(cls, settings: S, sentences: Sequence[str]) -> list[str]:
        return []

    def get_parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        """Parameters with their learning rate."""
        return [(list(self.parameters()), self.settings.learning_rate)]

    def get_undecayed_parameters(self) -> set[nn.Parameter]:
        """The parameters that are exempt from `weight_decay`."""
        return set()

    @abstractmethod
    def preprocess_video(
        self, sets: Mapping[str, Sequence[Rows]], duration_seconds: float
    ) -> VideoFeatures:
        """Convert a video's stored rows, by role, to the format cached between epochs."""

    @abstractmethod
    def build_examples(self, video: LabeledVideo) -> Sequence[Any]:
        """Return the training examples that `video` contributes to an epoch."""

    @abstractmethod
    def collate_batch(
        self, examples: Sequence[Any], provider: FeatureProvider, rng: np.random.Generator
    ) -> Batch:
        """Build the input of `forward`. The trainer moves its tensors to the device."""

    @abstractmethod
    def forward(self, batch: Batch, epoch: int) -> dict[str, Tensor]:
        """The terms of the loss, already weighted. Epochs count from 1."""

    @abstractmethod
    def encode_video(self, video: VideoFeatures) -> Any:
        """Compute the sentence-independent representation of one video."""

    @abstractmethod
    def propose_spans(
        self, encoded: Any, sentences: Sequence[SentenceFeatures]
    ) -> tuple[Float64Array, Tensor]:
        """Spans in fractions of the video, (M, 2) or (Q, M, 2), and their scores (Q, M)."""


class FeatureInput(nn.Module):
    """Optional standardization and dropout of features (..., D), which must be unpadded."""

    def __init__(self, width: int, settings: Settings) -> None:
        super().__init__()
        # momentum=None is a cumulative average, so the statistics need no warm-up.
        norm = nn.BatchNorm1d(width, eps=1e-8, momentum=None, affine=False)
        self.norm = norm if settings.standardize else None
        self.dropout = nn.Dropout(settings.feature_dropout)

    def forward(self, features: Tensor) -> Tensor:
        if self.norm is not None:
            rows = features.flatten(0, -2)
            self.norm.train(self.training and len(rows) > 1)  # one row has no variance
            features = self.norm(rows).view_as(features)
        return self.dropout(features)


def pad_sequences(
    rows: Tensor, lengths: Sequence[int], length: int | None = None
) -> tuple[Tensor, Tensor]:
    """Convert concatenated sequences (sum of lengths, D) to (S, L, D) and a validity mask."""
    cpu_mask = torch.arange(length or max(lengths)) < torch.tensor(lengths)[:, None]
    valid_mask = cpu_mask.to(rows.device)
    return rows.new_zeros(*valid_mask.shape, rows.shape[1]).index_put(
        (valid_mask,), rows
    ), valid_mask
