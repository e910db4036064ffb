"""One ranking from those of pictures and speech."""

from collections.abc import Mapping
from dataclasses import replace
from typing import get_args

from vidground.grounding.evaluation.metrics import compute_iou
from vidground.grounding.search.moments import Modality, Moment
from vidground.grounding.search.retrieval import Retriever
from vidground.pipeline.errors import InputError

MIN_SAME_MOMENT_IOU = 0.3


def validate_modality(within: object) -> None:
    if within not in (None, *get_args(Modality)):
        raise InputError(f"Cannot search in {within!r}. Use {' or '.join(get_args(Modality))}.")


def merge_rankings(rankings: Mapping[Retriever, list[Moment]], count: int) -> list[Moment]:
    """Merge by calibrated score. A single ranking is returned unchanged.

    A visual and a speech match that overlap become one, with the better one's span and score.
    """
    if len(rankings) == 1:
        return next(iter(rankings.values()))
    candidates = [
        replace(moment, score=retriever.calibrate_score(moment.score))
        for retriever, moments in rankings.items()
        for moment in moments
    ]
    merged: list[Moment] = []
    indices_by_video: dict[str, list[int]] = {}
    for candidate in sorted(candidates, key=lambda moment: -moment.score):
        video_indices = indices_by_video.setdefault(candidate.video_id, [])
        index = next((i for i in video_indices if _is_same_moment(merged[i], candidate)), None)
        if index is None:
            video_indices.append(len(merged))
            merged.append(candidate)
        else:
            quote = merged[index].quote or candidate.quote
            merged[index] = replace(merged[index], matched=get_args(Modality), quote=quote)
    return merged[:count]


def _is_same_moment(better: Moment, other: Moment) -> bool:
    """`other` must score over half as much, or every moment would seem to match both ways."""
    spans = [(moment.start_seconds, moment.end_seconds) for moment in (better, other)]
    return (
        other.matched[0] not in better.matched
        and other.score > better.score / 2
        and bool(compute_iou(*spans) >= MIN_SAME_MOMENT_IOU)
    )
