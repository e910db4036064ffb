"""MML ("Video Moment Localization using Object Evidence and Reverse Captioning"), and MAC and
TALL, which it extends. They score sliding windows, and regress each window's bounds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vidground.grounding.evaluation.metrics import Float64Array
from vidground.grounding.models.base import (
    Batch,
    FeatureInput,
    FeatureProvider,
    GroundingModel,
    LabeledVideo,
    ModelInputs,
    SentenceFeatures,
    VideoFeatures,
)
from vidground.grounding.models.pooling import (
    concatenate_sets,
    get_finest_spans,
    normalize_rows,
    pool_rows,
)
from vidground.grounding.models.settings import (
    CONCEPTS,
    OBJECTS,
    SENTENCE,
    TSM,
    VERB_OBJECT,
    VIDEO,
    WindowSettings,
)
from vidground.grounding.models.sliding_window import actionness
from vidground.grounding.models.sliding_window.proposals import (
    WindowIndex,
    derive_windows,
    generate_sliding_windows,
    pool_with_context,
)
from vidground.storage.records import Rows

HEAD_STD = 0.01
WINDOW_BATCH_SIZE = 256  # bounds the (Q, W, width) temporaries of prediction


@dataclass(frozen=True)
class WindowExample:
    labels: actionness.WindowLabels  # of the whole video
    sentence: str
    window_seconds: Float64Array
    span_seconds: tuple[float, float]


@dataclass(frozen=True)
class EncodedWindows:
    duration_seconds: float
    windows_seconds: Float64Array
    vector_batches: list[list[Tensor]]  # for each batch of windows and fusion unit, (B, width)
    actionness: Tensor | float


def _build_linear(width_in: int, width_out: int, std: float, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(width_in, width_out, bias)
    nn.init.normal_(layer.weight, std=std)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class FusionUnit(nn.Module):
    """The MPU, L2-normalized [a * b, a + b, a, b], and its slice of the head's first layer."""

    def __init__(
        self, visual_width: int, text_width: int, width: int, settings: WindowSettings
    ) -> None:
        super().__init__()
        self.from_window = _build_linear(visual_width, width, settings.projection_std)
        self.from_text = nn.Sequential(
            FeatureInput(text_width, settings),
            _build_linear(text_width, width, settings.projection_std),
        )
        self.hidden = _build_linear(4 * width, settings.hidden_width, HEAD_STD, bias=False)

    def forward(self, windows: Tensor, text: Tensor) -> Tensor:
        """Unit vectors (W, width) and text features (Q, D) to (Q, W, hidden).

        Only the product needs a matrix multiplication for each pair, which saves three quarters.
        """
        a, b = windows, functional.normalize(self.from_text(text), dim=1)
        product_weight, sum_weight, a_weight, b_weight = self.hidden.weight.chunk(4, 1)
        hidden = (b[:, None] * a) @ product_weight.T
        hidden = hidden + a @ (sum_weight + a_weight).T + (b @ (sum_weight + b_weight).T)[:, None]
        a2, b2 = a.square(), b.square()
        squared_length = b2 @ a2.T + 2 * (b @ a.T + a2.sum(1) + b2.sum(1, keepdim=True))
        return hidden * squared_length.clamp(min=1e-12).rsqrt()[..., None]


def compute_alignment_loss(logits: Tensor) -> Tensor:
    """Compute the loss of (B, B) sentence-window `logits`, whose diagonal holds the positives."""
    count = len(logits)
    positive_mask = torch.eye(count, device=logits.device)
    return (
        (positive_mask + 1 / count) * functional.softplus((1 - 2 * positive_mask) * logits)
    ).mean()


class WindowModel(GroundingModel[WindowSettings]):
    """A high-level role without features falls back to the low-level video or sentence features."""

    settings_type = WindowSettings

    def __init__(self, settings: WindowSettings, inputs: ModelInputs) -> None:
        super().__init__(settings, inputs)
        self.concept_role = CONCEPTS if CONCEPTS in inputs.widths else VIDEO
        self.pair_role = VERB_OBJECT if VERB_OBJECT in inputs.widths else SENTENCE
        widths = {role: inputs.widths[role] for role in inputs.video_sets}
        low_width = 3 * (widths[VIDEO] + widths.get(TSM, 0))
        self.units = nn.ModuleList(
            [FusionUnit(low_width, inputs.widths[SENTENCE], settings.width, settings)]
        )
        if settings.high_level:
            widths[CONCEPTS] = widths[self.concept_role]
            high_width, text_width = (
                widths.get(OBJECTS, 0) + widths[CONCEPTS],
                inputs.widths[self.pair_role],
            )
            self.units.append(FusionUnit(high_width, text_width, settings.high_width, settings))
        self.window_inputs = nn.ModuleDict(
            {role: FeatureInput(widths[role], settings) for role in sorted(widths)}
        )
        self.object_dropout = nn.Dropout(settings.object_dropout)
        self.concept_dropout = nn.Dropout(settings.concept_dropout)
        self.hidden_bias = nn.Parameter(torch.zeros(settings.hidden_width))
        self.head = _build_linear(settings.hidden_width, 3, HEAD_STD)
        self.actionness = (
            actionness.Actionness(widths[VIDEO], settings) if settings.actionness else None
        )

    @classmethod
    def derive_settings(
        cls, settings: WindowSettings, videos: Sequence[LabeledVideo], stride_seconds: float
    ) -> WindowSettings:
        spans = [s for video in videos for query in video.queries for s in query.spans_seconds]
        return derive_windows(settings, np.diff(spans))

    def get_parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        actionness_parameters = list(self.actionness.parameters()) if self.actionness else []
        learning_rate, excluded = self.settings.learning_rate, set(actionness_parameters)
        return [
            (
                [parameter for parameter in self.parameters() if parameter not in excluded],
                learning_rate,
            ),
            (actionness_parameters, actionness.LEARNING_RATE),
        ]

    def preprocess_video(
        self, sets: Mapping[str, Sequence[Rows]], duration_seconds: float
    ) -> VideoFeatures:
        rows = {
            role: concatenate_sets(group, get_finest_spans(group)) for role, group in sets.items()
        }
        if TSM in rows:
            rows[TSM] = normalize_rows(rows[TSM])
        return VideoFeatures(duration_seconds, rows)

    def build_examples(self, video: LabeledVideo) -> list[WindowExample]:
        settings = self.settings
        assert settings.training_window_frames
        windows = generate_sliding_windows(
            video.duration_seconds, settings.training_window_frames, settings
        )
        labels, index = actionness.label_windows(video, windows), WindowIndex(windows)
        return [
            WindowExample(labels, query.sentence, window, span)
            for query in video.queries
            for span in query.spans_seconds
            for window in index.select_positives(span, settings.positive_iou, settings.max_outside)
        ]

    def collate_batch(
        self, examples: Sequence[WindowExample], provider: FeatureProvider, rng: np.random.Generator
    ) -> Batch:
        features = [
            self.pool_window_features(
                provider.get_video(example.labels.video_id), example.window_seconds[None]
            )
            for example in examples
        ]
        assert self.settings.frames_per_second
        offsets_seconds = np.array(
            [example.span_seconds - example.window_seconds for example in examples]
        )
        labels = [example.labels for example in examples]
        return {
            "windows": {role: torch.cat([item[role] for item in features]) for role in features[0]},
            "text": self.stack_text_features(
                provider.get_sentences([p.sentence for p in examples]), rng
            ),
            "offsets": torch.from_numpy(offsets_seconds * self.settings.frames_per_second).float(),
            "actionness": self.actionness and self.actionness.sample_batch(labels, provider, rng),
        }

    def forward(self, batch: Batch, epoch: int) -> dict[str, Tensor]:
        output = self.compute_alignment(self.project_windows(batch["windows"]), batch["text"])
        error_frames = functional.l1_loss(output.diagonal()[1:].T, batch["offsets"])
        losses = {
            "alignment": compute_alignment_loss(output[..., 0]),
            "offsets": self.settings.offset_weight * error_frames,
        }
        if self.actionness:
            losses["actionness"] = self.actionness.compute_loss(batch["actionness"])
        return losses

    def encode_video(self, video: VideoFeatures) -> EncodedWindows:
        settings = self.settings
        assert settings.window_frames
        windows = generate_sliding_windows(video.duration_seconds, settings.window_frames, settings)
        vector_batches, probabilities = [], []
        for batch in np.split(windows, range(WINDOW_BATCH_SIZE, len(windows), WINDOW_BATCH_SIZE)):
            features = self.pool_window_features(video, batch)
            vector_batches.append(
                self.project_windows({role: x.to(self.device) for role, x in features.items()})
            )
            if self.actionness:
                context = self.actionness.pool_features(video, batch)
                probabilities.append(self.actionness(context.to(self.device)))
        action_probability = torch.cat(probabilities) if probabilities else 1.0
        return EncodedWindows(video.duration_seconds, windows, vector_batches, action_probability)

    def propose_spans(
        self, encoded: EncodedWindows, sentences: Sequence[SentenceFeatures]
    ) -> tuple[Float64Array, Tensor]:
        text = [features.to(self.device) for features in self.stack_text_features(sentences)]
        output = torch.cat(
            [self.compute_alignment(vectors, text) for vectors in encoded.vector_batches], 1
        )
        offsets_seconds = self.settings.convert_to_seconds(output[..., 1:].cpu().numpy())
        regressed = (encoded.windows_seconds + offsets_seconds).clip(0, encoded.duration_seconds)
        spans = np.where(
            regressed[..., :1] < regressed[..., 1:], regressed, encoded.windows_seconds
        )
        return spans / encoded.duration_seconds, output[..., 0].sigmoid() * encoded.actionness

    def pool_window_features(
        self, video: VideoFeatures, windows_seconds: Float64Array
    ) -> dict[str, Tensor]:
        """Pool by role: low-level features with context (W, 3, D), and high-level ones without."""
        context_seconds = self.settings.convert_to_seconds(self.settings.context_frames)
        features = {
            role: pool_with_context(video.rows[role], windows_seconds, context_seconds)
            for role in (VIDEO, TSM)
            if role in video.rows
        }
        if self.settings.high_level:
            features[CONCEPTS] = pool_rows(video.rows[self.concept_role], windows_seconds)
        if OBJECTS in video.rows:
            features[OBJECTS] = functional.normalize(
                pool_rows(video.rows[OBJECTS], windows_seconds)
            )
        return features

    def stack_text_features(
        self, sentences: Sequence[SentenceFeatures], rng: np.random.Generator | None = None
    ) -> list[Tensor]:
        """Return (Q, D) for each fusion unit.

        `rng` samples one of a sentence's verb-object pairs; without it, the first is used. Any
        other encoder in that role contributes its pooled vector.
        """
        has_pairs = self.inputs.text_sets[self.pair_role].name == "verb-object"
        high_level = [sentence.features[self.pair_role] for sentence in sentences]
        rows = [
            [sentence.features[SENTENCE].pooled for sentence in sentences],
            [
                (rng.choice(features.tokens) if rng else features.tokens[0])
                if has_pairs
                else features.pooled
                for features in high_level
            ],
        ]
        return [torch.from_numpy(np.stack(level)) for level in rows[: len(self.units)]]

    def project_windows(self, features: Mapping[str, Tensor]) -> list[Tensor]:
        features = {role: self.window_inputs[role](x).flatten(1) for role, x in features.items()}
        levels = [features[VIDEO]]
        if TSM in features:
            levels[0] = torch.cat([levels[0], self.settings.tsm_scale * features[TSM]], 1)
        if CONCEPTS in features:
            levels.append(self.concept_dropout(features[CONCEPTS]))
        if OBJECTS in features:
            objects = self.object_dropout(self.settings.object_scale * features[OBJECTS])
            levels[1] = torch.cat([objects, levels[1]], 1)
        units = zip(cast(Sequence[FusionUnit], self.units), levels, strict=True)
        return [functional.normalize(unit.from_window(level)) for unit, level in units]

    def compute_alignment(self, vectors: Sequence[Tensor], text: Sequence[Tensor]) -> Tensor:
        """(Q, W, 3): the alignment logit, and the offsets of start and end in frames."""
        hidden = self.hidden_bias
        for unit, windows, features in zip(self.units, vectors, text, strict=True):
            hidden = hidden + unit(windows, features)
        return self.head(hidden.relu()).float()
