"""Each speech network against its reference implementation."""

import numpy as np
import pytest
import torch

from tests.support.speech import WHISPER_WIDTH, save_whisper
from tests.support.tiny_models import save_model
from vidground.extractors.encoders.speech import TranscriptEncoder, Whisper
from vidground.extractors.errors import EncoderError, WeightsError
from vidground.extractors.runtime.runner import Runner
from vidground.extractors.speech import whisper_generation
from vidground.extractors.speech.voice_activity import (
    FRAME_SAMPLES,
    VoiceActivityDetector,
)
from vidground.extractors.speech.whisper_encoder import WINDOW_SAMPLES
from vidground.extractors.speech.whisper_generation import (
    TextSegment,
    WhisperGenerator,
    truncate_repetition_loop,
)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    directory = tmp_path_factory.mktemp("whisper")
    return directory, save_whisper(directory)


def create_samples(count):
    times = np.arange(count) / 16000
    harmonics = sum(np.sin(k * 800 * (times + np.sin(9 * times) / 40)) / k for k in range(1, 12))
    noise = np.random.default_rng(0).normal(size=count)
    return (0.2 * harmonics * np.sin(7 * times) ** 2 + 0.01 * noise).astype(np.float32)


def test_rows_are_means_of_transformers_states(whisper, device):
    from transformers import WhisperFeatureExtractor

    directory, model = whisper
    samples = create_samples(round(7.5 * 16000))
    inputs = WhisperFeatureExtractor()(samples, sampling_rate=16000, return_tensors="pt")
    states = model.model.encoder(inputs.input_features).last_hidden_state[0]
    window = torch.zeros(2, WINDOW_SAMPLES)
    window[0, : len(samples)], window[1, : len(samples)] = torch.from_numpy(samples), 1
    runner = Runner(Whisper(weights=str(directory), stride=2), device, "float32", 1)
    (rows,) = runner.encode_windows([window])
    expected = torch.stack([part.mean(0) for part in states[:375].split(100)])
    assert rows.shape == (15, WHISPER_WIDTH)
    np.testing.assert_allclose(rows[:4], expected, atol=2e-4)


@torch.inference_mode()
def test_decoder_logits_match_transformers_as_the_batch_shrinks(whisper, device):
    directory, model = whisper
    generator = torch.Generator().manual_seed(0)
    states = torch.randn(3, 1500, WHISPER_WIDTH, generator=generator)
    token_ids = torch.randint(100, (3, 6), generator=generator)
    expected = model(encoder_outputs=(states,), decoder_input_ids=token_ids).logits
    decoder = WhisperGenerator(directory).requires_grad_(False).decoder
    decoder = Whisper().optimize_network(decoder, device, torch.float32)
    cache, active = decoder.create_cache(states.clone(), 6), [0, 1, 2]
    for position in range(6):
        if position == 3:
            cache.remove_sequence(0)
            active = [2, 1]
        logits = decoder(token_ids[active, position].tolist(), cache).cpu()
        torch.testing.assert_close(logits, expected[active, position], atol=2e-3, rtol=0)


def test_tokens_match_transformers_greedy_search(whisper, monkeypatch):
    from transformers.modeling_outputs import BaseModelOutput

    directory, model = whisper
    states = 3 * torch.randn(6, 1, WHISPER_WIDTH, generator=torch.Generator().manual_seed(0))
    states = states.repeat(1, 1500, 1)
    monkeypatch.setattr(WhisperGenerator, "_parse_sequence", lambda _, s: s.token_ids)
    with torch.inference_mode():
        sequences = WhisperGenerator(directory)(states.clone(), ["de"] * 6)
    expected = model.generate(
        encoder_outputs=BaseModelOutput(states),
        language="de",
        task="transcribe",
        return_timestamps=True,
        force_unique_generate_call=True,
        max_new_tokens=24,
    )
    end_id = model.config.eos_token_id
    assert sequences == [[i for i in row[3:] if i != end_id] for row in expected.tolist()]
    assert len(set(map(tuple, sequences))) > 1


@pytest.mark.parametrize(
    ("tokens", "is_finished", "expected", "is_complete"),
    [
        ([0.0, 1, 2, 2.0, 3.0, 4, 5.0], True, [(0, 2, "word1 word2"), (3, 5, "word4")], True),
        ([0.0, 1, 2.0, 2.0], True, [(0, 2, "word1")], False),
        ([0.0, 1, 2.0, 2.0, 4], False, [(0, 2, "word1")], False),
        ([1.0, 1], True, [(1, 30, "word1")], True),
    ],
)
def test_tokens_become_segments(whisper, tokens, is_finished, expected, is_complete):
    directory, model = whisper
    offset = model.generation_config.no_timestamps_token_id + 1
    token_ids = [offset + round(50 * t) if isinstance(t, float) else t for t in tokens]
    sequence = whisper_generation._Sequence(token_ids=token_ids, is_finished=is_finished)
    result = WhisperGenerator(directory)._parse_sequence(sequence)
    assert result.segments == [TextSegment(*segment) for segment in expected]
    assert result.is_complete == is_complete


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["Stir.", "Stir.", "Now taste it."], ["Stir.", "Stir.", "Now taste it."]),
        (["Add salt.", *["Thank you very much."] * 12], ["Add salt.", "Thank you very much."]),
        (["Add salt.", "Then " + "and so on " * 30, "The end."], ["Add salt.", "Then and so on"]),
    ],
)
def test_repetition_loop_is_truncated(texts, expected):
    segments = [TextSegment(index, index + 1, text) for index, text in enumerate(texts)]
    assert [segment.text for segment in truncate_repetition_loop(segments)] == expected


def test_voice_activity_matches_the_published_model():
    # Every fifth output of silero_vad.onnx from silero-vad 6.3, run frame by frame.
    expected = torch.tensor([0.1102, 0.2699, 0.5678, 0.3927, 0.0767, 0.0234, 0.0407, 0.0286])
    samples = torch.from_numpy(create_samples(40 * FRAME_SAMPLES))
    detector = VoiceActivityDetector()
    first, state = detector(samples[: 15 * FRAME_SAMPLES], None)
    second, _ = detector(samples[15 * FRAME_SAMPLES :], state)
    torch.testing.assert_close(torch.cat([first, second])[::5], expected, atol=2e-4, rtol=0)


def test_unusable_models_and_settings_are_rejected(whisper, tmp_path):
    directory, _ = whisper
    save_model("bert", tmp_path / "bert")
    settings = {"weights": str(directory), "text_model": str(tmp_path / "bert")}
    with pytest.raises(EncoderError, match=r"language=fr.*de, en"):
        TranscriptEncoder(**settings, language="fr").load_generator("cpu", torch.float32)
    with pytest.raises(EncoderError, match="not a Whisper model"):
        Whisper(weights=str(tmp_path / "bert")).load_network()
    with pytest.raises(EncoderError, match="weights=random"):
        TranscriptEncoder(weights="random").get_weights_digest()
    save_whisper(tmp_path / "incomplete")
    (tmp_path / "incomplete" / "tokenizer.json").unlink()
    with pytest.raises(WeightsError, match="tokenizer files"):
        WhisperGenerator(tmp_path / "incomplete")
