"""Validation of the shapes that a network returns, which may be a user's."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from vidground.extractors.base import Encoder, VideoEncoder
from vidground.extractors.errors import EncoderError


def validate_rows(encoder: VideoEncoder, rows: object, window_count: int) -> None:
    """Rows beyond a window's `row_count` would silently shift every later row in time."""
    row_count = encoder.get_window().row_count
    expected = (window_count,) if row_count == 1 else (window_count, row_count)
    if not isinstance(rows, Tensor) or rows.shape[:-1] not in (expected, (window_count, row_count)):
        raise EncoderError(
            f"The network of {encoder.name} must return a tensor of shape "
            f"({', '.join(map(str, expected))}, D) for {window_count} windows with "
            f"row_count={row_count}, not {describe_shapes(rows)}."
        )


def validate_text_features(encoder: Encoder, outputs: Any, sentence_count: int) -> None:
    def is_valid(output: object) -> bool:
        match output:
            case (Tensor(ndim=2), Tensor(ndim=1)):
                return True
        return False

    is_sequence = isinstance(outputs, Sequence)
    if not (is_sequence and len(outputs) == sentence_count and all(map(is_valid, outputs))):
        raise EncoderError(
            f"The network of {encoder.name} must return a list of {sentence_count} pairs of "
            "tensors, tokens (L, D) and a pooled vector (D,), not "
            f"{describe_shapes(outputs[:2] if is_sequence else outputs)}."
        )


def describe_shapes(value: object) -> str:
    if isinstance(value, tuple | list):
        return " and ".join(map(describe_shapes, value)) or "nothing"
    return str(tuple(value.shape)) if isinstance(value, Tensor) else type(value).__name__
