"""Invariants of every encoder in the registry."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.tiny_models import (
    compute_min_cosine,
    create_runner,
    load_photo_frames,
    requires_parser,
    save_glove,
    save_model,
)
from vidground.extractors import classifiers
from vidground.extractors.base import VideoEncoder
from vidground.extractors.errors import EncoderError
from vidground.extractors.registry import create_encoder, get_encoder_types
from vidground.extractors.sampling import Resize

ENCODER_NAMES = list(get_encoder_types())
VIDEO_ENCODER_NAMES = [
    name for name in ENCODER_NAMES if issubclass(get_encoder_types()[name], VideoEncoder)
]
TEXT_ENCODER_NAMES = [name for name in ENCODER_NAMES if get_encoder_types()[name].kind == "text"]

# These only reduce run time: smaller settings, and smaller frames for networks that accept them.
REDUCED_SETTINGS = {
    "ade20k": {"short_side": 64},
    "concepts": {"frames": 4},
    "i3d": {"frames": 9},
    "i3d-flow": {"frames": 9, "updates": 1},
    "tsm": {"frames": 8},
    "x3d": {"size": "xs"},
}
FRAME_SIZES = {
    "concepts": 64,
    "i3d": 64,
    "i3d-flow": 128,
    "i3d-r50": 200,
    "slowfast": 200,
    "tsm": 64,
}
TINY_MODELS = {
    "hf-ade20k": "segformer",
    "hf-clip": "clip",
    "hf-image": "vit-classifier",
    "hf-video": "videomae",
    "hf-clip-text": "clip",
    "siglip-text": "clip",
}


@pytest.mark.parametrize("name", ENCODER_NAMES)
def test_encoder_metadata_is_complete(name):
    encoder = create_encoder(name, {})
    assert encoder.summary and encoder.get_weight_source().license and encoder.revision >= 1
    assert encoder.get_weight_source().origin.startswith(("https://", "http://"))
    assert create_encoder(name, encoder.settings) == encoder
    assert all(field.description for field in type(encoder).model_fields.values())
    for paired_encoder in encoder.get_paired_encoders():
        assert (paired_encoder.name, paired_encoder.kind) == (f"{name}-text", "text")


@pytest.mark.parametrize("name", ENCODER_NAMES)
def test_invalid_setting_error_names_the_key(name):
    for key in [
        *get_encoder_types()[name].model_fields.keys() - {"weights", "model", "text_model"},
        "unknown_key",
    ]:
        for value in ["-1", "nan", "inf", "1e9", "much", ""]:
            with pytest.raises(EncoderError, match=key):
                create_encoder(name, {key: value})


@pytest.mark.parametrize("name", ENCODER_NAMES)
def test_missing_weights_error_names_the_path(name, tmp_path, monkeypatch):
    monkeypatch.setenv("VIDGROUND_CACHE", str(tmp_path))
    assert not create_encoder(name, {}).has_local_weights()
    with pytest.raises(EncoderError, match="nonexistent"):
        create_encoder(name, {"weights": str(tmp_path / "nonexistent")}).get_weights_digest()


def create_untrained_encoder(name, directory, monkeypatch):
    settings = {"weights": "random", **REDUCED_SETTINGS.get(name, {})}
    if name in TINY_MODELS:
        save_model(TINY_MODELS[name], directory)
        monkeypatch.setattr(
            "vidground.extractors.weights.hub.HubModel.fetch_config_directory",
            lambda self: directory,
        )
        settings["model"] = "some/model"
    return create_encoder(name, settings)


@pytest.mark.parametrize("name", VIDEO_ENCODER_NAMES)
def test_optimized_video_rows_match_eager(name, tmp_path, monkeypatch):
    """One window through the eager network, and in a batch of 2 through an optimized one."""
    monkeypatch.setenv("VIDGROUND_CACHE", str(tmp_path))
    # The synthetic label files do not have the published files' checksums.
    monkeypatch.setattr(
        "vidground.extractors.weights.sources.Download._get_cache_error", lambda self: None
    )
    for labels, count in [(classifiers.SPORTS_1M, 487), (classifiers.ADE20K, 150)]:
        labels.path.parent.mkdir(exist_ok=True)
        labels.path.write_text("Name\n" * (count + labels.filename.endswith(".csv")))
    encoder = create_untrained_encoder(name, tmp_path / "model", monkeypatch)
    resize, window = encoder.get_resize(), encoder.get_window()
    assert isinstance(resize, Resize) and window.stride_seconds == encoder.stride
    size = (
        (FRAME_SIZES[name],) * 2
        if name in FRAME_SIZES
        else resize.crop or resize.get_scaled_size(48, 64)
    )
    frames = [
        Image.fromarray(frame).resize(size[::-1]) for frame in load_photo_frames(window.frame_count)
    ]
    photo_pixels = np.stack(frames)
    noise_pixels = np.random.default_rng(0).integers(0, 256, photo_pixels.shape, np.uint8)

    eager_rows = encoder.load_network()(torch.tensor(photo_pixels[None])).reshape(
        window.row_count, -1
    )
    torch.rand(1)  # the weights must not depend on the caller's random state
    optimized_runner = create_runner(encoder, "auto")
    optimized_runner.batch_size = 2
    windows = [torch.from_numpy(noise_pixels), torch.from_numpy(photo_pixels)]
    with ThreadPoolExecutor(1) as pool:
        noise_rows, rows = pool.submit(optimized_runner.encode_windows, windows).result()
    assert rows.shape == (window.row_count, encoder.get_feature_width())
    assert compute_min_cosine(rows, eager_rows) > 0.999
    stored = np.stack([rows, noise_rows]).astype(np.float16)
    assert np.isfinite(stored).all()
    assert np.linalg.norm(rows - eager_rows.numpy()) < np.linalg.norm(rows - noise_rows) / 4

    classifier = encoder.load_classifier()
    assert encoder.may_have_classifier() == (classifier is not None)
    if classifier:
        probabilities = classifier.compute_probabilities(torch.tensor(rows))
        assert probabilities.shape == (window.row_count, len(classifier.labels))
        assert probabilities.min() >= 0 and probabilities.max() <= 1


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[requires_parser] * (name == "verb-object"))
        for name in TEXT_ENCODER_NAMES
    ],
)
def test_text_features_are_independent_of_batch(name, tmp_path):
    save_model(TINY_MODELS.get(name, "bert"), tmp_path)
    save_glove(tmp_path / "glove.6B.300d.txt")
    text_runner = create_runner(create_encoder(name, {"weights": str(tmp_path)}))
    sentences = ["a person eats a sandwich", "a person opens the door and eats a sandwich", "门"]
    batched = text_runner.encode_sentences(sentences)
    assert not np.allclose(batched[0][1], batched[1][1])
    for sentence, (tokens, pooled) in zip(sentences, batched, strict=True):
        assert (tokens.ndim, pooled.ndim) == (2, 1) and len(tokens)
        assert np.isfinite(tokens).all() and np.isfinite(pooled).all()
        (unbatched,) = text_runner.encode_sentences([sentence])
        torch.testing.assert_close(unbatched, (tokens, pooled), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", TEXT_ENCODER_NAMES)
def test_text_encoder_rejects_random_weights(name):
    with pytest.raises(EncoderError, match="does not support weights=random"):
        create_encoder(name, {"weights": "random"}).get_weights_digest()
