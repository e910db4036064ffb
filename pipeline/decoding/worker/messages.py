"""The pickled messages between a decoder process and its client.

The client sends a request, and `None` each time that it releases a shared memory slot. The
process answers with events, the last of which is a `Result` or a `VideoError`. The
events of an `AudioRequest` are arrays of samples.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vidground.pipeline.decoding.audio import AudioRequest
from vidground.pipeline.decoding.backends.base import DecodeRequest
from vidground.pipeline.decoding.frames import PixelLayout, Pixels
from vidground.pipeline.decoding.subtitles import SubtitleRequest
from vidground.pipeline.decoding.timeline import FrameTimes


@dataclass(frozen=True)
class ProbeRequest:
    """Its result is a `Probe`, or with `header_only` the duration in seconds."""

    path: Path
    frame_rate: float | None
    header_only: bool = False


type Request = ProbeRequest | DecodeRequest | AudioRequest | SubtitleRequest


@dataclass(frozen=True)
class FrameBatch:
    """Required frames of one layout. `pixels` is (frames, bytes), or None while in a slot."""

    layout: PixelLayout
    times: FrameTimes
    slot_index: int | None
    pixels: Pixels | None


@dataclass(frozen=True)
class DecodeProgress:
    position_seconds: float


@dataclass(frozen=True)
class Result:
    value: Any = None
