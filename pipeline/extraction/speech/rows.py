"""The rows of the speech encoders, by the time rule."""

from collections.abc import Sequence
from concurrent.futures import Future
from itertools import batched

import numpy as np

from vidground.extractors.encoders.speech import TranscriptEncoder, Whisper
from vidground.extractors.runtime.runner import Features, Runner
from vidground.extractors.sampling import SAMPLE_RATE
from vidground.extractors.speech.whisper_encoder import WINDOW_SAMPLES
from vidground.pipeline.decoding.audio import Samples
from vidground.pipeline.extraction.batching import Batcher
from vidground.pipeline.extraction.speech.recognition import pad_to_window
from vidground.storage.records import get_row_count, get_row_spans
from vidground.storage.transcripts import Cue

TEXTS_PER_CALL = 128
MAX_ROW_CHARACTERS = 2000  # more than a sentence encoder reads


class StateEncoding:
    """One video's `whisper` rows. The rows of a window whose samples are all zero are zero."""

    def __init__(self, runner: Runner, batcher: Batcher) -> None:
        assert isinstance(runner.encoder, Whisper)
        self._runner, self._encoder, self._batcher = runner, runner.encoder, batcher
        self._samples = np.zeros(0, np.float32)
        self._window_index = 0
        self._rows_by_window: dict[int, Future[Features]] = {}

    def add_samples(self, samples: Samples) -> None:
        self._samples = np.concatenate([self._samples, samples])
        while len(self._samples) >= WINDOW_SAMPLES:
            self._submit_window()

    def flush(self) -> None:
        while len(self._samples):
            self._submit_window()

    def collect_rows(self, duration_seconds: float, width: int) -> Features:
        row_count = get_row_count(duration_seconds, self._encoder.stride)
        rows, rows_per_window = (
            np.zeros((row_count, width), np.float32),
            self._encoder.rows_per_window,
        )
        for index, future in self._rows_by_window.items():
            destination = rows[index * rows_per_window :][:rows_per_window]
            destination[:] = future.result()[: len(destination)]
        return rows

    def _submit_window(self) -> None:
        index, samples = self._window_index, self._samples[:WINDOW_SAMPLES]
        if samples.any():
            window = [pad_to_window(samples), pad_to_window(np.ones_like(samples))]
            self._rows_by_window[index] = self._batcher.submit(self._runner, window)
        period = self._encoder.rows_per_window * self._encoder.stride * SAMPLE_RATE
        self._samples = self._samples[round((index + 1) * period) - round(index * period) :]
        self._window_index += 1


class TextEmbedder:
    """Computes `transcript` rows on a `Batcher`'s threads, which bounds the concurrency."""

    batch_size = 1

    def __init__(self, encoder: TranscriptEncoder, sentence_runner: Runner) -> None:
        self._encoder, self._runner = encoder, sentence_runner
        # It also validates the network before any video is decoded.
        self._width = self.encode_windows([["text"]])[0].shape[1]

    def encode_windows(self, windows: Sequence[Sequence[str]]) -> list[Features]:
        """Map each group of texts to unit vectors, (texts, D)."""
        groups = (
            np.stack([pooled for _, pooled in self._runner.encode_sentences(texts)])
            for texts in windows
        )
        return [
            vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
            for vectors in groups
        ]

    def compute_rows(
        self, cues: Sequence[Cue], duration_seconds: float, batcher: Batcher
    ) -> Features:
        texts = get_row_texts(cues, duration_seconds, self._encoder.stride, self._encoder.context)
        unique_texts = sorted(set(texts) - {""}, key=lambda text: (len(text), text))
        futures = [batcher.submit_item(self, g) for g in batched(unique_texts, TEXTS_PER_CALL)]
        zero_row = np.zeros((1, self._width), np.float32)
        vectors = np.concatenate([zero_row, *(future.result() for future in futures)])
        index_by_text = {text: index for index, text in enumerate(["", *unique_texts])}
        return vectors[[index_by_text[text] for text in texts]]


def get_row_texts(
    cues: Sequence[Cue], duration_seconds: float, stride_seconds: float, context_seconds: float
) -> list[str]:
    """Return each row's text: the cues that overlap its span, widened by `context_seconds`."""
    row_count = get_row_count(duration_seconds, stride_seconds)
    starts, ends = get_row_spans(row_count, stride_seconds, duration_seconds).round(9).T
    texts = [""] * row_count
    for cue in cues:
        first = ends.searchsorted(round(cue.start_seconds - context_seconds, 9), side="right")
        for index in range(first, starts.searchsorted(round(cue.end_seconds + context_seconds, 9))):
            if len(texts[index]) < MAX_ROW_CHARACTERS:
                texts[index] = f"{texts[index]} {cue.text[:MAX_ROW_CHARACTERS]}".lstrip()
    return texts
