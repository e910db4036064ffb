"""Model settings. A class's defaults are its paper's; `registry` has the presets.

Field names are the keys of `--set` and of run.json, so they cannot be renamed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

VIDEO, CONCEPTS, OBJECTS, TSM = "video", "concepts", "objects", "tsm"
SENTENCE, VERB_OBJECT = "sentence", "verb-object"
MIN_FRAME_RATE, PAPER_FRAME_RATE, MAX_FRAME_RATE = 0.01, 25, 1000

# A string is parsed as it is after --set.
SettingValue = bool | int | float | str | Sequence[int] | None


@dataclass(frozen=True)
class FeatureRoles:
    """A model's inputs: for each role, the name of the encoder that its paper used."""

    video: dict[str, str]
    text: dict[str, str]


def _parse_sequence(value: Any) -> Any:
    """Parse `8,13`, `[8, 13]` or `none`, as passed to --set."""
    if _parse_none(value) is None:
        return ()
    if isinstance(value, str):
        return value.strip("[]() ").replace(",", " ").split()
    return [value] if isinstance(value, int) else value


def _parse_none(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() in ("none", "null") else value


Count = Annotated[int, Field(ge=1, le=100_000)]
Width = Annotated[int, Field(ge=2, le=8192)]
LayerCount = Annotated[int, Field(ge=0, le=32)]
Counts = Annotated[tuple[Count, ...], BeforeValidator(_parse_sequence)]
AcceptsNone = BeforeValidator(_parse_none)
OptionalCount = Annotated[Count | None, AcceptsNone]
DerivedCounts = Annotated[Annotated[Counts, Field(min_length=1)] | None, AcceptsNone]
FrameRate = Annotated[float, Field(ge=MIN_FRAME_RATE, le=MAX_FRAME_RATE)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Dropout = Annotated[float, Field(ge=0, lt=1)]
Weight = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]


class Settings(BaseModel):
    """Settings common to the trainer and all models."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 25285
    epochs: Count = 45
    batch_size: Count = 8  # over all processes together
    learning_rate: Positive = 1e-4
    milestones: Counts = ()  # epochs after which the learning rate is multiplied by 0.1
    warmup_fraction: Fraction = 0  # of all steps, over which the learning rate rises linearly
    schedule: Literal["constant", "cosine"] = "constant"  # cosine reaches 0 after the last step
    ema_decay: Dropout = 0  # per step; above 0, validation and best.pt use the averaged weights
    beta2: Dropout = 0.999
    weight_decay: Weight = 0
    max_gradient_norm: Weight = 0  # 0 for no limit
    mixed_precision: bool = True  # on a GPU
    select_by: Literal["R1@0.3", "R1@0.5", "R1@0.7", "R5@0.5", "mIoU"] = "R1@0.5"
    nms_iou: Fraction = 0.4
    soft_nms_sigma: Weight = 0  # above 0, NMS also decays the scores of the spans that it keeps
    nms_voting_iou: Fraction = 0  # above 0, a selected span is averaged with those that overlap it
    # Not in the papers: these two reduce overfitting on a small dataset.
    standardize: bool = False
    feature_dropout: Dropout = 0

    def get_roles(self) -> FeatureRoles:
        return FeatureRoles({VIDEO: "i3d"}, {SENTENCE: "distilbert"})


class MapSettings(Settings):
    """Settings of DPTMO and MMN. `batch_size` counts videos."""

    beta2: Dropout = 0.99
    weight_decay: Weight = 1e-5
    max_gradient_norm: Weight = 5

    clips: Annotated[Annotated[int, Field(ge=2, le=512)] | None, AcceptsNone] = 128  # None: derived
    rows_per_clip: Annotated[int, Field(ge=1, le=16)] = 2
    # Longer candidates are sparse. None: derived
    dense_clips: Annotated[Annotated[int, Field(ge=2, multiple_of=2)] | None, AcceptsNone] = 16
    width: Width = 512
    joint_width: Width = 512
    video_layers: LayerCount = 2
    text_layers: LayerCount = 2
    heads: Count = 8
    feedforward_width: Width = 2048
    dropout: Dropout = 0.1
    map: Literal["outer", "max"] = "outer"
    kernel: Annotated[int, Field(ge=1, le=15)] = 3
    map_layers: Annotated[LayerCount, Field(ge=1)] = 4
    dual_path: bool = True
    conditioned_width: Width = 128
    conditioned_kernel: Annotated[int, Field(ge=1, le=15)] = 3
    conditioned_layers: Annotated[LayerCount, Field(ge=1)] = 3

    min_iou: Fraction = 0.3
    max_iou: Fraction = 0.7
    matching_weight: Weight = 0.01
    matching_epochs: OptionalCount = None  # after these, matching_weight is multiplied by 0.01
    matching_power: Weight = 0.3
    positives: Count = 3
    negative_iou: Fraction = 0.5
    temperature: Positive = 0.05
    margin: Weight = 0.1
    finetune_from_epoch: OptionalCount = None

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.kernel % 2 == 0 or self.conditioned_kernel % 2 == 0:
            raise ValueError("kernel and conditioned_kernel must be odd")
        if self.min_iou >= self.max_iou:
            raise ValueError(f"min_iou={self.min_iou} must be less than max_iou={self.max_iou}")
        if self.video_layers and self.width % self.heads:
            raise ValueError(f"width={self.width} must be a multiple of heads={self.heads}")
        return self


class LgiSettings(Settings):
    """Settings of LGI, with Charades-STA defaults. `batch_size` counts sentences."""

    epochs: Count = 500
    batch_size: Count = 100
    learning_rate: Positive = 4e-4

    clips: Annotated[int, Field(ge=2, le=4096)] = 128
    width: Annotated[Width, Field(multiple_of=2)] = 512
    dropout: Dropout = 0.5
    words: Literal["learned", "cached"] = "learned"  # naming text features makes it cached
    max_words: Count = 10
    word_width: Width = 300
    lstm_layers: Annotated[LayerCount, Field(ge=1)] = 2
    phrases: Annotated[LayerCount, Field(ge=1)] = 3
    kernel: Count = 15
    attention_blocks: LayerCount = 2
    heads: Count = 4
    # "peak" is not in the paper: bounds as offsets from the clip with the largest time weight.
    # Learning to decode a time from the position embedding needs more steps than a small run has.
    output: Literal["relu", "sigmoid", "peak"] = "relu"
    distinctness: Fraction = 0.3
    # Not in the paper: a random circular shift, which prevents memorizing each span's position.
    rotate: bool = False

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width={self.width} must be a multiple of heads={self.heads}")
        if self.kernel % 2 == 0:
            raise ValueError("kernel must be odd")
        return self

    def get_roles(self) -> FeatureRoles:
        return (
            super().get_roles()
            if self.words == "cached"
            else FeatureRoles(super().get_roles().video, {})
        )


class WindowSettings(Settings):
    """Settings of MML, MAC and TALL. `batch_size` counts (window, sentence) pairs."""

    epochs: Count = 15
    batch_size: Count = 56
    learning_rate: Positive = 1e-3
    nms_iou: Fraction = 0.45

    # The papers count frames. None derives a value from the training spans.
    frames_per_second: Annotated[FrameRate | None, AcceptsNone] = PAPER_FRAME_RATE
    window_frames: DerivedCounts = (128, 256)
    training_window_frames: DerivedCounts = (64, 128, 256, 512)
    overlap: Annotated[float, Field(ge=0, le=0.95)] = 0.75
    context_frames: Count = 128
    positive_iou: Fraction = 0.5
    max_outside: Fraction = 0.15  # nIoL: the fraction of a training window outside its span
    width: Width = 1024
    hidden_width: Width = 1000
    projection_std: Positive = 1
    offset_weight: Weight = 0.01

    high_level: bool = True
    high_width: Width = 300
    concept_dropout: Dropout = 0
    objects: bool = True
    object_scale: Weight = 0.005
    object_dropout: Dropout = 0.5
    tsm: bool = True
    tsm_scale: Weight = 1
    actionness: bool = True

    def convert_to_seconds(self, frame_count: Any) -> Any:
        """Convert a number or an array. `frames_per_second` must be set or derived."""
        return frame_count / self.frames_per_second

    def get_roles(self) -> FeatureRoles:
        optional = {
            CONCEPTS: self.high_level and "concepts",
            OBJECTS: self.high_level and self.objects and "ade20k",
            TSM: self.tsm and "tsm",
        }
        return FeatureRoles(
            {VIDEO: "c3d"} | {role: name for role, name in optional.items() if name},
            {SENTENCE: "bert"} | ({VERB_OBJECT: "verb-object"} if self.high_level else {}),
        )
