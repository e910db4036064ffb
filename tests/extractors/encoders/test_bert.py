"""The BERT-style encoders, with trained weights, against transformers as the reference."""

import numpy as np
import pytest
import torch
import transformers

from tests.support.tiny_models import (
    compute_min_cosine,
    create_runner,
    fetch_model_directory,
    save_model,
)
from vidground.extractors.errors import WeightsError
from vidground.extractors.registry import create_encoder, parse_encoder

SENTENCES = ["A cup of espresso on a saucer", "Apply rosé blush, then blend it. 眼影", "dog"]


@pytest.mark.parametrize("spec", ["distilbert", "bert:token_type=1", "roberta"])
def test_sentences_match_transformers(spec):
    encoder = parse_encoder(spec)
    directory = fetch_model_directory(encoder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModel.from_pretrained(directory).requires_grad_(False)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    if "token_type=1" in spec:
        batch["token_type_ids"] += 1
    states = model(**batch).last_hidden_state
    for precision, min_cosine in [("float32", 0.999999), ("auto", 0.999)]:
        encoded = create_runner(encoder, precision).encode_sentences(SENTENCES)
        for (tokens, pooled), state, mask in zip(
            encoded, states, batch.attention_mask, strict=True
        ):
            assert compute_min_cosine(tokens, state[mask.bool()]) > min_cosine
            assert compute_min_cosine(pooled, state[mask.bool()].mean(0)) > min_cosine


@pytest.mark.parametrize(("model_name", "token_limit"), [("bert", 16), ("mpnet", 14)])
def test_sentence_is_truncated_to_token_limit(tmp_path, model_name, token_limit):
    save_model(model_name, tmp_path)
    text_runner = create_runner(create_encoder("hf-text", {"weights": str(tmp_path)}))
    long, exact, empty = text_runner.encode_sentences(
        ["door " * 999, "door " * (token_limit - 2), ""]
    )
    np.testing.assert_allclose(long[0], exact[0], atol=1e-5)
    assert (len(long[0]), len(empty[0])) == (token_limit, 2)


@pytest.mark.parametrize(
    ("name", "model_name"), [("hf-text", "bert"), ("hf-text", "mpnet"), ("hf-clip-text", "clip")]
)
def test_exactly_the_truncated_sentences_are_reported(tmp_path, caplog, name, model_name):
    save_model(model_name, tmp_path)
    encoder = create_encoder(name, {"weights": str(tmp_path)})
    sentences, network = ["door " * count for count in range(1, 80)], encoder.load_network()
    network(sentences)
    lengths = [len(tokens) for tokens, _ in network(sentences)]
    expected = sentences[lengths.index(network.token_limit) + 1 :]
    assert expected and encoder.find_truncated_sentences(sentences) == expected
    assert [record.levelname for record in caplog.records] == ["WARNING"] * len(expected)


def test_legacy_pytorch_model_bin_loads(tmp_path):
    model, _ = save_model("bert", tmp_path)
    encoder = create_encoder("bert", {"weights": str(tmp_path)})
    expected = encoder.load_network()(SENTENCES)
    (tmp_path / "model.safetensors").unlink()
    path = tmp_path / "pytorch_model.bin"
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(encoder.load_network()(SENTENCES), expected)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(WeightsError, match=f"{path} is not a torch checkpoint"):
        encoder.load_network()
