"""Classification of transformers configs into model families, each run by one encoder."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vidground.extractors.errors import EncoderError

ADE20K_CLASSES = 150


@dataclass(frozen=True)
class ModelFamily:
    description: str
    encoder_name: str
    matches_config: Callable[[Any], bool]


def has_task_head(config: Any, task: str) -> bool:
    """Whether the checkpoint has the head for a task such as `ImageClassification`."""
    return any(name.endswith(f"For{task}") for name in config.architectures or [])


def supports_task(config: Any, task: str) -> bool:
    """Whether transformers has a class of this architecture for a task such as `MASKED_LM`."""
    from transformers.models.auto import modeling_auto

    return config.model_type in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")


def _encodes_images(config: Any) -> bool:
    is_supported = supports_task(config, "IMAGE") or supports_task(config, "IMAGE_CLASSIFICATION")
    return is_supported and not getattr(config, "is_encoder_decoder", False)


def _encodes_text(config: Any) -> bool:
    is_masked_lm = supports_task(config, "MASKED_LM") and not getattr(
        config, "is_encoder_decoder", False
    )
    return is_masked_lm or supports_task(config, "TEXT_ENCODING")


IMAGE_TEXT = ModelFamily(
    "an image-text model",
    "hf-clip",
    lambda config: supports_task(config, "ZERO_SHOT_IMAGE_CLASSIFICATION"),
)
VIDEO = ModelFamily(
    "a video encoder", "hf-video", lambda config: supports_task(config, "VIDEO_CLASSIFICATION")
)
SEGMENTER = ModelFamily(
    f"a semantic segmenter of ADE20K's {ADE20K_CLASSES} classes",
    "hf-ade20k",
    lambda config: (
        has_task_head(config, "SemanticSegmentation") and config.num_labels == ADE20K_CLASSES
    ),
)
WHISPER = ModelFamily("a Whisper model", "whisper", lambda config: config.model_type == "whisper")
IMAGE = ModelFamily("an image encoder", "hf-image", _encodes_images)
TEXT = ModelFamily("a text encoder", "hf-text", _encodes_text)


def validate_family(config: Any, expected: ModelFamily, origin: object) -> None:
    families = (WHISPER, IMAGE_TEXT, VIDEO, SEGMENTER, IMAGE, TEXT)  # the first match wins
    actual = next((family for family in families if family.matches_config(config)), None)
    if actual is not expected:
        hint = (
            f"It is {actual.description}: use {actual.encoder_name}."
            if actual
            else "Use another model."
        )
        raise EncoderError(f"{origin} ({config.model_type}) is not {expected.description}. {hint}")
