"""The interface of a decoder backend."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from vidground.extractors.sampling import Window
from vidground.pipeline.decoding.frames import DecodedFrame
from vidground.pipeline.decoding.probe import Probe


@dataclass(frozen=True)
class DecodeRequest:
    """Decode `probe.segment`, or the whole video in one sequential pass if that is None."""

    path: Path
    frame_rate: float | None  # of an image sequence
    probe: Probe
    backend: str
    windows: tuple[Window, ...] = ()  # a backend may omit the frames that none of these samples
    prefer_yuv: bool = False
    thread_count: int = 1
    device_index: int = 0


class Backend(Protocol):
    """A module of this package."""

    def get_unsupported_reason(self, probe: Probe, is_explicit: bool) -> str | None:
        """Why it must not decode this video. `is_explicit` if the user named this backend."""

    def iter_frames(self, request: DecodeRequest) -> Iterator[DecodedFrame]:
        """Frames in display order."""
