"""The `segment` entry point, and its output as WebVTT chapters."""

import html
from collections.abc import Iterable
from typing import TYPE_CHECKING

from vidground.grounding.evaluation.outputs import OutputType
from vidground.grounding.search.moments import Modality
from vidground.grounding.search.searcher import Search
from vidground.grounding.search.segmentation import Segment, Steps, select_labels
from vidground.pipeline.videos.sidecars import CHAPTERS_HEADER
from vidground.storage.backends.base import PathLike
from vidground.storage.store import Selector, StoreLike

if TYPE_CHECKING:
    from vidground.grounding.inference.grounder import Run

# The header distinguishes the file from subtitles, which are never replaced.
CHAPTERS_OUTPUT = OutputType(
    "vidground segment", lambda data: data.startswith(CHAPTERS_HEADER.encode())
)


def segment(
    video: PathLike,
    *,
    store: StoreLike | None = None,
    run: "Run | PathLike | None" = None,
    steps: Steps | None = None,
    ordered: bool = False,
    training_sentences: bool = False,
    out: PathLike | None = None,
    within: Modality | None = None,
    video_features: Selector | None = None,
    frame_rate: float | None = None,
    device: str = "auto",
) -> list[Segment]:
    """`SearchedVideo.segment` for an id or a file. `out` receives the spans as WebVTT chapters."""
    if out is not None:
        CHAPTERS_OUTPUT.validate_path(out)
    search = Search(store, run=run, features=video_features, device=device)
    # The labels are validated before any extraction.
    labels = select_labels(steps, search.run, ordered, training_sentences)
    if within is None and run is not None:
        within = "visual"
    segments = search.video(video, frame_rate, within).segment(labels, ordered=ordered)
    if out is not None:
        write_chapters(segments, out)
    return segments


def write_chapters(segments: Iterable[Segment], path: PathLike) -> None:
    """Write a WebVTT file. An existing file is replaced only if this function wrote it."""
    cues = [
        f"\n{number}\n{_format_time(segment.start_seconds)} --> {_format_time(segment.end_seconds)}"
        f"\n{html.escape(' '.join(segment.label.split()), quote=False)}\n"
        for number, segment in enumerate(segments, 1)
    ]
    CHAPTERS_OUTPUT.write_file(path, "".join([CHAPTERS_HEADER, "\n", *cues]).encode())


def _format_time(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
