"""Scores by moment length, position, video or annotation field."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from vidground.grounding.evaluation.metrics import Float64Array, average_scores
from vidground.grounding.evaluation.query_scores import QueryScores
from vidground.pipeline.annotations import Query
from vidground.pipeline.annotations.fields import (
    find_field_name,
    get_field_values,
    list_field_names,
)
from vidground.pipeline.errors import InputError

log = logging.getLogger("vidground.evaluation")

Groups = dict[str | None, list[int]]  # query indices by label. None is for a blank field


def group_queries(queries: Sequence[Query], by: str) -> Groups:
    """Return the non-empty groups. `by` is length[:EDGES], position[:EDGES], video or a field."""
    name, has_edges, edges_text = str(by).strip().lower().partition(":")
    field_names = list_field_names(queries)
    field_name = find_field_name(by.removeprefix("field:"), field_names)
    if name in _RANGES or (name == "video" and not has_edges):
        if field_name:
            log.warning("--by %s is built in. For the annotations' field, pass field:%s.", by, by)
        if name == "video":
            return _group_by_labels([[query.video_id] for query in queries])
        compute_values, edges, unit = _RANGES[name]
        return _group_by_range(
            compute_values(queries), _parse_edges(edges_text, by) if has_edges else edges, unit
        )
    if field_name is None:
        raise InputError(
            f"Cannot group by {by!r:.80}. --by (by in Python) takes length, position, video or a "
            f"field of the annotations, which have {', '.join(field_names) or 'none':.400}."
        )
    spellings: dict[str, str] = {}  # values that differ in case take the first one's spelling
    groups = _group_by_labels(
        [
            [spellings.setdefault(v.casefold(), v) for v in get_field_values(query, field_name)]
            for query in queries
        ]
    )
    return dict(sorted(groups.items(), key=lambda item: (item[0] is None, -len(item[1]))))


def score_groups(groups: Groups, query_scores: QueryScores) -> list[dict[str, Any]]:
    """Return each group's label, query count and scores."""
    return [
        {"group": label, "queries": len(indices)}
        | average_scores({key: values[indices] for key, values in query_scores.items()})
        for label, indices in groups.items()
    ]


def _group_by_labels(labels_by_query: Sequence[Sequence[str]]) -> Groups:
    groups: Groups = defaultdict(list)
    for index, labels in enumerate(labels_by_query):
        for label in dict.fromkeys(labels or (None,)):
            groups[label].append(index)
    return groups


def _group_by_range(values: Float64Array, edges: Sequence[float], unit: str) -> Groups:
    """A range includes its lower edge. Rounding makes 16.4 - 6.4 equal to 10."""
    labels = [
        f"under {edges[0]:g}{unit}",
        *(f"{low:g} to {high:g}{unit}" for low, high in pairwise(edges)),
        f"{edges[-1]:g}{unit} or more",
    ]
    range_indices = np.digitize(values.round(6), edges)
    return {
        labels[index]: np.flatnonzero(range_indices == index).tolist()
        for index in np.unique(range_indices)
    }


def _parse_edges(text: str, by: str) -> list[float]:
    try:
        edges = [float(item) for item in text.split(",")]
    except ValueError:
        edges = [math.nan]
    if not all(low < high for low, high in pairwise([0, *edges, math.inf])):
        raise InputError(
            f"Invalid edges in {by!r:.80}. Write increasing positive numbers, as in length:5,10,20."
        )
    return edges


def _get_longest_spans(queries: Sequence[Query]) -> Float64Array:
    return np.array([max(query.spans_seconds, key=lambda s: s[1] - s[0]) for query in queries])


def _compute_lengths(queries: Sequence[Query]) -> Float64Array:
    return np.diff(_get_longest_spans(queries))[:, 0]


def _compute_positions(queries: Sequence[Query]) -> Float64Array:
    """Return the center of each query's span, as a percentage of its video's duration."""
    last_ends: dict[str, float] = defaultdict(float)
    for query in queries:
        if not query.duration_seconds:
            ends = (end for _, end in query.spans_seconds)
            last_ends[query.video_id] = max(last_ends[query.video_id], *ends)
    if last_ends:
        log.warning(
            "Videos without an annotated duration, whose positions are relative to the end of "
            "their last span: %d",
            len(last_ends),
        )
    durations = [query.duration_seconds or last_ends[query.video_id] for query in queries]
    return 100 * _get_longest_spans(queries).mean(axis=1) / durations


# The function that computes each query's value, the default edges and the unit.
_RANGES = {
    "length": (_compute_lengths, (10.0, 30.0, 60.0), " s"),
    "position": (_compute_positions, (20.0, 40.0, 60.0, 80.0), "%"),
}
