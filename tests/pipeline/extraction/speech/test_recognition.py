from concurrent.futures import Future
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.speech import detect_loud_frames
from vidground.extractors.speech.voice_activity import VoiceActivityDetector
from vidground.extractors.speech.whisper_encoder import WINDOW_SAMPLES
from vidground.extractors.speech.whisper_generation import TextSegment, WindowTranscript
from vidground.pipeline.decoding.audio import BLOCK_SAMPLES, AudioRequest, iter_audio_blocks
from vidground.pipeline.extraction.batching import Batcher
from vidground.pipeline.extraction.speech.chunking import SpeechChunker, find_speech_spans
from vidground.pipeline.extraction.speech.recognition import VideoRecognition
from vidground.pipeline.extraction.speech.rows import get_row_texts
from vidground.storage.transcripts import Cue


def create_blocks(duration_seconds, spans_seconds):
    samples = np.zeros(round(16000 * duration_seconds), np.float32)
    for start, end in spans_seconds:
        samples[round(16000 * start) : round(16000 * end)] = 0.5
    return np.split(samples, range(BLOCK_SAMPLES, len(samples), BLOCK_SAMPLES))


def list_chunks(detector, blocks):
    chunker = SpeechChunker(detector)
    return [chunk for block in blocks for chunk in chunker.add_samples(block)] + [*chunker.flush()]


@pytest.mark.parametrize("seed", range(8))
def test_chunks_hold_all_speech_once_at_its_time(seed):
    lengths = np.random.default_rng(seed).choice([0.7, 1.1, 3, 9, 47], 24)
    spans = lengths.cumsum().reshape(-1, 2)
    blocks = create_blocks(spans[-1, 1] + seed % 2, spans)
    chunks, expected = list_chunks(detect_loud_frames, blocks), np.concatenate(blocks)
    restored = np.zeros(len(expected) + WINDOW_SAMPLES, np.float32)
    for chunk in chunks:
        assert len(chunk.samples) <= WINDOW_SAMPLES and chunk.speech_seconds > 0
        restored[round(16000 * chunk.start_seconds) :][: len(chunk.samples)] += chunk.samples
    np.testing.assert_array_equal(restored[: len(expected)], expected)


def test_isolated_uncertain_sound_is_not_speech():
    probabilities = np.zeros(500, np.float32)
    runs = [(10, 20, 0.95), (100, 110, 0.99), (120, 130, 0.6), (200, 230, 0.6), (300, 400, 0.4)]
    for start, end, probability in runs:
        probabilities[start:end] = probability
    assert find_speech_spans(probabilities).tolist() == [[100, 110], [120, 130], [200, 230]]


def test_chunks_end_in_pauses():
    spans = [(start, start + 4.4) for start in range(0, 120, 5)]
    chunks = list_chunks(detect_loud_frames, create_blocks(120, spans))
    assert len(chunks) in (4, 5)
    assert all(a.samples[-1] == b.samples[0] == 0 for a, b in pairwise(chunks))


def test_silence_noise_and_chords_are_not_speech():
    times = np.arange(BLOCK_SAMPLES) / 16000
    pitches = 220 * 2 ** (times.astype(int) % 5 / 6)
    chords = sum(np.sin(2 * np.pi * k * pitches * times) for k in (1, 1.25, 1.5, 2))
    noise = np.random.default_rng(0).normal(0, 0.1, BLOCK_SAMPLES)
    blocks = [block.astype(np.float32) for block in (0 * times, noise, chords * (-times % 1) / 5)]
    assert list_chunks(VoiceActivityDetector(), blocks) == []


def test_real_narration_is_speech_and_a_soundtrack_is_not(shared_data):
    def measure_speech_seconds(filename, duration_seconds):
        blocks = iter_audio_blocks(
            AudioRequest(shared_data / "videos" / filename, 0, duration_seconds)
        )
        return sum(chunk.speech_seconds for chunk in list_chunks(VoiceActivityDetector(), blocks))

    assert measure_speech_seconds("nasa_13013.mp4", 13) > 10
    assert measure_speech_seconds("big_buck_bunny_0_30.webm", 30) == 0


def transcribe(duration_seconds, spans_seconds, results):
    """Return the transcript, and the seconds and language of each request to Whisper."""
    requests, results = [], iter(results)

    def submit_item(_, window, is_divisible):
        requests.append((round(len(window[0]) / 16000), window[1]))
        segments, *properties = next(results)
        future = Future()
        future.set_result(WindowTranscript([TextSegment(*s) for s in segments], *properties))
        return future

    recognizer = SimpleNamespace(
        detector=detect_loud_frames, language=None, device=torch.device("cpu")
    )
    recognition = VideoRecognition(recognizer, SimpleNamespace(submit_item=submit_item))
    for block in create_blocks(duration_seconds, spans_seconds):
        recognition.add_samples(block)
    recognition.flush()
    return recognition.collect_transcript(duration_seconds), requests


def test_cues_are_trimmed_to_speech_and_text_in_a_pause_is_dropped():
    segments = [(0, 5, "first"), (5, 9, "Thanks for watching"), (9, 20, "second")]
    transcript, _ = transcribe(70, [(50, 52), (60, 63)], [(segments, "en", 1, True)])
    assert transcript.text == "first second"
    times = [(cue.start_seconds, cue.end_seconds) for cue in transcript.cues]
    np.testing.assert_allclose(times, [(50, 52), (60, 63)], atol=0.04)


def test_speech_after_an_early_stop_is_transcribed_again():
    results = [([(0, 8, "first")], "de", 1, False), ([(0, 12, "second")], "de", 1, True)]
    transcript, requests = transcribe(20, [(0, 20)], results)
    assert transcript.cues == (Cue(0, 8, "first"), Cue(8, 20, "second"))
    assert requests == [(20, None), (12, "de")]


def test_uncertain_language_follows_the_video_and_a_certain_one_is_kept():
    results = [
        ([(0, 2, "Croeso")], "cy", 0.4, True),
        ([(0, 21, "long narration")], "en", 0.99, True),
        ([(0, 4, "Guten Tag")], "de", 0.95, True),
        ([(0, 2, "Welcome")], "en", 1, True),
    ]
    transcript, requests = transcribe(90, [(0, 2), (40, 60), (80, 83)], results)
    assert (transcript.text, transcript.language) == ("Welcome long narration Guten Tag", "en")
    assert [language for _, language in requests] == [None, None, None, "en"]


def test_row_texts_are_the_cues_around_each_row():
    cues = [Cue(1, 2, "a"), Cue(2.5, 3.2, "b"), Cue(7.5, 7.6, "c")]
    assert get_row_texts(cues, 7.6, 1, 0) == ["", "a", "b", "b", "", "", "", "c"]
    assert get_row_texts(cues, 7.6, 1, 1) == ["a", "a b", "a b", "b", "b", "", "c", "c"]


@pytest.mark.parametrize(("is_divisible", "max_size"), [(False, 6), (True, 3)])
def test_short_queue_is_divided_among_idle_workers(is_divisible, max_size):
    class BatchSizeRunner:
        batch_size = 8

        def encode_windows(self, windows):
            return [len(windows)] * len(windows)

    batcher, runner = Batcher(2, 1), BatchSizeRunner()
    with batcher.register_producer():
        futures = [batcher.submit_item(runner, i, is_divisible=is_divisible) for i in range(6)]
    sizes = [future.result() for future in futures]
    batcher.close()
    assert max(sizes) == max_size
