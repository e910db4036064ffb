"""Splits of videos whose stored duration differs from the annotated one."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.synthetic_dataset import COARSE, I3D
from vidground.grounding.data.feature_cache import VideoIndex
from vidground.grounding.data.splits import make_splits
from vidground.pipeline.annotations import Query
from vidground.storage.store import open_store


@pytest.fixture
def truncated_store(tmp_path):
    """Two videos of 40 s, of which COARSE covers half."""
    store = open_store(tmp_path / "store", create=True)
    for feature_set, row_count, seconds in ((I3D, 40, 40), (COARSE, 8, 20)):
        store.add_feature_set(feature_set)
        for video_id in "ab":
            store.write(feature_set, video_id, np.ones((row_count, 2)), duration_seconds=seconds)
    return store


QUERIES = [
    Query(f"{video_id}{start}", video_id, "door", ((start, start + 10),), 40)
    for video_id in "ab"
    for start in (0, 15, 30)
]


@pytest.mark.parametrize("duration", [40, None])
def test_duration_mismatch_is_reported_per_feature_set(truncated_store, caplog, duration):
    queries = [replace(query, duration_seconds=duration) for query in QUERIES]
    make_splits(VideoIndex(truncated_store, {"video": [I3D, COARSE]}), queries, [], 0)
    [warning] = caplog.messages
    assert f"unexpected length in {COARSE} (2): a (20 s, but 40 s" in warning


def test_held_out_queries_are_not_clipped_to_the_stored_duration(truncated_store, caplog):
    splits = make_splits(VideoIndex(truncated_store, {"video": [COARSE]}), QUERIES, [], 0)
    assert splits.validation in (QUERIES[:3], QUERIES[3:])
    assert [query.spans_seconds for query in splits.training_queries] == [((0, 10),), ((15, 20),)]
    assert "count as misses: 1" in caplog.text
    assert "are excluded: 1" in caplog.text


def test_overlap_is_found_on_stored_ids(truncated_store, caplog):
    val = [replace(QUERIES[0], video_id="a.mp4")]
    make_splits(VideoIndex(truncated_store, {"video": [I3D]}), QUERIES, val, 0)
    assert "both training and validation (1) inflate the scores: a" in caplog.text


@pytest.mark.parametrize("seed", range(6))
def test_aliases_of_a_video_are_held_out_together(truncated_store, seed):
    queries = QUERIES + [replace(query, video_id=f"{query.video_id}.mp4") for query in QUERIES]
    splits = make_splits(VideoIndex(truncated_store, {"video": [I3D]}), queries, [], seed)
    held_out_ids = {query.video_id for query in splits.validation}
    assert held_out_ids in ({"a", "a.mp4"}, {"b", "b.mp4"})
