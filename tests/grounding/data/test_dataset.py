"""`GroundingDataset` and `collate_batch`, against plain reads of the store."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import vidground
from tests.support.synthetic_dataset import COARSE, I3D, TEXT_SET, WIDTH


def create_dataset(dataset, annotations=None, **options):
    annotations = annotations or dataset.val_file
    return vidground.GroundingDataset(
        dataset.store,
        annotations,
        video_features=["coarse", "i3d"],
        text_features="distilbert",
        **options,
    )


def assert_batches_equal(actual, expected):
    for name, value in vars(expected).items():
        assert np.array_equal(getattr(actual, name), value), name


def test_batch_has_each_querys_rows_joined_by_time(dataset):
    items, queries = create_dataset(dataset), vidground.read_annotations(dataset.val_file).queries
    batch = vidground.collate_batch(list(items))
    assert (items.video_width, items.text_width) == (2 * WIDTH, WIDTH)
    assert batch.query_ids == [query.query_id for query in queries]
    for index, query in enumerate(queries):
        fine, coarse = (dataset.store.read(s, query.video_id) for s in (I3D, COARSE))
        coarse_indices = (fine.spans_seconds.mean(1) // COARSE.stride_seconds).astype(int)
        # A short last row of COARSE has its midpoint in the last fine row, and is pooled there.
        coarse_indices[-1] = len(coarse.features) - 1
        [text] = dataset.store.read_text(TEXT_SET, [query.sentence])
        for values, mask, expected in [
            (
                batch.video_features,
                batch.video_mask,
                np.hstack([coarse.features[coarse_indices], fine.features]),
            ),
            (batch.row_spans_seconds, batch.video_mask, fine.spans_seconds),
            (batch.token_features, batch.token_mask, text.tokens),
            (batch.spans_seconds, batch.span_mask, query.spans_seconds),
        ]:
            assert np.array_equal(values[index][mask[index]], np.float32(expected))
            assert not values[~mask].any()
        assert np.array_equal(batch.sentence_features[index], text.pooled)
    assert not batch.video_mask.all()


def test_clips_are_means_of_equal_parts(dataset):
    item = create_dataset(dataset, clips=3)[0]
    rows = dataset.store.read(I3D, item.video_id)
    clip_indices = rows.spans_seconds.mean(1) * 3 // item.duration_seconds
    expected = [rows.features[clip_indices == index].mean(0) for index in range(3)]
    assert np.allclose(item.video_features[:, WIDTH:], expected, atol=1e-6)
    assert item.row_spans_seconds[:, 1] == pytest.approx(
        np.arange(1, 4) * item.duration_seconds / 3
    )
    with pytest.raises(ValueError, match="read-only"):
        item.video_features[0] = 0
    with pytest.raises(vidground.InputError, match="clips must be"):
        create_dataset(dataset, clips=0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("start_method", ["fork", "forkserver"])  # spawn pickles as forkserver does
def test_workers_and_a_partial_cache_give_the_same_batches(dataset, start_method, monkeypatch):
    # A forked worker then shares the video features, and pickles the other tensors.
    monkeypatch.setattr("vidground.grounding.models.batch.MIN_SHARED_ELEMENTS", 1000)
    options = {"batch_size": 8, "collate_fn": vidground.collate_batch}
    expected = DataLoader(create_dataset(dataset), **options)
    items = create_dataset(dataset, cache_gigabytes=6e-6)
    assert 0 < len(items._video_keys) < 4
    actual = DataLoader(items, num_workers=1, multiprocessing_context=start_method, **options)
    for batches in zip(actual, expected, strict=True):
        assert_batches_equal(*batches)


def test_spans_are_masked_and_unusable_queries_are_reported(dataset, caplog):
    query = replace(vidground.read_annotations(dataset.val_file).queries[0], duration_seconds=None)
    spans_by_id = {"two": ((1, 2), (20, 99)), "unlabeled": (), "late": ((98, 99),)}
    queries = [replace(query, query_id=key, spans_seconds=spans_by_id[key]) for key in spans_by_id]
    absent = replace(query, video_id="absent")
    items = create_dataset(dataset, vidground.Annotations((*queries, absent)))
    batch = vidground.collate_batch(list(items)).to("cpu")
    assert (batch.query_ids, items.missing_videos) == (["two", "unlabeled"], ["absent"])
    assert batch.span_mask.tolist() == [[True, True], [False, False]]
    assert torch.equal(batch.spans_seconds[0, 1, 1], batch.durations_seconds[0])
    assert "are excluded: late" in caplog.text
    assert vidground.collate_batch([items[1]]).spans_seconds.shape == (1, 0, 2)
    with pytest.raises(vidground.InputError, match="None of the 1 queries"):
        create_dataset(dataset, vidground.Annotations((absent,)))
