"""The `small` presets scale with the training data, and the `paper` presets do not."""

import numpy as np
import pytest

from vidground.grounding.evaluation.metrics import compute_iou
from vidground.grounding.inference.grounder import load_run
from vidground.grounding.models.base import LabeledVideo
from vidground.grounding.models.presets import MODELS
from vidground.grounding.models.registry import resolve_settings
from vidground.grounding.models.sliding_window.proposals import generate_sliding_windows
from vidground.pipeline.annotations import Query


def derive_settings(model, duration, lengths, stride_seconds=1, preset="small", **overrides):
    query = Query("1", "a", "door", tuple((0, length) for length in lengths), duration)
    videos = [LabeledVideo("a", duration, (query,))]
    settings = resolve_settings(model, preset, overrides)
    derived = MODELS[model].network.derive_settings(settings, videos, stride_seconds)
    assert resolve_settings(model, overrides=derived.model_dump(mode="json")) == derived
    return derived


@pytest.mark.parametrize("model", ["dptmo", "mmn", "lgi", "mml", "mac", "tall"])
def test_paper_presets_are_independent_of_the_data(model):
    assert derive_settings(model, 900, [36], preset="paper") == resolve_settings(model, "paper")


@pytest.mark.parametrize(
    ("duration", "span_seconds", "stride_seconds", "expected"),
    [(30, 8, 1, 32), (900, 36, 1, 64), (7200, 4, 1, 128), (7200, 4, 0, 128), (96, 1, 2, 48)],
)
def test_clip_count_resolves_the_median_span(duration, span_seconds, stride_seconds, expected):
    settings = derive_settings("mmn", duration, [span_seconds], stride_seconds)
    assert (settings.clips, settings.dense_clips) == (expected, 8 if expected == 32 else 4)


@pytest.mark.parametrize("median_seconds", [0.05, 0.5, 8, 36, 20_000])
def test_derived_windows_cover_most_spans(median_seconds):
    rng, duration = np.random.default_rng(0), 40 * median_seconds
    lengths = median_seconds * rng.lognormal(0, 0.8, 100)
    settings = derive_settings("mml", duration, lengths)
    starts = rng.uniform(0, duration - lengths)
    spans = np.stack([starts, starts + lengths], 1)
    for frame_counts in (settings.window_frames, settings.training_window_frames):
        windows = generate_sliding_windows(duration, frame_counts, settings)
        assert (compute_iou(spans[:, None], windows).max(1) > 0.5).mean() > 0.95


def test_explicit_values_are_kept():
    settings = derive_settings("dptmo", 900, [36], clips="48")
    assert (settings.clips, settings.dense_clips) == (48, 8)
    settings = derive_settings("mml", 900, [36], window_frames="50,100")
    assert (settings.frames_per_second, settings.window_frames) == (25, (50, 100))
    assert 36 * 25 in settings.training_window_frames


@pytest.mark.usefixtures("no_plots")
def test_run_resumes_with_the_values_that_it_stored(dataset, tmp_path):
    released_values = {"frames_per_second": 25, "training_window_frames": (64, 128, 256, 512)}
    dataset.train("tall", tmp_path, settings=released_values)
    assert dataset.train("tall", tmp_path, settings={"epochs": 2}).epochs == 2
    assert dict(load_run(tmp_path, "cpu").settings).items() >= released_values.items()
