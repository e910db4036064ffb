"""Timed text. It is an attribute of an entry, so it is committed together with the entry's rows."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from vidground.storage.errors import DamagedEntryError

TRANSCRIPT_SET_NAME = "transcript"

# "none": the video has neither subtitles nor audio.
TranscriptSource = Literal["sidecar", "track", "whisper", "none"]


@dataclass(frozen=True)
class Cue:
    """`text` is plain text on one line. The times are on the timeline of the video's rows."""

    start_seconds: float
    end_seconds: float
    text: str


@dataclass(frozen=True)
class Transcript:
    """A video's cues, sorted by start time. Those of subtitles may overlap.

    `sidecar_digest` identifies the subtitle file that was read, so that a change is detected.
    """

    cues: tuple[Cue, ...]
    source: TranscriptSource
    language: str | None = None
    sidecar_digest: str | None = None

    @property
    def text(self) -> str:
        return " ".join(cue.text for cue in self.cues)

    def to_attributes(self) -> dict[str, Any]:
        cues = [[cue.start_seconds, cue.end_seconds, cue.text] for cue in self.cues]
        return {
            "source": self.source,
            "language": self.language,
            "sidecar_digest": self.sidecar_digest,
            "checksum": _compute_checksum(cues),
            "cues": cues,
        }

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any] | None, video_id: str) -> "Transcript":
        """Parse `Entry.transcript`. Raises DamagedEntryError if it is missing or altered."""
        try:
            if attributes and attributes["checksum"] == _compute_checksum(attributes["cues"]):
                return cls(
                    tuple(Cue(*cue) for cue in attributes["cues"]),
                    attributes["source"],
                    attributes["language"],
                    attributes["sidecar_digest"],
                )
        except (KeyError, TypeError):
            pass
        raise DamagedEntryError(
            f"The transcript of video {video_id!r} is missing or fails its checksum.",
            "Run `vidground verify --repair`, then extract again.",
        )


def _compute_checksum(cues: object) -> str:
    return hashlib.sha256(json.dumps(cues).encode()).hexdigest()[:16]
