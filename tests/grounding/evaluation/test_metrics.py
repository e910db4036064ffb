"""Non-maximum suppression and recall."""

import numpy as np
import pytest

from vidground.grounding.evaluation.metrics import apply_nms, compute_iou, compute_recall


def test_nms_matches_the_reference_greedy_loop():
    rng = np.random.default_rng(0)
    for size in (1, 2, 7, 60):
        spans, scores = np.sort(rng.integers(0, 20, (3, size, 2))), rng.random((3, size))
        for row_spans, row, ranking in zip(
            spans, scores, apply_nms(spans, scores, 0.4, 5), strict=True
        ):
            kept = []
            for index in np.argsort(-row):
                if all(compute_iou(row_spans[index], row_spans[other]) <= 0.4 for other in kept):
                    kept.append(index)
            assert np.array_equal(ranking.spans_seconds, row_spans[kept[:5]])
            assert np.array_equal(ranking.scores, row[kept[:5]])


def test_recall_handles_threshold_ties_multiple_spans_and_missing_predictions():
    miss = (50, 60)
    predicted = [[(0, 5)], [miss] * 4 + [(20, 30)], [], [miss] * 5 + [(0, 10)], [(10, 0)]]
    scores = compute_recall(
        predicted, [[(0, 10)], [(0, 10), (20, 30)], [(0, 10)], [(0, 10)], [(0, 10)]]
    )
    assert list(scores.values()) == pytest.approx([20, 20, 0, 40, 40, 20, 10])


@pytest.mark.parametrize(("max_iou", "sigma", "voting_iou"), [(1, 0.9, 0.8), (0.5, 1e-4, 0)])
def test_soft_nms_and_voting_equal_a_plain_loop(max_iou, sigma, voting_iou):
    rng = np.random.default_rng(0)
    spans, scores = np.sort(rng.random((3, 40, 2))), rng.random((3, 40))
    rankings = apply_nms(spans, scores, max_iou, 5, sigma, voting_iou)
    for candidates, original, ranking in zip(spans, scores, rankings, strict=True):
        remaining = dict(enumerate(original))
        assert len(ranking.scores) == 5
        for span, score in zip(ranking.spans_seconds, ranking.scores, strict=True):
            best = max(remaining, key=remaining.get)
            ious = compute_iou(candidates, candidates[best])
            weights = original * (ious >= (voting_iou or 1))
            assert score == pytest.approx(remaining.pop(best))
            np.testing.assert_allclose(span, np.average(candidates, 0, weights))
            remaining = {
                index: value * np.exp(-(ious[index] ** 2) / sigma)
                for index, value in remaining.items()
                if ious[index] <= max_iou
            }


def test_voting_keeps_an_empty_span_with_a_score_of_zero():
    [ranking] = apply_nms([[2, 2], [3, 5]], [[0, 0]], 1, 5, 0.9, 0.95)
    np.testing.assert_allclose(ranking.spans_seconds, [[2, 2], [3, 5]])
