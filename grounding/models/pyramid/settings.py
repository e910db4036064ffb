"""The settings of the pyramid model."""

from typing import Annotated, Literal

from pydantic import Field

from vidground.grounding.models.settings import (
    AcceptsNone,
    Count,
    Dropout,
    FeatureRoles,
    Fraction,
    LayerCount,
    Positive,
    Settings,
    Weight,
    Width,
)

# Optional roles: embeddings of frames and of sentences in one space.
IMAGE_TEXT, PAIRED_TEXT = "image-text", "paired-text"


class PyramidSettings(Settings):
    """`batch_size` counts videos. A setting that is None is derived from the training data."""

    epochs: Count = 60
    batch_size: Count = 4
    learning_rate: Positive = 2e-3
    warmup_fraction: Fraction = 0.1
    schedule: Literal["constant", "cosine"] = "cosine"
    ema_decay: Dropout = 0.995
    weight_decay: Weight = 0.3
    max_gradient_norm: Weight = 1
    standardize: bool = True
    feature_dropout: Dropout = 0.3
    nms_iou: Fraction = 0.5

    point_seconds: Annotated[Positive | None, AcceptsNone] = None
    levels: Annotated[Annotated[int, Field(ge=1, le=16)] | None, AcceptsNone] = None
    attention_levels: LayerCount = 3
    width: Annotated[Width, Field(ge=4, multiple_of=4)] = 192
    max_embedding_width: Width = 128  # the search index holds this many bytes for each point
    scale_jitter: Annotated[float, Field(ge=0, le=2)] = 0.5
    warp_jitter: Annotated[float, Field(ge=0, le=2)] = 0.8
    mask_fraction: Dropout = 0.3
    span_weight: Weight = 2
    ranking_weight: Weight = 0.2
    negative_weight: Weight = 0.25
    voting_iou: Fraction = 0.6
    zero_shot: bool = True  # where there is an image-text set
    held_out_fraction: Dropout = 0.125  # of the videos, which fit the weight of the correction

    def get_roles(self) -> FeatureRoles:
        roles = super().get_roles()
        if not self.zero_shot:
            return roles
        return FeatureRoles(
            roles.video | {IMAGE_TEXT: "siglip"}, roles.text | {PAIRED_TEXT: "siglip-text"}
        )
