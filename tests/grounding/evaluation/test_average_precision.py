"""mAP, compared with a literal implementation of its definition."""

import math
import random
from statistics import fmean

import pytest

from vidground.grounding.evaluation.evaluator import evaluate
from vidground.grounding.evaluation.prediction_files import Prediction
from vidground.pipeline.annotations import Annotations, Query

THRESHOLDS = [0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95]


def compute_reference_iou(first, second):
    intersection = max(0, min(first[1], second[1]) - max(first[0], second[0]))
    return intersection and intersection / (
        first[1] - first[0] + second[1] - second[0] - intersection
    )


def compute_reference_ap(prediction, true_spans, duration_seconds, threshold):
    spans, scores = prediction.spans_seconds[:10], prediction.scores[:10]
    if scores and not any(map(math.isnan, scores)):
        spans = [span for _, span in sorted(zip(scores, spans, strict=True), key=lambda p: -p[0])]
    unmatched, precisions, recalls = dict(enumerate(true_spans)), [], [0]
    for rank, span in enumerate(spans, 1):
        clipped = [min(max(time, 0), duration_seconds or math.inf) for time in span]
        overlaps = [(compute_reference_iou(clipped, s), index) for index, s in unmatched.items()]
        if overlaps and max(overlaps)[0] >= threshold:
            del unmatched[max(overlaps)[1]]
        true_positive_count = len(true_spans) - len(unmatched)
        precisions.append(true_positive_count / rank)
        recalls.append(true_positive_count / len(true_spans))
    return sum((recalls[i + 1] - recalls[i]) * max(precisions[i:]) for i in range(len(spans)))


def compute_reference_map(predictions, queries, thresholds, min_seconds=0, max_seconds=math.inf):
    by_id, values = {prediction.query_id: prediction for prediction in predictions}, []
    for query in queries:
        prediction = by_id.get(query.query_id, Prediction(query.query_id, ()))
        if spans := [s for s in query.spans_seconds if min_seconds < s[1] - s[0] <= max_seconds]:
            values += [
                compute_reference_ap(prediction, spans, query.duration_seconds, threshold)
                for threshold in thresholds
            ]
    return 100 * fmean(values) if values else None


def generate_case(generator, query_id):
    """Return a query and its prediction. Coarse grids make tied IoUs and scores frequent."""
    starts = generator.choices(range(0, 20, 5), k=generator.choice([1, 2, 4, 12]))
    true_spans = tuple((s, s + generator.choice([5, 10, 15, 20, 30, 35, 200])) for s in starts)
    duration_seconds = generator.choice([None, max(end for _, end in true_spans)])
    spans = tuple(
        (start + generator.choice([-5, 0, 0, 5]), end + generator.choice([-10, -5, 0, 0, 1, 5]))
        for start, end in generator.choices(true_spans, k=generator.choice([0, 1, 3, 10, 14]))
    )
    score_values = generator.choice([[], [1], [0, 0.5, 1], [-math.inf, 0, 1], [0, 1, 2, math.nan]])
    scores = tuple(generator.choices(score_values, k=len(spans))) if score_values else ()
    query = Query(query_id, "a", query_id, true_spans, duration_seconds)
    return query, Prediction(query_id, spans, scores)


@pytest.mark.parametrize("seed", range(40))
def test_map_equals_the_reference_implementation(seed):
    generator = random.Random(seed)
    cases = [generate_case(generator, str(index)) for index in range(1 + seed)]
    queries, predictions = zip(*cases, strict=True)
    predictions = generator.sample(predictions, math.ceil(0.8 * len(predictions)))
    expected = {
        "mAP": compute_reference_map(predictions, queries, THRESHOLDS),
        "mAP@0.5": compute_reference_map(predictions, queries, [0.5]),
        "mAP@0.75": compute_reference_map(predictions, queries, [0.75]),
        "mAP_short": compute_reference_map(predictions, queries, THRESHOLDS, 0, 10),
        "mAP_middle": compute_reference_map(predictions, queries, THRESHOLDS, 10, 30),
        "mAP_long": compute_reference_map(predictions, queries, THRESHOLDS, 30),
    }
    result = evaluate(predictions, Annotations(queries))
    assert {key: result[key] for key in expected} == pytest.approx(expected)


def test_duplicate_span_is_a_false_positive_and_precision_is_interpolated():
    query = Query("1", "a", "one", ((0, 10), (20, 30), (40, 50), (60, 100)), 100)
    prediction = Prediction("1", ((0, 10), (0, 10), (20, 30), (40, 50)))
    result = evaluate([prediction], Annotations((query,)))
    assert result["mAP"] == pytest.approx(100 * (1 + 3 / 4 + 3 / 4) / 4)
    assert result["mAP_short"] == pytest.approx(100 * (1 + 3 / 4 + 3 / 4) / 3)
    assert (result["mAP_middle"], result["mAP_long"]) == (None, 0)
