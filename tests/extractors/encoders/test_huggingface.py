"""The hf-* encoders match transformers' processor and model, or reject the model."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

from tests.support.tiny_models import (
    compute_min_cosine,
    create_runner,
    encode_frames,
    fetch_model_directory,
    load_photo_frames,
    save_model,
)
from vidground.extractors.errors import EncoderError
from vidground.extractors.registry import create_encoder, parse_encoder

SENTENCES = ["a person opens the door and eats a sandwich", "door", "the person eats"]


def preprocess_frames(processor, frames):
    return next(iter(processor(frames, return_tensors="pt").values()))


@pytest.mark.parametrize(
    ("name", "model_name", "reference"),
    [
        ("hf-image", "vit", lambda m, x: m(x).last_hidden_state[:, 0]),
        ("hf-image", "bgr", lambda m, x: m(x).last_hidden_state[:, 0]),
        ("hf-image", "vit-classifier", lambda m, x: m.vit(x).last_hidden_state[:, 0]),
        ("hf-image", "convnext", lambda m, x: m(x).pooler_output),
        ("hf-clip", "clip", lambda m, x: m.get_image_features(x).pooler_output),
        ("hf-video", "videomae", lambda m, x: m.fc_norm(m.videomae(x).last_hidden_state.mean(1))),
        ("hf-video", "timesformer", lambda m, x: m.timesformer(x).last_hidden_state[:, 0]),
        ("hf-video", "vivit", lambda m, x: m(x).last_hidden_state[:, 0]),
        ("hf-video", "vjepa2", lambda m, x: m(x).last_hidden_state.mean(1)),
        (
            "hf-ade20k",
            "segformer",
            lambda m, x: (
                functional.interpolate(m(x).logits, (64, 64), mode="bilinear")
                .softmax(1)
                .mean((2, 3))
                .amax(0, keepdim=True)
            ),
        ),
    ],
)
def test_frames_match_transformers(tmp_path, name, model_name, reference):
    model, processor = save_model(model_name, tmp_path)
    encoder = create_encoder(name, {"weights": str(tmp_path)})
    frames = load_photo_frames(encoder.get_window().frame_count)
    expected = reference(model, preprocess_frames(processor, frames))[0]
    assert expected.shape == (encoder.get_feature_width(),)
    np.testing.assert_allclose(encode_frames(encoder, frames), expected, atol=2e-3)
    assert encoder.settings["model"] is None


def test_masked_autoencoder_is_deterministic(tmp_path):
    save_model("mae", tmp_path)
    network = create_encoder("hf-image", {"weights": str(tmp_path)}).load_network()
    windows = torch.randint(0, 256, (1, 1, 32, 32, 3), dtype=torch.uint8)
    torch.testing.assert_close(network(windows), network(windows))


def test_classifier_uses_the_model_head(tmp_path):
    model, processor = save_model("videomae", tmp_path)
    encoder, frames = create_encoder("hf-video", {"weights": str(tmp_path)}), load_photo_frames(4)
    actual = encoder.load_classifier().compute_probabilities(
        torch.tensor(encode_frames(encoder, frames))
    )
    expected = model(preprocess_frames(processor, frames)).logits[0].softmax(0)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_paired_text_tower_matches_transformers(tmp_path):
    model, _ = save_model("clip", tmp_path)
    (tower,) = create_encoder(
        "hf-clip", {"weights": str(tmp_path), "dtype": "float32"}
    ).get_paired_encoders()
    assert (tower.name, tower.dtype) == ("hf-clip-text", "float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for sentence, (_, pooled) in zip(
        SENTENCES, create_runner(tower).encode_sentences(SENTENCES), strict=True
    ):
        ids = tokenizer(sentence, return_tensors="pt").input_ids
        np.testing.assert_allclose(pooled, model.get_text_features(ids).pooler_output[0], atol=1e-4)


@pytest.mark.parametrize(
    ("model_name", "submodule_name"),
    [("bert", "bert"), ("t5", "encoder"), ("t5-encoder", "encoder")],
)
def test_text_matches_transformers(tmp_path, model_name, submodule_name):
    model, _ = save_model(model_name, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    encoder = create_encoder("hf-text", {"weights": str(tmp_path), "pooling": "cls"})
    for sentence, (tokens, pooled) in zip(
        SENTENCES, create_runner(encoder).encode_sentences(SENTENCES), strict=True
    ):
        ids = tokenizer(sentence, return_tensors="pt").input_ids
        expected = getattr(model, submodule_name)(input_ids=ids).last_hidden_state[0]
        np.testing.assert_allclose(tokens, expected, atol=1e-4)
        np.testing.assert_array_equal(pooled, tokens[0])


@pytest.mark.parametrize(
    ("name", "model_name", "message"),
    [
        ("hf-image", "bert", "use hf-text"),
        ("hf-image", "clip", "use hf-clip"),
        ("hf-image", "videomae", "use hf-video"),
        ("hf-clip", "vit", "use hf-image"),
        ("hf-text", "gpt2", "not a text encoder"),
        ("bert", "vit", "not a text encoder"),
        ("hf-ade20k", "cityscapes", "150 classes"),
        ("hf-image", "padded", "does more than"),
        ("hf-image", "wrong-size", "cannot run on frames alone"),
    ],
)
def test_unsupported_model_is_rejected(tmp_path, name, model_name, message):
    save_model(model_name, tmp_path)
    with pytest.raises(EncoderError, match=message):
        create_encoder(name, {"weights": str(tmp_path)}).load_network()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", b"<html>", "Cannot load"),
        ("model.safetensors", None, "not a directory with"),
        ("config.json", b"{", "Cannot load"),
        ("config.json", b'{"model_type": "new", "auto_map": {"AutoConfig": "a.B"}}', "custom code"),
        ("preprocessor_config.json", None, "Cannot load"),
    ],
)
def test_corrupt_model_directory_is_rejected(tmp_path, file, content, message):
    save_model("vit", tmp_path)
    (tmp_path / file).unlink()
    if content:
        (tmp_path / file).write_bytes(content)
    with pytest.raises(EncoderError, match=message):
        create_encoder("hf-image", {"weights": str(tmp_path)}).load_network()


def test_missing_tensors_are_rejected(tmp_path):
    model, _ = save_model("vit", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    state = {k: v for k, v in model.state_dict().items() if not k.startswith("layernorm.")}
    torch.save(state, tmp_path / "pytorch_model.bin")
    with pytest.raises(EncoderError, match="2 tensors are missing"):
        create_encoder("hf-image", {"weights": str(tmp_path)}).load_network()


@pytest.mark.parametrize("model", ["./directory", "/models/vit", "a/b/c", "../x", "two words", ""])
def test_invalid_model_id_is_rejected(model):
    with pytest.raises(EncoderError, match="weights=DIRECTORY"):
        create_encoder("hf-image", {"model": model})


@pytest.mark.parametrize(
    ("name", "model_name"),
    [
        ("hf-image", "Dinov2Model"),
        ("hf-clip", "CLIPModel"),
        ("hf-video", "VideoMAEForVideoClassification"),
        ("hf-ade20k", "SegformerForSemanticSegmentation"),
    ],
)
def test_default_model_with_random_weights_needs_no_download(monkeypatch, name, model_name):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    encoder = parse_encoder(f"{name}:weights=random")
    size = encoder.get_resize().crop or encoder.get_resize().size
    with torch.device("meta"):  # computes only shapes
        network = encoder.load_network()
        rows = network(
            torch.empty(2, encoder.get_window().frame_count, *size, 3, dtype=torch.uint8)
        )
    assert type(network.model).__name__ == model_name
    assert rows.shape == (2, encoder.get_feature_width())


@pytest.mark.parametrize("repo", ["facebook/dinov2-small", "timm/resnet50.a1_in1k"])
def test_trained_image_models_match_transformers(repo):
    from PIL import Image

    encoder, frames = parse_encoder(f"hf-image:model={repo}"), load_photo_frames(1)
    directory = fetch_model_directory(encoder)
    processor = transformers.AutoImageProcessor.from_pretrained(directory)
    model = transformers.AutoModel.from_pretrained(directory).requires_grad_(False)
    expected = model(preprocess_frames(processor, [Image.fromarray(frames[0])])).pooler_output[0]
    row = encode_frames(encoder, frames, "auto")
    assert compute_min_cosine(row, expected) > 0.999
    if repo.startswith("timm"):
        classifier = encoder.load_classifier()
        assert (
            "espresso"
            in classifier.labels[classifier.compute_probabilities(torch.tensor(row)).argmax()]
        )
    else:
        assert not encoder.may_have_classifier()
