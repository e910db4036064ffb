"""Temporal pooling and concatenation of feature sets."""

import numpy as np

from vidground.grounding.models.pooling import concatenate_sets, make_uniform_spans, pool_rows
from vidground.storage.records import Rows, get_row_spans


def test_downsampling_matches_the_reference_implementation():
    features = np.random.default_rng(0).random((101, 3), np.float32)
    edges = [round(k * 101 / 15) for k in range(16)]
    expected = [features[edges[k] : edges[k + 1]].mean(0) for k in range(15)]
    assert np.allclose(
        pool_rows(Rows(features, get_row_spans(101, 1, 101)), make_uniform_spans(15, 101)), expected
    )


def test_sets_with_different_strides_are_aligned_by_time():
    rng = np.random.default_rng(0)
    for _ in range(50):
        duration, strides = rng.uniform(0.1, 90), rng.uniform(0.2, 6, 2)
        spans = [get_row_spans(int(np.ceil(duration / s)), s, duration) for s in strides]
        timestamp_sets = [Rows(s.mean(1, keepdims=True).astype(np.float32), s) for s in spans]
        target_spans = make_uniform_spans(rng.integers(1, 300), duration)
        errors = concatenate_sets(timestamp_sets, target_spans).features - target_spans.mean(
            1, keepdims=True
        )
        assert (abs(errors) <= strides / 2 + 1e-4).all()
