import numpy as np
import pytest
import torch

from vidground.grounding.models.base import (
    LabeledVideo,
    ModelInputs,
    SentenceFeatures,
    VideoFeatures,
)
from vidground.grounding.models.pooling import make_uniform_spans
from vidground.grounding.models.pyramid import layout
from vidground.grounding.models.pyramid.assignment import assign_points
from vidground.grounding.models.pyramid.backbone import FeaturePyramid
from vidground.grounding.models.pyramid.layout import build_layout
from vidground.grounding.models.pyramid.losses import compute_ranking_loss
from vidground.grounding.models.pyramid.model import PyramidModel
from vidground.grounding.models.pyramid.settings import PyramidSettings
from vidground.pipeline.annotations import Query
from vidground.storage.records import Rows, TextFeatures


def create_labeled_video(duration_seconds, *span_groups):
    queries = (
        Query(str(i), "v", f"step {i}", spans, duration_seconds)
        for i, spans in enumerate(span_groups)
    )
    return LabeledVideo("v", duration_seconds, tuple(queries))


class RandomProvider:
    def __init__(self, duration_seconds):
        spans = make_uniform_spans(max(1, int(duration_seconds)), duration_seconds)
        rows = Rows(np.random.default_rng(0).random((len(spans), 4), np.float32), spans)
        self.video = VideoFeatures(duration_seconds, {"video": rows})

    def get_video(self, video_id):
        return self.video

    def get_sentences(self, texts):
        features = {"sentence": TextFeatures(np.ones((1, 4), np.float32), np.ones(4, np.float32))}
        return [SentenceFeatures(text, features) for text in texts]


def create_model(**settings):
    settings = PyramidSettings(**{"width": 8, "levels": 4, "point_seconds": 1} | settings)
    return PyramidModel(settings, ModelInputs({}, {}, {"video": 4, "sentence": 4}))


@torch.no_grad()
def test_packed_videos_give_the_features_of_each_video_alone(monkeypatch):
    monkeypatch.setattr(layout, "MAX_ATTENTION_POINTS", 6)
    torch.manual_seed(0)
    rng, pyramid = np.random.default_rng(0), FeaturePyramid(8, 4, attention_levels=3).eval()
    for _ in range(15):
        lengths = rng.integers(1, 60, rng.integers(1, 5)).tolist()
        rows, packed = torch.randn(sum(lengths), 8), build_layout(lengths, 4)
        actual = pyramid(rows, packed.levels)
        for index, video_rows in enumerate(rows.split(lengths)):
            expected = pyramid(video_rows, build_layout([len(video_rows)], 4).levels)
            torch.testing.assert_close(
                actual[packed.video_indices == index], expected, atol=1e-4, rtol=0
            )


def test_every_span_gets_positive_points_of_its_own_video():
    rng, lengths = np.random.default_rng(0), [1, 37, 500]
    points, videos = build_layout(lengths, 4), rng.integers(0, 3, 300)
    starts = rng.random(300) * np.take(lengths, videos)
    ends = np.minimum(starts + 10 ** rng.uniform(-2, 3, 300), np.take(lengths, videos))
    spans, videos = torch.tensor(np.stack([starts, ends], 1)).float(), torch.from_numpy(videos)
    span_indices, point_indices = assign_points(spans, videos, points)
    assert span_indices.unique().tolist() == list(range(300))
    assert torch.equal(points.video_indices[point_indices], videos[span_indices])


def test_all_spans_of_a_query_are_positive():
    video = create_labeled_video(100, ((10, 20), (60, 80)))
    model = create_model(scale_jitter=0, warp_jitter=0)
    batch = model.collate_batch([video], RandomProvider(100), np.random.default_rng(0))
    assert batch["positive_spans"].unique(dim=0).tolist() == [[10, 20], [60, 80]]
    assert all(loss.isfinite() for loss in model(batch, 1).values())


@pytest.mark.parametrize(
    ("span_seconds", "stride_seconds", "expected"),
    [((8, 20), 0.25, (0.5, 4)), ((8, 20), 1, (1, 3)), ((32, 1000), 1, (2, 7))],
)
def test_resolution_and_depth_follow_the_training_spans(span_seconds, stride_seconds, expected):
    typical, longest = span_seconds
    video = create_labeled_video(2000, *[((0, typical),)] * 8, *[((0, longest),)] * 2)
    derived = PyramidModel.derive_settings(PyramidSettings(), [video], stride_seconds)
    assert (derived.point_seconds, derived.levels) == expected
    explicit = PyramidSettings(point_seconds=3, levels=2)
    assert PyramidModel.derive_settings(explicit, [video], stride_seconds) == explicit


@pytest.mark.parametrize("duration_seconds", [0.04, 24 * 3600])
@torch.no_grad()
def test_spans_lie_within_a_video_of_any_length(duration_seconds):
    model, provider = create_model().eval(), RandomProvider(duration_seconds)
    spans, scores = model.propose_spans(
        model.encode_video(provider.video), provider.get_sentences(["a"])
    )
    assert ((spans[..., 0] >= 0) & (spans[..., 0] < spans[..., 1]) & (spans[..., 1] <= 1)).all()
    assert ((scores > 0) & (scores < 1)).all()


@pytest.mark.parametrize("scale", [1, 15])
def test_ranking_loss_equals_a_softmax_over_each_video(scale):
    generator = torch.Generator().manual_seed(scale)
    logits = (scale * torch.randn(5, 40, generator=generator)).requires_grad_()
    is_positive = torch.rand(5, 40, generator=generator) < 0.1
    video_indices = torch.randint(3, (40,), generator=generator)
    expected = -torch.cat(
        [
            logits[:, in_video].log_softmax(1)[is_positive[:, in_video]]
            for in_video in video_indices == torch.arange(3)[:, None]
        ]
    ).mean()
    actual = compute_ranking_loss(logits, is_positive, video_indices, 3)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (actual, expected)))


def test_dropout_hides_the_same_channels_throughout_a_video():
    model, inputs = create_model(feature_dropout=0.5), []
    model.video_input[1].register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments))
    examples = [create_labeled_video(30, ((2, 9),))] * 6
    batch = model.collate_batch(examples, RandomProvider(30), np.random.default_rng(0))
    model(batch, 1)
    is_hidden, video_indices = inputs[0] == 0, batch["layout"].video_indices[: len(inputs[0])]
    masks = [is_hidden[video_indices == index].unique(dim=0) for index in range(6)]
    assert {len(mask) for mask in masks} == {1}
    assert len(torch.cat(masks).unique(dim=0)) > 1


@pytest.mark.parametrize(("width", "expected"), [(8, 8), (32, 12)])
def test_embedding_width_is_limited(width, expected):
    model, provider = create_model(width=width, max_embedding_width=12).eval(), RandomProvider(30)
    assert model.encode_video(provider.video).embeddings.shape[1] == expected
    assert model.encode_sentences(provider.get_sentences(["a"])).shape == (1, expected)
