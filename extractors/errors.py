"""Encoder errors, and the formatting of settings validation errors."""

from typing import TYPE_CHECKING

from vidground._core.errors import VidgroundError

if TYPE_CHECKING:
    from pydantic import ValidationError


class EncoderError(VidgroundError):
    """An encoder cannot run as requested. The message states the reason and the fix."""


class WeightsError(EncoderError):
    """Weights are unavailable, unreadable or incompatible with their network."""


def describe_first_error(error: "ValidationError") -> tuple[str, str]:
    """The first error as ("key=value", reason). A cross-field error gives "these settings"."""
    details = error.errors()[0]
    setting = f"{details['loc'][0]}={details['input']}" if details["loc"] else "these settings"
    return setting, details["msg"].removeprefix("Value error, ")
