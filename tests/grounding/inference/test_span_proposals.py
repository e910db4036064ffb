import numpy as np
import pytest

from vidground.grounding.evaluation.metrics import compute_iou
from vidground.grounding.inference.span_proposals import (
    normalize_vectors,
    rank_spans,
    smooth_features,
)
from vidground.storage.records import get_row_spans

WIDTH = 64


def generate_scenes(lengths, seed=0, shared_weight=0.0, fade_rows=1):
    """Return noisy rows of scenes with these `lengths`, and a weakly similar query per scene."""
    rng = np.random.default_rng(seed)
    shared, *scenes = np.linalg.qr(rng.standard_normal((WIDTH, len(lengths) + 1)))[0].T
    rows = np.repeat(scenes, lengths, axis=0)
    padded = np.pad(rows, ((fade_rows // 2,) * 2, (0, 0)), "edge")
    rows = np.lib.stride_tricks.sliding_window_view(padded, fade_rows, axis=0).mean(axis=-1)
    rows = rows + shared_weight * shared + 0.03 * rng.standard_normal(rows.shape)
    return rows.astype(np.float32), 0.12 * np.array(scenes, np.float32)


def rank_rows(rows, sentence, count=5):
    rows = smooth_features(rows)
    return rank_spans(rows, rows @ sentence, get_row_spans(len(rows), 1, len(rows)), count)


@pytest.mark.parametrize(
    "lengths", [(5, 4, 6), (3, 3), (2000, 3, 1500), (700, 900, 600, 30), (10, 60, 10), (9, 3, 9)]
)
@pytest.mark.parametrize("shared_weight", [0, 3])
def test_scenes_of_any_length_are_localized_exactly(lengths, shared_weight):
    rows, sentences = generate_scenes(lengths, shared_weight=shared_weight)
    edges = np.cumsum([0, *lengths])
    for scene, sentence in enumerate(sentences):
        if lengths[scene] < 0.8 * edges[-1]:
            assert rank_rows(rows, sentence).spans_seconds[0].tolist() == [
                *edges[scene : scene + 2]
            ]


@pytest.mark.parametrize("seed", range(5))
def test_scene_between_long_crossfades_is_localized(seed):
    rows, sentences = generate_scenes((40, 30, 50), seed, fade_rows=15)
    assert compute_iou(rank_rows(rows, sentences[1]).spans_seconds[0], (40, 70)) > 0.8


def test_outlier_frame_does_not_outrank_a_scene():
    rows, sentences = generate_scenes((20, 10, 20))
    rows[20:30] += (
        0.6 * generate_scenes((10,), seed=1)[0]
    )  # the scene matches the query only partly
    rows[5] = normalize_vectors(sentences[1])
    assert rank_rows(rows, sentences[1]).spans_seconds[0].tolist() == [20, 30]


def test_repeated_moment_yields_two_spans():
    rows, sentences = generate_scenes((10, 30, 8))
    rows = np.concatenate([rows, rows[:10]])
    assert sorted(rank_rows(rows, sentences[0], 2).spans_seconds.tolist()) == [[0, 10], [48, 58]]


@pytest.mark.parametrize("rows", [np.ones((1, WIDTH)), np.ones((40, WIDTH)), np.zeros((7, WIDTH))])
def test_static_video_yields_one_span(rows):
    ranking = rank_rows(rows.astype(np.float32), np.ones(WIDTH, np.float32) / 8)
    assert ranking.spans_seconds.tolist() == [[0, len(rows)]]
    assert np.isfinite(ranking.scores).all()


@pytest.mark.parametrize("seed", range(30))
def test_random_rows_yield_sorted_disjoint_spans(seed):
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((rng.integers(1, 80), 4), np.float32).cumsum(axis=0)
    sentence = normalize_vectors(rng.standard_normal(4, np.float32))
    ranking = rank_rows(rows, sentence, 8)
    edges = ranking.spans_seconds[ranking.spans_seconds[:, 0].argsort()].ravel()
    assert (np.diff([0, *edges, len(rows)]) >= 0).all() and (np.diff(edges)[::2] > 0).all()
    assert (np.diff(ranking.scores) <= 0).all()
    assert ranking.scores[0] == (smooth_features(rows) @ sentence).max()
    assert np.array_equal(rank_rows(rows, sentence, 1).spans_seconds, ranking.spans_seconds[:1])
