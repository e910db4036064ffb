"""Search results, and their export as video clips."""

import filecmp
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from vidground.pipeline.errors import InputError
from vidground.pipeline.videos.transcoding import CLIP, Transcoder, open_transcoder
from vidground.storage.layout.nodes import get_node_name
from vidground.storage.records import FeatureSet, VideoRecord

MAX_ID_BYTES = 200  # with the timestamps, a file name stays within 255 bytes

Modality = Literal["visual", "speech"]


@dataclass(frozen=True)
class Moment:
    video_id: str
    start_seconds: float
    end_seconds: float
    score: float
    record: VideoRecord | None = field(default=None, repr=False, compare=False)
    matched: tuple[Modality, ...] = ("visual",)
    quote: str | None = None  # the words said, if speech matched

    @property
    def path(self) -> str | None:
        """The video's file. Imported features have none."""
        return self.record.path if self.record else None


@dataclass(frozen=True)
class ScoreCurve:
    """A sentence's score over time. Value i starts at i * `step_seconds`."""

    name: Literal["cosine", "score"]
    values: NDArray[np.float32]  # (T,)
    step_seconds: float


@dataclass(frozen=True)
class Coverage:
    """How many of a store's videos a search reads, and from which sets."""

    searched_count: int
    stored_count: int
    feature_sets: list[FeatureSet]


def widen_span(
    start_seconds: float, end_seconds: float, min_seconds: float, duration_seconds: float
) -> tuple[float, float]:
    """Clip a span to its video, and extend it to `min_seconds` so that it can be played."""
    end_seconds = min(max(end_seconds, max(start_seconds, 0) + min_seconds), duration_seconds)
    return float(max(min(start_seconds, end_seconds - min_seconds), 0)), float(end_seconds)


def cut_clips(moments: Iterable[Moment], folder: str | os.PathLike[str]) -> list[Path]:
    """Write each moment to `folder` as an H.264 `ID_START-END.mp4`. No other file is replaced."""
    output_directory = Path(folder).expanduser()
    transcoders: dict[str, Transcoder] = {}
    clips = []
    for moment in moments:
        if moment.record is None:
            raise InputError(f"Cannot cut {moment.video_id!r}: the store records no file for it.")
        if moment.record.path not in transcoders:
            transcoders[moment.record.path] = open_transcoder(moment.record)
        name = get_node_name(moment.video_id).encode()[:MAX_ID_BYTES].decode(errors="ignore")
        stem = f"{name}_{moment.start_seconds:.2f}-{moment.end_seconds:.2f}"
        try:
            output_directory.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=".", dir=output_directory) as temporary_directory:
                clip = Path(temporary_directory, "clip")
                transcoders[moment.record.path].write(
                    moment.start_seconds, moment.end_seconds, CLIP, clip
                )
                clips.append(clip.replace(_find_output_path(clip, output_directory, stem)))
        except OSError as error:
            raise InputError(f"Cannot write clips to {folder}: {error.strerror}.") from error
    return clips


def _find_output_path(clip: Path, directory: Path, stem: str) -> Path:
    paths = (directory / f"{stem}{f'_{n}' if n > 1 else ''}.mp4" for n in count(1))
    return next(
        path
        for path in paths
        if not os.path.lexists(path) or (path.is_file() and filecmp.cmp(clip, path, shallow=False))
    )
