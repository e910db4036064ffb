"""Speech recognition: chunks of many videos share batches, and each video collects its cues."""

from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from itertools import batched
from threading import Event

import numpy as np
import torch

from vidground.extractors.encoders.speech import TranscriptEncoder
from vidground.extractors.runtime.devices import translate_memory_errors
from vidground.extractors.runtime.precision import Precision
from vidground.extractors.runtime.runner import Runner
from vidground.extractors.speech.voice_activity import VoiceActivityDetector
from vidground.extractors.speech.whisper_encoder import WINDOW_SAMPLES
from vidground.extractors.speech.whisper_generation import TextSegment, WindowTranscript
from vidground.pipeline.decoding.audio import Samples
from vidground.pipeline.extraction.batching import Batcher
from vidground.pipeline.extraction.speech.chunking import SpeechChunk, SpeechChunker
from vidground.storage.transcripts import Cue, Transcript

BATCH_SIZES = {"cpu": 16, "cuda": 64}
MIN_LANGUAGE_PROBABILITY = 0.8  # a chunk below this is transcribed in its video's main language
MAX_DEFERRED_CHUNKS = 16
# Speech after a chunk's last segment is transcribed again if it lasts this long.
MIN_REMAINDER_SECONDS, MIN_REMAINDER_SECONDS_IF_COMPLETE = 0.5, 2.0
MIN_PROGRESS_SECONDS = 1.0  # of a remainder, which bounds the number of retries
TIMESTAMP_TOLERANCE_SECONDS = 0.5


def pad_to_window(samples: Samples) -> torch.Tensor:
    return torch.from_numpy(np.pad(samples, (0, WINDOW_SAMPLES - len(samples))))


class Recognizer:
    """Transcribes a `Batcher`'s batches, on several threads. `runner` has Whisper's encoder."""

    def __init__(
        self, runner: Runner, precision: Precision, batch_size: int | None, stopping: Event
    ) -> None:
        assert isinstance(runner.encoder, TranscriptEncoder)
        self.device, self.language = runner.device, runner.encoder.language
        self.batch_size = batch_size or BATCH_SIZES[self.device.type]
        self.detector = VoiceActivityDetector()
        self._runner, self._stopping = runner, stopping
        is_half = self.device.type == "cuda" and precision == "auto"
        with translate_memory_errors("Loading Whisper's decoder", "Use a smaller model"):
            self._generator = runner.encoder.load_generator(
                self.device, torch.float16 if is_half else torch.float32
            )

    def encode_windows(
        self, windows: Sequence[tuple[Samples, str | None]]
    ) -> list[WindowTranscript]:
        """Each window is a chunk's samples, and its language or None."""
        states = []
        for group in batched(windows, self._runner.batch_size):
            self._raise_if_stopping()
            states += self._runner.encode_windows([[pad_to_window(s)] for s, _ in group])
        activity = f"Transcribing {len(windows)} chunks on {self.device}"
        with translate_memory_errors(activity, "Lower --batch-size"), torch.inference_mode():
            languages = [language for _, language in windows]
            return self._generator(
                torch.from_numpy(np.stack(states)), languages, self._raise_if_stopping
            )

    def _raise_if_stopping(self) -> None:
        """The engine waits for its running batches, and on a CPU one can take minutes."""
        if self._stopping.is_set():
            raise CancelledError


class VideoRecognition:
    """One video's transcription. It holds only the audio of chunks that are still in progress."""

    def __init__(self, recognizer: Recognizer, batcher: Batcher) -> None:
        self._recognizer, self._batcher = recognizer, batcher
        self._chunker = SpeechChunker(recognizer.detector)
        self._pending: deque[tuple[SpeechChunk, Future[WindowTranscript]]] = deque()
        self._deferred: deque[tuple[SpeechChunk, WindowTranscript]] = deque()
        self._seconds_by_language: Counter[str] = Counter()
        self._cues: list[Cue] = []

    def add_samples(self, samples: Samples) -> None:
        for chunk in self._chunker.add_samples(samples):
            self._submit_chunk(chunk, self._recognizer.language)
        while self._pending and self._pending[0][1].done():
            self._receive_result()

    def flush(self) -> None:
        for chunk in self._chunker.flush():
            self._submit_chunk(chunk, self._recognizer.language)

    def collect_transcript(self, duration_seconds: float) -> Transcript:
        """Wait for the remaining chunks. Call it after `flush`."""
        while self._pending:
            self._receive_result()
            if not self._pending:
                self._resolve_deferred_chunks()
        cues = (
            Cue(cue.start_seconds, min(cue.end_seconds, duration_seconds), cue.text)
            for cue in sorted(self._cues, key=lambda cue: cue.start_seconds)
            if cue.start_seconds < duration_seconds
        )
        return Transcript(tuple(cues), "whisper", self._get_main_language() if self._cues else None)

    def _submit_chunk(self, chunk: SpeechChunk, language: str | None) -> None:
        is_cpu = self._recognizer.device.type == "cpu"
        window = chunk.samples, language
        future = self._batcher.submit_item(self._recognizer, window, is_divisible=is_cpu)
        self._pending.append((chunk, future))

    def _receive_result(self) -> None:
        chunk, future = self._pending.popleft()
        result = future.result()
        weight = round(1000 * result.language_probability * chunk.speech_seconds)
        self._seconds_by_language[result.language] += weight
        if result.language_probability >= MIN_LANGUAGE_PROBABILITY:
            self._accept_result(chunk, result)
            return
        self._deferred.append((chunk, result))
        if len(self._deferred) > MAX_DEFERRED_CHUNKS:
            self._resolve_deferred_chunks()

    def _get_main_language(self) -> str:
        return self._seconds_by_language.most_common(1)[0][0]

    def _resolve_deferred_chunks(self) -> None:
        while self._deferred:
            chunk, result = self._deferred.popleft()
            if result.language == (language := self._get_main_language()):
                self._accept_result(chunk, result)
            else:
                self._submit_chunk(chunk, language)

    def _accept_result(self, chunk: SpeechChunk, result: WindowTranscript) -> None:
        self._cues += filter(None, (align_segment(segment, chunk) for segment in result.segments))
        if not result.segments or result.segments[-1].end_seconds < MIN_PROGRESS_SECONDS:
            return
        remainder = chunk.slice_from(chunk.start_seconds + result.segments[-1].end_seconds)
        if remainder.speech_seconds >= (
            MIN_REMAINDER_SECONDS_IF_COMPLETE if result.is_complete else MIN_REMAINDER_SECONDS
        ):
            self._submit_chunk(remainder, result.language)


def align_segment(segment: TextSegment, chunk: SpeechChunk) -> Cue | None:
    """Trim `segment` to the speech in it, since Whisper's times include the adjacent pauses.

    Returns None if the segment has no words, or is not near any speech.
    """
    start = chunk.start_seconds + segment.start_seconds
    end = chunk.start_seconds + segment.end_seconds
    spans = chunk.spans_seconds
    overlaps = np.minimum(spans[:, 1], end) - np.maximum(spans[:, 0], start)
    if overlaps.max() < -TIMESTAMP_TOLERANCE_SECONDS or not any(map(str.isalnum, segment.text)):
        return None
    # A short overlap belongs to the neighboring segment.
    is_covered = overlaps >= np.minimum(np.diff(spans)[:, 0] / 2, TIMESTAMP_TOLERANCE_SECONDS)
    if is_covered.any():
        start, end = max(start, spans[is_covered][0, 0]), min(end, spans[is_covered][-1, 1])
    return Cue(round(float(start), 3), round(float(end), 3), segment.text)
