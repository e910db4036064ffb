import json

import numpy as np
import pytest
import torch
from torch.nn import functional

import vidground
from tests.support import color_model
from vidground.grounding.data.roles import select_video_sets
from vidground.grounding.models.base import ModelInputs
from vidground.grounding.models.pyramid.layout import build_layout
from vidground.grounding.models.pyramid.model import Points, PyramidModel
from vidground.grounding.models.pyramid.settings import PyramidSettings
from vidground.grounding.models.pyramid.zero_shot import (
    NEIGHBOR_OFFSETS,
    ZeroShotHead,
    compute_neighbor_similarities,
)
from vidground.storage.records import FeatureSet

VIDEOS = {
    "a": [("red", 6), ("green", 5), ("white", 7)],
    "b": [("green", 7), ("white", 4), ("red", 6)],
    "c": [("white", 5), ("red", 7), ("green", 6)],
}


@pytest.fixture
def store(monkeypatch, tmp_path):
    color_model.register_encoders(monkeypatch)
    for video_id, scenes in VIDEOS.items():
        store = color_model.add_video(tmp_path / "store", video_id, scenes)
    return store


def create_model(**widths):
    settings = PyramidSettings(width=8, levels=3, point_seconds=1)
    return PyramidModel(settings, ModelInputs({}, {}, {"video": 4, "sentence": 4} | widths))


@torch.no_grad()
def test_a_span_embedding_is_the_mean_of_its_own_video_rows():
    torch.manual_seed(0)
    lengths = [1, 23, 8]
    frames, layout = torch.randn(sum(lengths), 5), build_layout(lengths, 3)
    spans = layout.centers[:, None] + torch.rand(len(layout.centers), 2) * torch.tensor([-9, 9])
    actual = ZeroShotHead(5).eval().embed_spans(frames, spans, layout)
    for embedding, span, index in zip(actual, spans.tolist(), layout.video_indices, strict=True):
        start = min(max(round(span[0]), 0), lengths[index] - 1)
        rows = frames.split(lengths)[index][start : max(round(span[1]), start + 1)]
        expected = functional.normalize(rows.mean(0), dim=0)
        torch.testing.assert_close(embedding, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("row_count", [1, 5, 20])
def test_neighbor_similarities_are_zero_outside_the_video(row_count):
    frames = functional.normalize(torch.randn(row_count, 5))
    cosines = functional.pad(frames @ frames.T, (16, 16))
    expected = [
        [cosines[row, 16 + row + sign * offset] for offset in NEIGHBOR_OFFSETS for sign in (-1, 1)]
        for row in range(row_count)
    ]
    torch.testing.assert_close(compute_neighbor_similarities(frames), torch.tensor(expected))


@pytest.mark.parametrize("is_held_out", [False, True])
def test_a_video_trains_either_the_correction_or_its_weight(is_held_out):
    model, queries = create_model(**{"image-text": 4}), torch.ones(2, 12, requires_grad=True)
    points = Points(torch.ones(3, 12), torch.zeros(3), torch.zeros(3, 2))
    logits = model._compute_training_logits(points, queries, torch.full((3,), is_held_out))
    logits["score"].sum().backward()
    assert bool(model.correction_logit.grad) == is_held_out
    assert queries.grad.any(0).tolist() == [not is_held_out] * 8 + [False] * 4


def test_embeddings_of_different_widths_are_rejected():
    with pytest.raises(vidground.InputError, match="widths are 6 and 4"):
        create_model(**{"image-text": 6})


def test_an_image_text_set_joins_the_default_features_only_if_it_has_their_videos(store):
    def select_names(specs=(), **settings):
        sets = select_video_sets(store, PyramidSettings(**settings).get_roles(), specs)
        return {role: [feature_set.name for feature_set in group] for role, group in sets.items()}

    i3d = FeatureSet("i3d", "video", stride_seconds=1.0)
    store.add_feature_set(i3d)
    store.write(i3d, "a", np.ones((18, 2)), duration_seconds=18)
    assert select_names() == {"video": ["i3d"], "image-text": ["colour"]}
    assert select_names(["i3d", "colour"])["image-text"] == ["colour"]
    assert select_names("i3d") == select_names(zero_shot=False) == {"video": ["i3d"]}
    store.write(i3d, "other", np.ones((18, 2)), duration_seconds=18)
    assert select_names() == {"video": ["i3d"]}


def test_a_run_finds_a_sentence_and_a_scene_that_training_lacks(store, tmp_path, no_plots):
    labels = tmp_path / "labels.json"
    labels.write_text(json.dumps(color_model.build_annotations(VIDEOS)))
    options = {"settings": {"epochs": 8, "width": 16}, "text_features": "colour"}
    run = vidground.train(
        store=store, train=labels, val=labels, out=tmp_path / "run", **options
    ).run
    color_model.add_video(store.location, "new", [("red", 8), ("green", 8), ("blue", 8)])
    [ranking] = vidground.load_run(run).open(store).rank("new", ["something blue"])
    assert ranking.spans_seconds[0].mean() > 16
