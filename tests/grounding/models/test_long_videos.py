"""The paths that keep sliding windows linear in the duration equal the exhaustive ones."""

import numpy as np
import pytest

from vidground.grounding.evaluation.metrics import compute_iou
from vidground.grounding.inference.grounder import load_run
from vidground.grounding.models.base import LabeledVideo
from vidground.grounding.models.pooling import pool_rows
from vidground.grounding.models.registry import resolve_settings
from vidground.grounding.models.sliding_window import model, proposals
from vidground.grounding.models.sliding_window.actionness import label_windows
from vidground.pipeline.annotations import Query
from vidground.storage.records import Rows, get_row_spans


@pytest.mark.parametrize("seed", range(10))
def test_indexed_windows_equal_an_exhaustive_search(seed):
    rng, settings = np.random.default_rng(seed), resolve_settings("mml")
    duration = rng.uniform(1, 300)
    windows = proposals.generate_sliding_windows(duration, (64, 512), settings)
    starts = np.append(rng.uniform(0, duration, 5), duration - 0.01)
    spans = np.stack([starts, np.minimum(starts + rng.exponential(5, 6), duration)], 1)
    for span in spans:
        np.testing.assert_array_equal(
            proposals.WindowIndex(windows).select_positives(span, 0.5, 0.15),
            proposals.select_positive_windows(windows, span, 0.5, 0.15),
        )
    query = Query("1", "a", "door", tuple(map(tuple, spans)), duration)
    np.testing.assert_array_equal(
        label_windows(LabeledVideo("a", duration, (query,)), windows).backgrounds,
        windows[compute_iou(windows[:, None], spans).max(1) == 0],
    )


def test_pooled_span_is_independent_of_the_other_spans():
    rng = np.random.default_rng(0)
    rows = Rows(rng.random((20, 2), np.float32), get_row_spans(20, 1.5, 29))
    spans = np.vstack([[-5, 40], np.sort(rng.integers(-4, 140, (500, 2)) / 4)])
    np.testing.assert_array_equal(
        np.vstack([pool_rows(rows, span[None]) for span in spans]), pool_rows(rows, spans)
    )


@pytest.mark.usefixtures("no_plots")
def test_windows_are_scored_in_bounded_batches(dataset, tmp_path, monkeypatch):
    run = load_run(dataset.train("mml", tmp_path).run, "cpu")
    [expected] = run.open(dataset.store).rank("val0", ["door"])
    monkeypatch.setattr(model, "WINDOW_BATCH_SIZE", 4)
    batch_sizes = []
    run.model.units[0].register_forward_hook(lambda _, args, __: batch_sizes.append(len(args[0])))
    [actual] = run.open(dataset.store).rank("val0", ["door"])
    assert max(batch_sizes) == 4
    np.testing.assert_allclose(actual.spans_seconds, expected.spans_seconds, atol=1e-4)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-5)
