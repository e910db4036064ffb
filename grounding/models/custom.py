"""The base class of users' models, and its adapter to the trainer's interface."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from vidground.extractors.runtime.output_shapes import describe_shapes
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
from vidground.grounding.models.batch import GroundingBatch, GroundingItem, collate_batch
from vidground.grounding.models.pooling import join_sets
from vidground.grounding.models.settings import (
    SENTENCE,
    VIDEO,
    Count,
    OptionalCount,
    Positive,
    Settings,
)
from vidground.pipeline.annotations import Query
from vidground.pipeline.errors import InputError
from vidground.storage.records import Rows


class ModelSettings(Settings):
    """The settings of a `CustomModel`, to which a subclass adds. `batch_size` counts queries."""

    epochs: Count = 20
    batch_size: Count = 32
    learning_rate: Positive = 1e-3
    clips: OptionalCount = None  # pool each video to this many rows; None keeps the stored rows


class CustomModel(nn.Module, ABC):
    """A user's grounding model. A nested class `Settings` declares what `--set` can change."""

    Settings: ClassVar[type[ModelSettings]] = ModelSettings
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    scores_are_probabilities: ClassVar[bool] = True  # if not, search takes one video at a time

    def __init__(self, settings: Any, video_width: int, text_width: int) -> None:
        super().__init__()
        self.settings = settings

    @abstractmethod
    def compute_loss(self, batch: GroundingBatch) -> Tensor | Mapping[str, Tensor]:
        """Return a scalar, or named scalar terms, which are summed and logged separately."""

    @abstractmethod
    def predict_spans(self, batch: GroundingBatch) -> tuple[Tensor, Tensor]:
        """Return candidate spans (B, M, 2) in seconds and their scores (B, M), before NMS.

        The batch has no labels. Its queries are about one video, so no row is padding.
        """


class CustomModelAdapter(GroundingModel[ModelSettings]):
    """`create_adapter_type` makes a subclass for each `CustomModel`."""

    network_type: ClassVar[type[CustomModel]]

    def __init__(self, settings: ModelSettings, inputs: ModelInputs) -> None:
        super().__init__(settings, inputs)
        video_width, text_width = inputs.widths[VIDEO], inputs.widths[SENTENCE]
        self.video_input = FeatureInput(video_width, settings)
        self.token_input = FeatureInput(text_width, settings)
        self.sentence_input = FeatureInput(text_width, settings)
        self.network = self.network_type(settings, video_width, text_width)
        if next(self.parameters(), None) is None:
            raise InputError(f"{self.network_type.__name__} has no parameters to train.")

    def optimize_for_inference(self) -> "CustomModelAdapter":
        return self.eval()  # packing would replace layers whose weights the user's code may read

    def preprocess_video(
        self, sets: Mapping[str, Sequence[Rows]], duration_seconds: float
    ) -> VideoFeatures:
        rows = join_sets(sets[VIDEO], duration_seconds, self.settings.clips)
        return VideoFeatures(duration_seconds, {VIDEO: rows})

    def build_examples(self, video: LabeledVideo) -> Sequence[Query]:
        return video.queries

    def collate_batch(
        self, examples: Sequence[Query], provider: FeatureProvider, rng: np.random.Generator
    ) -> Batch:
        sentences = provider.get_sentences([query.sentence for query in examples])
        items = [
            _create_item(query, provider.get_video(query.video_id), sentence)
            for query, sentence in zip(examples, sentences, strict=True)
        ]
        return {"batch": collate_batch(items)}

    def forward(self, batch: Batch, epoch: int) -> dict[str, Tensor]:
        loss = self.network.compute_loss(self._transform_features(batch["batch"]))
        terms = dict(loss) if isinstance(loss, Mapping) else {"total": loss}
        if not terms or not all(isinstance(t, Tensor) and t.ndim == 0 for t in terms.values()):
            raise InputError(
                f"{self.network_type.__name__}.compute_loss must return a scalar tensor, or a "
                f"dict of them, not {describe_shapes(list(terms.values()))}."
            )
        return terms

    def encode_video(self, video: VideoFeatures) -> VideoFeatures:
        return video

    def propose_spans(
        self, encoded: VideoFeatures, sentences: Sequence[SentenceFeatures]
    ) -> tuple[Float64Array, Tensor]:
        items = [_create_item(Query("", "", s.text, (), None), encoded, s) for s in sentences]
        batch = self._transform_features(collate_batch(items).to(self.device))
        spans, scores = self._validate_prediction(self.network.predict_spans(batch), len(batch))
        fractions = spans.cpu().double().sort(-1).values / encoded.duration_seconds
        return fractions.clamp(0, 1).numpy(), scores.float()

    def _transform_features(self, batch: GroundingBatch) -> GroundingBatch:
        """Apply `standardize` and `feature_dropout`. Padding stays zero."""
        if not (self.settings.standardize or self.settings.feature_dropout):
            return batch

        def transform(layer: FeatureInput, features: Tensor, mask: Tensor) -> Tensor:
            return features.index_put_((mask,), layer(features[mask]))

        return replace(
            batch,
            video_features=transform(self.video_input, batch.video_features, batch.video_mask),
            token_features=transform(self.token_input, batch.token_features, batch.token_mask),
            sentence_features=self.sentence_input(batch.sentence_features),
        )

    def _validate_prediction(self, result: object, query_count: int) -> tuple[Tensor, Tensor]:
        method = f"{self.network_type.__name__}.predict_spans"
        match result:
            case (Tensor(shape=(count, size, 2)) as spans, Tensor() as scores) if (
                count == query_count and size and scores.shape == (count, size)
            ):
                if not spans.isfinite().all() or not (scores < torch.inf).all():
                    raise InputError(f"{method} returned NaN or infinity.")
                return spans, scores
        raise InputError(
            f"{method} must return tensors of spans ({query_count}, M, 2) and scores "
            f"({query_count}, M), not {describe_shapes(result)}."
        )


def create_adapter_type(network_type: type[CustomModel]) -> type[CustomModelAdapter]:
    if not issubclass(network_type.Settings, ModelSettings):
        raise InputError(
            f"{network_type.__name__}.Settings must be a subclass of vidground.ModelSettings."
        )
    members = {"network_type": network_type, "settings_type": network_type.Settings}
    return type(f"{network_type.__name__}Adapter", (CustomModelAdapter,), members)


def _create_item(query: Query, video: VideoFeatures, sentence: SentenceFeatures) -> GroundingItem:
    text = sentence.features[SENTENCE]
    return GroundingItem.create(query, video.duration_seconds, video.rows[VIDEO], text)
