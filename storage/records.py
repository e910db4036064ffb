"""The store's metadata records and the results of reading it."""

import hashlib
import json
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray

from vidground.storage.schema import Key, from_attributes

FeatureKind = Literal["video", "text"]

TIME_TOLERANCE_SECONDS = 0.001  # mkv and webm round their times to this
DECODING_REVISION_KEY = "decoding_revision"  # in an entry's provenance
_TEXT_TOLERANCE = 0.01  # relative to the norm
UNKNOWN_DIGEST = "unknown"  # of weights that a dry run does not download


def get_row_count(duration_seconds: float, stride_seconds: float) -> int:
    # Rounding keeps 0.3 / 0.1 = 3.0000000000000004 from adding a fourth row.
    stride_count = round((duration_seconds - TIME_TOLERANCE_SECONDS) / stride_seconds, 9)
    return max(1, math.ceil(stride_count))


def get_row_spans(
    count: int, stride_seconds: float, duration_seconds: float
) -> NDArray[np.float64]:
    """Return the start and end seconds of each of `count` rows, (count, 2)."""
    edges = np.minimum(np.arange(count + 1, dtype=np.float64) * stride_seconds, duration_seconds)
    return np.stack([edges[:-1], edges[1:]], axis=1)


@dataclass(frozen=True)
class FeatureSet:
    """One encoder with one choice of settings and weights.

    `weights` (their source) and `details` are descriptive and are not hashed into `id`.
    """

    name: Annotated[str, Key("name")]
    kind: Annotated[FeatureKind, Key("kind")]
    revision: Annotated[int, Key("revision")] = 1
    settings: Annotated[dict[str, Any], Key("settings")] = field(default_factory=dict)
    weights_digest: Annotated[str, Key("weights_digest")] = ""
    dtype: Annotated[str, Key("dtype")] = "float16"
    stride_seconds: Annotated[float | None, Key("stride_seconds")] = None
    untrained: Annotated[bool, Key("untrained")] = False
    weights: Annotated[str | None, Key("weights")] = field(default=None, compare=False)
    details: Annotated[dict[str, Any], Key("details")] = field(default_factory=dict, compare=False)

    @cached_property
    def id(self) -> str:
        identity = [self.name, self.kind, self.revision, self.settings, self.weights_digest]
        text = json.dumps([*identity, self.dtype, self.stride_seconds], sort_keys=True)
        return f"{self.name}-{hashlib.sha256(text.encode()).hexdigest()[:10]}"

    def __hash__(self) -> int:
        return hash(self.id)

    def __str__(self) -> str:
        return self.id + (" (untrained)" if self.untrained else "")

    @property
    def settings_text(self) -> str:
        return ",".join(f"{key}={value}" for key, value in self.settings.items())

    @property
    def is_imported(self) -> bool:
        return bool(self.settings.get("imported"))

    @property
    def origin(self) -> "FeatureSet":
        """The set that first had these features, before any export and import."""
        attributes = self.details.get("origin") if self.is_imported else None
        exported_set = from_attributes(FeatureSet, attributes) if attributes else None
        return exported_set.origin if exported_set else self

    def describe_differences(self, other: "FeatureSet") -> str:
        """Return this set's values that differ, as in `fps=32, not 16; stride=0.5, not 1.0`."""
        if self.is_imported != other.is_imported:
            return "imported, not extracted" if self.is_imported else "extracted, not imported"
        values, other_values = self._get_compared_values(), other._get_compared_values()
        return "; ".join(
            f"{key}={values.get(key)}, not {other_values.get(key)}"
            for key in values | other_values
            if values.get(key) != other_values.get(key)
        )

    def _get_compared_values(self) -> dict[str, Any]:
        return self.settings | {
            "stride": self.stride_seconds,
            "weights": self.weights_digest[:12],
            "dtype": self.dtype,
            "revision": self.revision,
            "kind": self.kind,
        }


@dataclass(frozen=True)
class Entry:
    """One video's committed features in one set. `source_digest` is None if they were imported."""

    video_id: Annotated[str, Key("video_id")]
    array: Annotated[str, Key("array")]
    rows: Annotated[int, Key("rows")]
    width: Annotated[int, Key("width")]
    duration_seconds: Annotated[float, Key("duration_seconds")]
    stride_seconds: Annotated[float, Key("stride_seconds")]
    source_digest: Annotated[str | None, Key("source_digest")]
    provenance: Annotated[dict[str, Any], Key("provenance")]
    # In a `transcript` set only. `Transcript.from_attributes` parses it.
    transcript: Annotated[dict[str, Any] | None, Key("transcript", omit_if_none=True)] = field(
        default=None, repr=False
    )

    @property
    def decoding_revision(self) -> int:
        return self.provenance.get(DECODING_REVISION_KEY, 1)

    @property
    def content_digest(self) -> str:
        """Identifies the source file, or the values of an import. It is part of `array`."""
        return self.array.split("_")[1]

    def has_same_content(self, other: "Entry") -> bool:
        """Whether both hold the same rows, apart from the rounding of different devices."""
        if self.source_digest or other.source_digest:
            return (self.source_digest, self.transcript) == (other.source_digest, other.transcript)
        return (self.array, self.stride_seconds) == (other.array, other.stride_seconds)

    def is_current(self, record: "VideoRecord | None") -> bool:
        """Whether the store serves this entry, given its video's record."""
        if self.source_digest is None or record is None or record.digest is None:
            return True
        return (
            self.source_digest == record.digest
            and self.decoding_revision >= record.min_served_revision
        )

    def is_outdated(self, record: "VideoRecord | None") -> bool:
        """Whether a probe has shown that this entry's decoding revision misread the file."""
        return (
            record is not None
            and self.source_digest is not None
            and self.source_digest == record.digest
            and self.decoding_revision < record.min_decoding_revision
        )


@dataclass(frozen=True)
class VideoRecord:
    """A video file's state at its last extraction, and the failure reason if any.

    `signature` hashes size, timestamps and inode. While it is unchanged, `digest` is reused.
    `failed_path` is set if `failure` is that of other content than `digest`, whose entries stay.

    `min_decoding_revision` is the first revision that decodes the file correctly, according to
    `probe_revision` (0 if never probed). `min_served_revision` is raised to it once any entry has
    been decoded correctly, so that the video's sets are never served on two timelines.
    """

    video_id: Annotated[str, Key("video_id")]
    path: Annotated[str, Key("path")]
    digest: Annotated[str | None, Key("digest")]
    signature: Annotated[str | None, Key("signature")]
    size_bytes: Annotated[int, Key("size_bytes")] = 0
    frame_rate: Annotated[float | None, Key("frame_rate")] = None  # of an image directory
    failure: Annotated[str | None, Key("failure")] = None
    failed_sets: Annotated[list[str], Key("failed_sets")] = field(default_factory=list)
    failed_path: Annotated[str | None, Key("failed_path")] = None
    probe_revision: Annotated[int, Key("probe_revision")] = 0
    min_decoding_revision: Annotated[int, Key("min_decoding_revision")] = 1
    min_served_revision: Annotated[int, Key("min_served_revision")] = 1


@dataclass(frozen=True)
class Rows:
    features: NDArray[np.float32]  # (T, D)
    spans_seconds: NDArray[np.float64]  # (T, 2)


@dataclass(frozen=True)
class TextFeatures:
    tokens: NDArray[np.float32]  # (L, D), without padding
    pooled: NDArray[np.float32]  # (D,)

    def is_close(self, other: "TextFeatures") -> bool:
        """Whether both differ only by rounding, as two half-precision runs of one network do."""
        return all(
            a.shape == b.shape and np.linalg.norm(a - b) <= _TEXT_TOLERANCE * np.linalg.norm(a)
            for a, b in ((self.tokens, other.tokens), (self.pooled, other.pooled))
        )
