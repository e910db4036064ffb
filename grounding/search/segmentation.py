"""A video's steps, as non-overlapping labelled spans."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from vidground.grounding.evaluation.metrics import Ranking
from vidground.grounding.search.alignment import align_steps, select_segments
from vidground.grounding.search.queries import parse_sentence
from vidground.grounding.search.retrieval import Retriever
from vidground.pipeline.errors import InputError
from vidground.storage.backends.base import PathLike

if TYPE_CHECKING:
    from vidground.grounding.inference.grounder import Run

log = logging.getLogger("vidground.search")

Steps = PathLike | Iterable[str]

ORDERED_CANDIDATE_COUNT = 32  # for each label
UNORDERED_CANDIDATE_COUNT = 8
MAX_ORDERED_STEPS = 500  # the alignment takes quadratic time
MAX_STEPS_FILE_BYTES = 1 << 20

_LIST_MARKER = re.compile(r"^(?:[-*\u2022]|\d{1,3}[.)])\s+")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19\x1b]")


@dataclass(frozen=True)
class Segment:
    label: str
    start_seconds: float
    end_seconds: float
    score: float  # 0 for an ordered step that was placed only by its neighbors


def read_steps(path: PathLike) -> list[str]:
    """Read a UTF-8 file with one step on each line. Blank lines and list markers are dropped."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_STEPS_FILE_BYTES + 1)
        if len(data) > MAX_STEPS_FILE_BYTES:
            raise InputError(f"{path} exceeds the 1 MiB limit of a file of steps.")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read the steps in {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if _CONTROL_CHARACTER.search(text):
        raise InputError(f"{path} has control characters. Save it as UTF-8 text.")
    if re.fullmatch(r'\s*(\[\s*["{\[].*\]|\{\s*".*\})\s*', text, re.DOTALL):
        raise InputError(f"{path} is JSON. A file of steps is plain text, with one on each line.")
    lines = (" ".join(line.split()) for line in text.rstrip("\x1a").splitlines())
    return [_LIST_MARKER.sub("", line) for line in lines if line]


def select_labels(
    steps: Steps | None, run: "Run | None", ordered: bool, training_sentences: bool
) -> list[str]:
    """Return the labels for `SearchedVideo.segment`. Only ordered ones may repeat."""
    if ordered and (steps is None or training_sentences):
        raise InputError("--ordered aligns the sequence in --steps, and takes no other labels.")
    labels = []
    if steps is not None:
        sentences = read_steps(steps) if isinstance(steps, str | os.PathLike) else steps
        if not (labels := [parse_sentence(sentence) for sentence in sentences]):
            raise InputError("The list of steps is empty. Write one step on each line.")
    if steps is None or training_sentences:
        if run is None:
            raise InputError("Pass the labels with --steps, or a --run for its training sentences.")
        if not run.training_sentences:
            raise InputError(
                f"{run.path} does not record its training sentences. Repeat its `vidground train` "
                "command to add them, or pass the labels with --steps."
            )
        labels += run.training_sentences
    if ordered and len(labels) > MAX_ORDERED_STEPS:
        raise InputError(f"--ordered takes up to {MAX_ORDERED_STEPS} steps, not {len(labels)}.")
    return labels if ordered else list(dict.fromkeys(labels))


def find_segments(
    retrievers: Sequence[Retriever], video_id: str, labels: Sequence[str], ordered: bool
) -> list[Segment]:
    """Use the retriever whose best matches of the labels have the highest calibrated scores."""
    candidate_count = ORDERED_CANDIDATE_COUNT if ordered else UNORDERED_CANDIDATE_COUNT
    candidates = {r: r.find_in_video(video_id, labels, candidate_count) for r in retrievers}
    retriever = max(
        retrievers,
        key=lambda r: sum(
            r.calibrate_score(best.score) for best, *_ in filter(None, candidates[r])
        ),
    )
    if len(retrievers) > 1:
        log.info("The steps match %s best. Use --in to choose.", retriever.feature_sets[0].name)
    rankings = [
        Ranking(
            np.array([(moment.start_seconds, moment.end_seconds) for moment in moments]),
            np.array([moment.score for moment in moments]),
        )
        for moments in candidates[retriever]
    ]
    select_spans = align_steps if ordered else select_segments
    columns = select_spans(rankings, retriever.get_duration_seconds(video_id))
    segments = [
        Segment(labels[index], start, end, score)
        for index, (start, end), score in zip(*(c.tolist() for c in columns), strict=True)
    ]
    if unmatched := [repr(segment.label) for segment in segments if segment.score == 0]:
        log.warning("These steps match nothing, so each fills a gap: %s.", ", ".join(unmatched))
    return segments
