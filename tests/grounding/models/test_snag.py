"""SnAG's packed, folded and sampled computation, against a plain form of one level at a time."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from vidground.grounding.models.base import LabeledVideo, ModelInputs, SentenceFeatures
from vidground.grounding.models.registry import resolve_settings
from vidground.grounding.models.snag import model as snag_model
from vidground.grounding.models.snag.layers import (
    SlicedDropout,
    TemporalConvolution,
    compute_position_encoding,
)
from vidground.grounding.models.snag.model import SnagModel
from vidground.grounding.models.snag.query_groups import CropQuery, build_query_group
from vidground.grounding.models.snag.sampling import group_spans, sample_crop
from vidground.grounding.models.snag.video_encoder import pack_videos
from vidground.pipeline.annotations import Query
from vidground.storage.records import Rows, TextFeatures, get_row_spans

TINY = {"width": 8, "text_width": 12, "text_blocks": 1, "levels": 4, "window": 5, "length": 128}
TINY |= {"row_seconds": 1, "min_crop_fraction": 1}
VARIANTS = [
    {"stem_blocks": 1},
    {"embedding_stride": 2, "modulation": "adaln", "text_encoder": "pooling", "window": 19},
    {"resize": True, "length": 24, "span_loss": "iou", "max_reach": 8},
]


def create_model(**overrides):
    """A model whose biases and layer scales are random, so that every term affects the output."""
    torch.manual_seed(0)
    settings = resolve_settings("snag", overrides=TINY | overrides)
    model = SnagModel(settings, ModelInputs({}, {}, {"video": 4, "sentence": 6})).eval()
    for parameter in model.get_undecayed_parameters():
        parameter.data += 0.4 * torch.sin(torch.arange(len(parameter)) + 1.0)
    return model


def create_video(duration, *span_groups):
    queries = (
        Query(str(index), str(duration), "word " * (index + 1), spans, duration)
        for index, spans in enumerate(span_groups)
    )
    return LabeledVideo(str(duration), duration, tuple(queries))


VIDEOS = [
    create_video(101, ((10.2, 30.1),), ((1.3, 4.1), (70.4, 99.2)), ((10.6, 11.3),)),
    create_video(13, ((2.2, 9.1),)),
    create_video(1, ((0.1, 0.9),)),
]


class RandomProvider:
    """A video's id is its duration in seconds."""

    def __init__(self, model):
        self.model = model

    def get_video(self, video_id):
        count = int(video_id)
        features = np.random.default_rng(count).normal(size=(count, 4)).astype(np.float32)
        rows = Rows(features, get_row_spans(count, 1, count))
        return self.model.preprocess_video({"video": [rows]}, count)

    def get_sentences(self, texts):
        arrays = (np.random.default_rng(len(text)).normal(size=(len(text), 6)) for text in texts)
        features = (TextFeatures(array.astype(np.float32), array[0]) for array in arrays)
        return [SentenceFeatures(t, {"sentence": f}) for t, f in zip(texts, features, strict=True)]


def convolve(layer, x, stride=1):
    weight = layer.weight[:, :, 0]
    padding = weight.shape[2] // 2
    return functional.conv1d(x.T, weight, layer.bias, stride, padding, groups=layer.groups).T


def attend(query, key, value, radius=np.inf):
    is_far = (torch.arange(len(query))[:, None] - torch.arange(len(key))).abs() > radius
    return torch.hstack(
        [
            (q @ k.T / q.shape[1] ** 0.5).masked_fill(is_far, -torch.inf).softmax(1) @ v
            for q, k, v in zip(query.chunk(4, 1), key.chunk(4, 1), value.chunk(4, 1), strict=True)
        ]
    )


def apply_feed_forward(layer, x):
    return x + layer.residual.scale * layer.mlp(x)


def apply_video_block(block, x, stride):
    inputs = (
        projection(convolve(convolution, block.norm(x), stride))
        for convolution, projection in zip(block.convolutions, block.projections, strict=True)
    )
    attended = block.output(attend(*inputs, radius=block.window // 2))
    skip = functional.max_pool1d(x.T, 3, 2, 1).T if stride == 2 else x
    return apply_feed_forward(block.feed_forward, skip + block.residual.scale * attended)


def encode_text(encoder, tokens):
    def apply_attention(layer, x):
        return layer.output(attend(*layer.input(x).chunk(3, 1)))

    x = encoder.input(torch.from_numpy(tokens))
    if hasattr(encoder, "attention"):
        return torch.vstack(
            [apply_attention(encoder.attention, torch.vstack([x.mean(0), x]))[0], x]
        )
    x = torch.vstack([encoder.background, x + compute_position_encoding(*x.shape, 48)])
    for block in encoder.blocks:
        x = x + block.residual.scale * apply_attention(block.attention, block.norm(x))
        x = apply_feed_forward(block.feed_forward, x)
    return x


def apply_head(head, x):
    for convolution, norm in zip(head.convolutions, head.norms, strict=True):
        x = norm(convolve(convolution, x)).relu()
    return convolve(head.output, x)


def iter_plain_points(model, video_id, sentence):
    """Yield the position, stride, logit and offsets of every point."""
    provider, encoder, settings = RandomProvider(model), model.video_encoder, model.settings
    [features] = provider.get_sentences([sentence])
    text = encode_text(model.text_encoder, features.features["sentence"].tokens)
    x = encoder.input(torch.from_numpy(provider.get_video(video_id).rows["video"].features))
    x = encoder.first_norm(convolve(encoder.first_convolution, x, settings.embedding_stride))
    x = encoder.second_norm(convolve(encoder.second_convolution, x.relu())).relu()
    x = x + compute_position_encoding(*x.shape, settings.length)
    for block in encoder.stem:
        x = apply_video_block(block, x, 1)
    for level, block in enumerate(encoder.branch):
        y = x = apply_video_block(block, x, 2 if level else 1)
        for layer in model.fusion.layers:
            query = layer.query(layer.query_norm(convolve(layer.convolution, layer.norm(y))))
            tokens = layer.text_norm(text)
            attended = attend(query, layer.key(tokens), layer.value(tokens))
            scale, shift = layer.output(attended).chunk(2, 1)
            y = apply_feed_forward(layer.feed_forward, scale * layer.modulation_norm(y) + shift)
        y = model.fusion.norm(y)
        offsets = (model.offset_scales[level] * apply_head(model.offset_head, y)).relu()
        for index, logit in enumerate(apply_head(model.score_head, y)[:, 0].tolist()):
            yield index * 2**level, 2**level, logit, offsets[index].tolist()


def get_row_seconds(settings, video):
    return video.duration_seconds / settings.length if settings.resize else 1


def collate_videos(model, videos, seed=0):
    examples = [example for video in videos for example in model.build_examples(video)]
    return model.collate_batch(examples, RandomProvider(model), np.random.default_rng(seed))


@pytest.mark.parametrize("overrides", VARIANTS)
@torch.no_grad()
def test_batch_loss_equals_the_plain_form(overrides):
    model, score_loss, span_loss = create_model(**overrides), 0, 0
    settings, reach = model.settings, model.settings.max_reach
    for video, query in [(item, query) for item in VIDEOS for query in item.queries]:
        spans = np.array(query.spans_seconds) / get_row_seconds(settings, video)
        for p, s, logit, (left, right) in iter_plain_points(model, video.video_id, query.sentence):
            lower, upper = reach * s / 4 * (s > 1), reach * s if s < 8 else np.inf
            target, (start, end) = 0.1, (p - s * left, p + s * right)
            for a, b in (spans - 0.5) / settings.embedding_stride:
                c = (a + b) / 2
                if max(a, c - 1.5 * s) < p < min(b, c + 1.5 * s) and (
                    lower <= max(p - a, b - p) < upper
                ):
                    target, hull = 0.9, max(b, end) - min(a, start)
                    span_loss += 1 - (min(b, end) - max(a, start)) / hull
                    span_loss += (settings.span_loss == "diou") * (
                        ((start + end) / 2 - c) / hull
                    ) ** 2
            q = 1 / (1 + np.exp(-logit))
            error = -target * np.log(q) - (1 - target) * np.log(1 - q)
            score_loss += 0.5 * error * (1 - q * target - (1 - q) * (1 - target)) ** 2
    losses = model(collate_videos(model, VIDEOS), 1)
    assert span_loss > 1
    assert losses["score"].item() == pytest.approx(score_loss / 100, rel=1e-4)
    assert losses["span"].item() == pytest.approx(span_loss / 100, rel=1e-4)


@pytest.mark.parametrize("overrides", VARIANTS)
@torch.no_grad()
def test_proposals_equal_the_plain_form(overrides, monkeypatch):
    monkeypatch.setattr(snag_model, "MAX_FUSED_ROWS", 450)
    model, video = create_model(**overrides), VIDEOS[0]
    provider, texts = RandomProvider(model), [query.sentence for query in video.queries]
    expected = [list(iter_plain_points(model, video.video_id, text)) for text in texts]
    encoded = model.optimize_for_inference().encode_video(provider.get_video(video.video_id))
    actual = model.propose_spans(encoded, provider.get_sentences(texts))
    for points, spans, scores in zip(expected, *actual, strict=True):
        bounds = np.array([(p - s * left, p + s * right) for p, s, _, (left, right) in points])
        seconds = (bounds * model.settings.embedding_stride + 0.5).clip(0)
        seconds = (seconds * get_row_seconds(model.settings, video)).clip(0, 101)
        probabilities = torch.tensor([point[2] for point in points]).sigmoid().numpy()
        actual_rows = np.column_stack([spans * 101, scores])[scores > 0]
        differences = actual_rows[:, None] - np.column_stack([seconds, probabilities])
        assert len(spans) == len(points) and len(actual_rows) > 10
        assert np.abs(differences).max(2).min(1).max() < 1e-3


def test_center_sampling_matches_a_worked_example():
    settings = create_model(levels=6).settings
    layout = pack_videos([torch.zeros(128, 4)], settings).layout
    queries = [CropQuery(0, 0, np.array([span])) for span in ([10, 30], [10.2, 10.9])]
    group = build_query_group(queries, layout, settings, np.random.default_rng(0))
    points = group.sequence.points[0, group.positive_rows]
    assert group.positive_queries.tolist() == [0] * 5
    assert layout.centers[points].tolist() == [16, 20, 24, 16, 24]
    assert layout.strides[points].tolist() == [4, 4, 4, 8, 8]
    assert group.positive_offsets[0].tolist() == [1.5, 3.5]


@torch.no_grad()
def test_sampled_points_keep_their_logits_and_have_an_expected_weight_of_one():
    def compute_logits(model, seed):
        batch, outputs = collate_videos(model, VIDEOS[:1], seed), []
        with model.score_head.register_forward_hook(lambda *args: outputs.append(args[2])):
            span_loss = model(batch, 1)["span"]
        return batch["groups"][0], outputs[0][..., 0], span_loss

    full_model, model = create_model(), create_model(points_per_level=16)
    for seed in range(5):
        full_group, full_logits, expected_loss = compute_logits(full_model, seed)
        group, logits, span_loss = compute_logits(model, seed)
        expected = full_logits[full_group.weights > 0].view(3, -1).gather(1, group.sequence.points)
        assert logits.numel() < full_logits.numel()
        torch.testing.assert_close(logits[group.weights > 0], expected[group.weights > 0])
        torch.testing.assert_close(span_loss, expected_loss)
    layout = pack_videos([torch.zeros(101, 4)], model.settings).layout
    queries = [CropQuery(0, 0, np.array([[10, 30]]))] * 4000
    group = build_query_group(queries, layout, model.settings, np.random.default_rng(0))
    totals = group.sequence.points.flatten().bincount(group.weights.flatten())
    np.testing.assert_allclose(totals / 4000, np.ones(len(layout.centers)), atol=0.15)


def test_normalizer_follows_the_positive_count_after_the_step():
    model = create_model(dropout=0, drop_path=0)
    batch = collate_videos(model, VIDEOS)
    expected = model(batch, 1)["score"]
    torch.testing.assert_close(model.train()(batch, 1)["score"], expected)
    positive_count = sum(len(group.positive_rows) for group in batch["groups"])
    assert model.state_dict()["normalizer"].item() == pytest.approx(90 + 0.1 * positive_count)


@pytest.mark.parametrize("seed", range(5))
def test_every_span_is_in_one_sample_whose_crop_keeps_over_half_of_it(seed):
    rng, settings = np.random.default_rng(seed), create_model(length=40).settings
    starts = rng.uniform(0, 240, 30)
    spans = list(zip(starts, starts + rng.uniform(0.1, 60, 30), strict=True))
    samples = group_spans(create_video(300, *([span] for span in spans)), 40, settings)
    assert sorted(tuple(span) for item in samples for span in item.spans_seconds) == sorted(spans)
    for _, queries, group in samples:
        crop = sample_crop(300, group.mean(1), settings, rng)
        assert len(queries) <= 4 and 0 <= crop.start == crop.stop - 40 <= 260
        assert (np.diff(group.clip(crop.start, crop.stop)) > np.diff(group) / 2).all()


def test_sliced_dropout_is_unbiased_and_follows_the_seed():
    dropout, x = SlicedDropout(0.1), torch.ones(300, 300)
    torch.manual_seed(0)
    first, second = dropout(x), dropout(x)
    torch.manual_seed(0)
    assert torch.equal(dropout(x), first)
    assert first.mean().item() == pytest.approx(1, abs=0.01)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(0.01, abs=0.002)


@pytest.mark.parametrize(
    ("preset", "stride_seconds", "expected"),
    [("small", 1, 2), ("small", 5, 5), ("small", 0, 2.25), ("paper", 0.5, 0.5)],
)
def test_row_seconds_follow_the_stride_and_the_median_span(preset, stride_seconds, expected):
    videos = [create_video(900, ((0, 36),))]
    settings = SnagModel.derive_settings(resolve_settings("snag", preset), videos, stride_seconds)
    assert settings.row_seconds == expected


@pytest.mark.parametrize("options", [{"kernel": 5, "bias": True}, {"groups": 4}])
def test_unfolded_convolution_equals_the_native_one(options):
    layer, x = TemporalConvolution(4, 4, **options), torch.randn(2, 7, 4)
    torch.testing.assert_close(layer.convolve_unfolded(x), layer(x, 1))


def test_training_step_gives_finite_gradients_on_each_device(device):
    from accelerate.utils import send_to_device

    model = create_model(points_per_level=8)
    batch = collate_videos(model, VIDEOS)
    expected = sum(model(batch, 1).values()).item()
    model, batch = model.to(device), send_to_device(batch, device)
    assert sum(model(batch, 1).values()).item() == pytest.approx(expected, rel=1e-3)
    sum(model.train()(batch, 1).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_batch_without_a_positive_point_has_a_span_loss_of_zero():
    model = create_model(points_per_level=8).train()
    losses = model(collate_videos(model, [create_video(40, ((10.6, 11.3),))]), 1)
    sum(losses.values()).backward()
    assert losses["span"].item() == 0 < losses["score"].item()
