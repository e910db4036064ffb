"""The settings of SnAG."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from vidground.grounding.models.settings import (
    AcceptsNone,
    Count,
    Dropout,
    Fraction,
    LayerCount,
    OptionalCount,
    Positive,
    Settings,
    Weight,
    Width,
)


class SnagSettings(Settings):
    """The defaults are TACoS's. `batch_size` counts samples: a video crop with its queries."""

    epochs: Count = 15
    batch_size: Count = 4
    learning_rate: Positive = 1e-3
    warmup_fraction: Fraction = 5 / 15
    ema_decay: Dropout = 0.999
    weight_decay: Weight = 0.05
    max_gradient_norm: Weight = 1
    mixed_precision: bool = False
    nms_iou: Fraction = 1
    soft_nms_sigma: Weight = 0.9
    nms_voting_iou: Fraction = 0.95

    # None derives it: the features' stride, or the multiple of it that `rows_per_span` implies.
    row_seconds: Annotated[Positive | None, AcceptsNone] = None
    rows_per_span: OptionalCount = None  # of the median training span
    length: Annotated[Count, Field(ge=2)] = 2304  # level-0 points of a training sample
    resize: bool = False  # interpolate every video to `length`, instead of cropping
    min_crop_fraction: Annotated[Fraction, Field(gt=0)] = 0.9  # of a video within `length`
    queries_per_sample: Count = 4
    group_queries: bool = True  # false draws one sample for each video and epoch

    width: Annotated[Width, Field(multiple_of=4)] = 256
    embedding_stride: Annotated[int, Field(ge=1, le=2)] = 1
    position_encoding: bool = True
    stem_blocks: LayerCount = 0
    levels: Annotated[int, Field(ge=1, le=16)] = 8
    window: Annotated[int, Field(ge=3, le=255)] = 19
    text_encoder: Literal["transformer", "pooling"] = "transformer"
    text_width: Annotated[Width, Field(multiple_of=4)] = 128
    text_blocks: LayerCount = 5
    max_tokens: Annotated[Count, Field(ge=2)] = 48
    modulation: Literal["affine", "adaln"] = "affine"
    dropout: Dropout = 0.1
    drop_path: Dropout = 0.1

    # Not in the paper: estimate the score loss from this many random points of each level, and
    # those near a span. The estimate is unbiased, and only those points are fused.
    points_per_level: OptionalCount = None
    max_reach: Positive = 4
    span_loss: Literal["diou", "iou"] = "diou"
    span_weight: Weight = 1
    initial_normalizer: Positive = 100
    text_learning_rate_factor: Positive = 1
    candidates: Count = 2000

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.window % 2 == 0:
            raise ValueError(f"window={self.window} must be odd")
        return self
