"""Each loss and score against a slow, literal transcription of its paper's equations."""

from math import exp, log, sqrt

import numpy as np
import pytest
import torch
from torch.nn import functional

from benchmarks.dense_map import create_dense_model
from vidground.grounding.models.base import LabeledVideo, ModelInputs, SentenceFeatures
from vidground.grounding.models.presets import MODELS
from vidground.grounding.models.registry import resolve_settings
from vidground.pipeline.annotations import Query
from vidground.storage.records import FeatureSet, Rows, TextFeatures, get_row_spans

RNG = np.random.default_rng(0)
WIDTHS = {"video": 6, "concepts": 4, "objects": 3, "tsm": 5, "sentence": 8, "verb-object": 4}
SPANS = {"a": [(2.0, 9.0), (2.5, 9.5), (20.0, 29.0)], "b": [(0.0, 6.0), (5.0, 11.5)]}
DURATIONS = {"a": 32.0, "b": 12.8}
LABELED_VIDEOS = [
    LabeledVideo(
        name,
        DURATIONS[name],
        tuple(Query("", name, f"{name} " + "word " * n, (s,), None) for n, s in enumerate(spans)),
    )
    for name, spans in SPANS.items()
]
QUERIES = [query for video in LABELED_VIDEOS for query in video.queries]
VIDEO_ROWS = {
    name: {r: RNG.random((round(seconds / 0.64), w), np.float32) for r, w in WIDTHS.items()}
    for name, seconds in DURATIONS.items()
}
TOKENS = {
    query.sentence: {
        "sentence": RNG.standard_normal((len(query.sentence.split()), 8), np.float32),
        "verb-object": RNG.standard_normal((1, 4), np.float32),
    }
    for query in QUERIES
}
MAP_SETTINGS = {"clips": 8, "dense_clips": 4, "width": 8, "joint_width": 6, "conditioned_width": 4}
MAP_SETTINGS |= {"heads": 2, "feedforward_width": 8, "map_layers": 2}
LGI_SETTINGS = {"clips": 24, "width": 8, "word_width": 5, "heads": 2, "kernel": 3}
WINDOW_SETTINGS = {"width": 5, "high_width": 3, "hidden_width": 7}
SETTINGS_BY_MODEL = {
    "pyramid": {"zero_shot": False, "width": 8, "levels": 3, "point_seconds": 2},
    "snag": {"width": 8, "text_width": 8, "text_blocks": 1, "levels": 3, "row_seconds": 2},
    "dptmo": MAP_SETTINGS,
    "mmn": MAP_SETTINGS,
    "lgi": LGI_SETTINGS,
    "mml": WINDOW_SETTINGS,
    "mac": WINDOW_SETTINGS,
    "tall": WINDOW_SETTINGS,
}


class FakeFeatureProvider:
    def __init__(self, model):
        self.model = model

    def get_video(self, name):
        spans = get_row_spans(len(VIDEO_ROWS[name]["video"]), 0.64, DURATIONS[name])
        sets = {
            role: [Rows(VIDEO_ROWS[name][role], spans)] for role in self.model.inputs.video_sets
        }
        return self.model.preprocess_video(sets, DURATIONS[name])

    def get_sentences(self, texts):
        return [
            SentenceFeatures(text, {r: TextFeatures(x, x.mean(0)) for r, x in TOKENS[text].items()})
            for text in texts
        ]


def build_model(name, **overrides):
    """Return a model with nontrivial weights and batch statistics, its examples and a batch."""
    torch.manual_seed(0)
    settings, network = (
        resolve_settings(name, overrides=SETTINGS_BY_MODEL[name] | overrides),
        MODELS[name].network,
    )
    roles = settings.get_roles()
    inputs = ModelInputs(
        {role: [] for role in roles.video},
        {role: FeatureSet(encoder, "text") for role, encoder in roles.text.items()},
        {role: WIDTHS[role] for role in roles.video | roles.text},
        network.build_vocabulary(settings, list(TOKENS)),
    )
    model = network(settings, inputs)
    examples = [example for video in LABELED_VIDEOS for example in model.build_examples(video)][
        ::-1
    ]
    if name in ("mml", "mac", "tall"):
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter)
    batch = model.collate_batch(examples, FakeFeatureProvider(model), np.random.default_rng(0))
    for module in model.modules():
        module.momentum = 1
    model(batch, 1)
    return model.eval(), examples, batch


def compute_reference_iou(a, b):
    shared = max(0, min(a[1], b[1]) - max(a[0], b[0]))
    return shared / (a[1] - a[0] + b[1] - b[0] - shared)


def normalize_vector(vector):
    return vector / sqrt(sum(float(x) ** 2 for x in vector))


def sigmoid(x):
    return 1 / (1 + exp(-x))


def assert_losses(model, batch, epoch=1, **expected):
    actual = {name: float(loss) for name, loss in model(batch, epoch).items()}
    assert actual == pytest.approx(expected, rel=2e-4)


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def compute_map_terms(model, query):
    """For one sentence: its matching vector, and each candidate's span, IoU, matching vector,
    S_iou and S_C. The convolutions are the dense ones."""
    dense, provider, n = create_dense_model(model), FakeFeatureProvider(model), model.settings.clips
    rows = torch.from_numpy(provider.get_video(query.video_id).rows["video"].features)
    clips = model.clip_encoder(rows[None])[0]
    tokens = torch.from_numpy(TOKENS[query.sentence]["sentence"])
    words = tokens
    if model.settings.text_layers:
        words = model.sentence_encoder.context(tokens[None])[0]
    sentence = model.sentence_encoder.norm(words.mean(0))
    q_iou, q_mm = map(normalize_vector, model.sentence_heads(sentence).chunk(2))  # (1)
    agnostic, conditioned = dense.map(clips[None])[0], None
    if path := dense.conditioned:
        fused = torch.stack([path.from_clips(v) * path.from_sentence(sentence) for v in clips])
        conditioned = path.map(fused[None])[0]
    cells, seconds = [], DURATIONS[query.video_id] / n
    for k, (i, j) in enumerate(model.candidates.nonzero().tolist()):
        f_iou, f_mm = map(normalize_vector, model.moment_heads(agnostic[k]).chunk(2))  # (2)
        span = (i * seconds, (j + 1) * seconds)
        cell = {
            "span": span,
            "iou": compute_reference_iou(span, query.spans_seconds[0]),
            "f_mm": f_mm,
        }
        cell["s_iou"] = float(f_iou @ q_iou)  # (3)
        cell["s_c"] = float(path.head(conditioned[k])) if path else None  # (8)
        cells.append(cell)
    return q_mm, cells


@pytest.mark.parametrize(("name", "weight", "t"), [("dptmo", 0.01, 0.05), ("mmn", 0.1, 0.1)])
def test_temporal_map_losses_and_scores_match_the_equations(name, weight, t):
    model, _, batch = build_model(name, positives=1 if name == "mmn" else 3)
    terms = {query: compute_map_terms(model, query) for query in QUERIES}

    def compute_cross_entropy(key):  # (12), (13), (17)
        total = []
        for _, cells in terms.values():
            for cell in cells:
                o, p = cell["iou"], sigmoid(10 * cell[key])
                y = 0 if o <= 0.3 else (o - 0.3) / (0.7 - 0.3) if o <= 0.7 else 1
                total.append(-(y * log(p) + (1 - y) * log(1 - p)))
        return sum(total) / len(total)

    to_sentence, to_moment = [], []
    query_by_video = {query.video_id: query for query in QUERIES}
    for query, (q_mm, cells) in terms.items():
        ranked = sorted(cells, key=lambda cell: -cell["iou"])
        count = model.settings.positives
        assert ranked[count - 1]["iou"] > ranked[count]["iou"] + 1e-6  # no tie
        moments = sum(exp(float(c["f_mm"] @ q_mm) / t) if c["iou"] < 0.5 else 1 for c in cells)
        for video_id, other in query_by_video.items():
            if video_id != query.video_id:
                moments += sum(exp(float(c["f_mm"] @ q_mm) / t) for c in terms[other][1])
        for cell in ranked[:count]:
            positive = exp((float(cell["f_mm"] @ q_mm) - 0.1) / t)
            sentences = sum(
                exp(float(cell["f_mm"] @ terms[other][0]) / t)
                for other in QUERIES
                if other.video_id != query.video_id
                or compute_reference_iou(other.spans_seconds[0], query.spans_seconds[0]) < 0.5
            )
            to_sentence.append(-log(positive / (positive + sentences)))  # (14)
            to_moment.append(-log(positive / (positive + moments + 1e-6)))  # (15)
    expected = {"iou": compute_cross_entropy("s_iou")}
    expected["matching"] = weight * (np.mean(to_sentence) + np.mean(to_moment))  # (11), (16)
    if name == "dptmo":
        expected["conditioned"] = compute_cross_entropy("s_c")
    assert_losses(model, batch, **expected)
    model.settings = model.settings.model_copy(update={"matching_epochs": 7})
    assert_losses(model, batch, 7, **expected)
    assert_losses(model, batch, 8, **expected | {"matching": expected["matching"] / 100})

    provider, (q_mm, cells) = FakeFeatureProvider(model), terms[QUERIES[1]]
    spans, scores = model.propose_spans(
        model.encode_video(provider.get_video("a")), provider.get_sentences(TOKENS)
    )
    for cell, span, score in zip(cells, spans, scores[1], strict=True):
        p_mm = (float(cell["f_mm"] @ q_mm) * 0.5 + 0.5) ** 0.3  # (5)
        p_c = sigmoid(10 * cell["s_c"]) if name == "dptmo" else 1  # (9)
        assert float(score) == pytest.approx(p_mm * sigmoid(10 * cell["s_iou"]) * p_c, rel=1e-3)
        assert tuple(span * DURATIONS["a"]) == pytest.approx(cell["span"])


def run_reference_lgi(model, clips, text):
    """One video and one sentence: the span, the time weights and the word weights."""
    n, phrase_encoder, heads = len(clips), model.phrase_encoder, model.settings.heads
    word_indices = torch.tensor([model.word_indices[word] for word in text.split()])
    states = phrase_encoder.lstm(model.word_input(word_indices)[None])[0][0]
    q = torch.cat([states[-1].chunk(2)[0], states[0].chunk(2)[1]])
    e, phrases, word_weights = torch.zeros_like(q), [], []
    for step in phrase_encoder.steps:
        g = phrase_encoder.guide(torch.cat([step(q), e])).relu()
        energies = [
            (phrase_encoder.from_guide(g) + phrase_encoder.from_word(w)).tanh() for w in states
        ]
        a = torch.cat([phrase_encoder.score(x) for x in energies]).softmax(0)
        e = sum(weight * state for weight, state in zip(a, states, strict=True))
        phrases.append(e)
        word_weights.append(a)
    segments = torch.zeros(model.settings.clips, model.settings.width)
    segments[:n] = model.clip_input(clips) + model.positions[:n].relu()
    phrase_weights, merged = torch.cat([model.phrase_score(e) for e in phrases]).softmax(0), 0
    for phrase_weight, e, stream in zip(phrase_weights, phrases, model.streams, strict=True):
        gate = stream.from_phrase(e).relu()
        m = torch.stack([stream.fuse(stream.from_clips(s).relu() * gate).relu() for s in segments])
        merged = merged + phrase_weight * (m + stream.block(m.T[None])[0].T).relu()[:n]
    for block in model.blocks:
        parts = [part.chunk(heads, 1) for part in block.project(merged).chunk(3, 1)]
        mixed = [
            (a @ b.T / sqrt(a.shape[1])).softmax(1) @ c for a, b, c in zip(*parts, strict=True)
        ]
        merged = merged + torch.cat(mixed, 1)
    o = model.time_score(merged)[:, 0].softmax(0)
    return model.regress(o @ merged), o, torch.stack(word_weights)


def test_lgi_losses_and_span_match_the_equations():
    model, examples, batch = build_model("lgi")
    assert sorted(set(batch["counts"])) == [20, 24]  # one video is padded and one is sampled
    losses = []
    for (name, text, span), clips in zip(
        examples, batch["clips"].split(batch["counts"]), strict=True
    ):
        bounds, o, a = run_reference_lgi(model, clips, text)
        start, end = (seconds / DURATIONS[name] for seconds in span)
        errors = [abs(float(bounds[0]) - start), abs(float(bounds[1]) - end)]
        inside = [k for k in range(len(o)) if k / len(o) < end and (k + 1) / len(o) > start]
        losses.append(
            [
                sum(0.5 * x**2 if x < 1 else x - 0.5 for x in errors),
                -sum(log(o[k] + 1e-8) for k in inside) / len(inside),
                float(torch.linalg.matrix_norm(a @ a.T - 0.3 * torch.eye(3)) ** 2),
            ]
        )
    span, attention, distinctness = np.mean(losses, 0)
    assert_losses(model, batch, span=span, attention=attention, distinctness=distinctness)

    provider, text = FakeFeatureProvider(model), QUERIES[0].sentence
    spans, _ = model.propose_spans(
        model.encode_video(provider.get_video("a")), provider.get_sentences(TOKENS)
    )
    clips = torch.from_numpy(
        VIDEO_ROWS["a"]["video"][[int((k + 0.5) * 50 / 24) for k in range(24)]]
    )
    assert spans[0, 0] == pytest.approx(np.sort(run_reference_lgi(model, clips, text)[0]), abs=1e-5)


def compute_window_mean(name, role, start, end, context=0):
    """The mean of the 16-frame units between two frames, with its context if asked."""
    units = torch.from_numpy(VIDEO_ROWS[name][role])
    units = torch.stack([normalize_vector(row) for row in units]) if role == "tsm" else units
    start, end = round(start), round(end)
    center = units[start // 16 : end // 16].mean(0)
    if not context:
        return center
    left = compute_window_mean(name, role, start - context, start) if start >= context else center
    fits = end + context <= 16 * len(units)
    return torch.cat(
        [left, center, compute_window_mean(name, role, end, end + context) if fits else center]
    )


def run_reference_mml(model, name, frames, text):
    """One window and one sentence: the logit and the two offsets."""
    roles = model.inputs.video_sets
    low = [
        compute_window_mean(name, role, *frames, 128) for role in ("video", "tsm") if role in roles
    ]
    levels = [(torch.cat(low), TOKENS[text]["sentence"].mean(0))]
    if "concepts" in roles:
        high = compute_window_mean(name, "concepts", *frames)
        if "objects" in roles:
            high = torch.cat(
                [0.005 * normalize_vector(compute_window_mean(name, "objects", *frames)), high]
            )
        levels.append((high, TOKENS[text]["verb-object"][0]))
    fused = []
    for mpu, (visual, words) in zip(model.units, levels, strict=True):
        a, b = (
            normalize_vector(mpu.from_window(visual)),
            normalize_vector(mpu.from_text(torch.from_numpy(words))),
        )
        fused.append(normalize_vector(torch.cat([a * b, a + b, a, b])))
    first_layer = torch.cat([mpu.hidden.weight for mpu in model.units], 1)
    return model.head((first_layer @ torch.cat(fused) + model.hidden_bias).relu()).tolist()


@pytest.mark.parametrize("name", ["mml", "mac", "tall"])
def test_window_losses_and_scores_match_the_equations(name):
    model, examples, _ = build_model(name)
    provider, pairs = FakeFeatureProvider(model), examples[::2]
    batch, count = model.collate_batch(pairs, provider, np.random.default_rng(0)), len(pairs)
    alignment, errors = 0, []
    for i, sentence_example in enumerate(pairs):
        for j, window_example in enumerate(pairs):
            frames = window_example.window_seconds * 25
            z, *offsets = run_reference_mml(
                model, window_example.labels.video_id, frames, sentence_example.sentence
            )
            if i == j:
                alignment += (1 + 1 / count) * log(1 + exp(-z))
                errors += list(
                    abs(offsets - (np.array(sentence_example.span_seconds) * 25 - frames))
                )
            else:
                alignment += log(1 + exp(z)) / count
    expected = {"alignment": alignment / count**2, "offsets": 0.01 * np.mean(errors)}
    if actionness := model.actionness:
        samples, entropies, offset_errors = batch["actionness"], [], []
        for features, label, target_offsets in zip(*samples.values(), strict=True):
            output = actionness.layers(features)
            entropies.append(-log(exp(output[label]) / (exp(output[0]) + exp(output[1]))))
            offset_errors += abs(output[2:] - target_offsets).tolist() if label else []
        assert (len(entropies), len(offset_errors)) == (128, 24)
        expected["actionness"] = np.mean(entropies) + 2 * np.mean(offset_errors)
    assert_losses(model, batch, **expected)

    windows = sorted((s, s + n) for n in (128, 256) for s in range(0, 800 - n + 1, n // 4))
    spans, scores = model.propose_spans(
        model.encode_video(provider.get_video("a")), provider.get_sentences(TOKENS)
    )
    for frames, span, score in zip(windows, spans[2], scores[2], strict=True):
        z, *offsets = run_reference_mml(model, "a", frames, QUERIES[2].sentence)
        action_probability = 1
        if actionness:
            output = actionness.layers(
                normalize_vector(compute_window_mean("a", "video", *frames, 64))
            )
            action_probability = sigmoid(output[1] - output[0])
        assert float(score) == pytest.approx(sigmoid(z) * action_probability, rel=1e-3)
        assert span * 800 == pytest.approx(np.clip(np.add(frames, offsets), 0, 800), abs=1e-2)


def test_training_windows_satisfy_iou_and_niol_thresholds():
    model, examples, _ = build_model("tall")
    span = (20.0, 29.0)
    expected = {
        (start / 25, (start + size) / 25)
        for size in (64, 128, 256, 512)
        for start in range(0, 800 - size + 1, size // 4)
        if compute_reference_iou((start / 25, (start + size) / 25), span) > 0.5
        and (max(0, 500 - start) + max(0, start + size - 725)) / size < 0.15
    }
    actual = sorted(tuple(pair.window_seconds) for pair in examples if pair.span_seconds == span)
    assert len(expected) > 2
    assert np.allclose(actual, sorted(expected))
    short_span_video = LabeledVideo("a", 32, (Query("", "a", "", ((3.0, 3.2),), None),))
    assert (
        len(model.build_examples(short_span_video)) == 1
    )  # no window qualifies, so the best one is used


@pytest.mark.parametrize("name", MODELS)
def test_prediction_is_invariant_to_batching_and_inference_optimization(name):
    model, _, _ = build_model(name, standardize=True)
    provider = FakeFeatureProvider(model)
    sentences = provider.get_sentences(TOKENS)
    spans, scores = model.propose_spans(model.encode_video(provider.get_video("b")), sentences)
    optimized = build_model(name, standardize=True)[0].optimize_for_inference()
    for index, sentence in enumerate(sentences):
        single_spans, single_scores = optimized.propose_spans(
            optimized.encode_video(provider.get_video("b")), [sentence]
        )
        assert torch.allclose(single_scores[0], scores[index], rtol=2e-3, atol=1e-6)
        assert np.allclose(single_spans, spans if spans.ndim == 2 else spans[index], atol=1e-5)


def test_clip_encoder_attends_over_time_and_is_order_sensitive():
    model, _, batch = build_model("dptmo")
    rows, changed = batch["rows"], batch["rows"].clone()
    changed[0, 0] = functional.normalize(torch.rand(6), dim=0)
    before, after = model.clip_encoder(rows), model.clip_encoder(changed)
    assert not torch.allclose(before[0, -1], after[0, -1])
    assert torch.equal(before[1], after[1])
    assert not torch.allclose(model.clip_encoder(rows.flip(1)).flip(1), before, atol=1e-4)


@pytest.mark.parametrize("name", ["snag", "dptmo", "mmn", "lgi", "mml"])
def test_mixed_precision_matches_float32_loss_and_gives_finite_gradients(name):
    model, _, batch = build_model(name)
    expected = sum(model(batch, 1).values())
    with torch.enable_grad(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        with torch.autocast("cpu", torch.bfloat16):
            actual = sum(model(batch, 1).values())
        actual.backward()
    assert float(actual.detach()) == pytest.approx(float(expected), rel=0.05)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
