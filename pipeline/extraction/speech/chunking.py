"""Cuts a stream of samples into chunks of speech that Whisper can transcribe independently."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from vidground.extractors.sampling import SAMPLE_RATE
from vidground.extractors.speech.voice_activity import (
    FRAME_SAMPLES,
    DetectorState,
    VoiceActivityDetector,
)
from vidground.extractors.speech.whisper_encoder import WINDOW_SAMPLES
from vidground.pipeline.decoding.audio import Samples

FRAME_SECONDS = FRAME_SAMPLES / SAMPLE_RATE
ONSET_PROBABILITY, OFFSET_PROBABILITY = 0.5, 0.35  # Silero's defaults
MIN_SPEECH_FRAMES = 8
# Single notes and barks reach 0.97, for up to half a second.
CERTAIN_PROBABILITY, CERTAIN_FRAMES = 0.98, 24
PADDING_FRAMES = 10  # before a chunk's first speech
AUDIBLE_MARGIN_FRAMES = 30  # audio that is further from speech is muted
MAX_CHUNK_FRAMES = WINDOW_SAMPLES // FRAME_SAMPLES
MIN_CHUNK_FRAMES = 3 * MAX_CHUNK_FRAMES // 4
PAUSE_FRAMES = 12  # a chunk ends in the middle of the quietest interval of this length


@dataclass(frozen=True)
class SpeechChunk:
    """At most 30 s of audio. `spans_seconds` (N, 2) are its speech, on the video's timeline."""

    start_seconds: float
    samples: Samples
    spans_seconds: NDArray[np.float64]

    @property
    def speech_seconds(self) -> float:
        return float(np.diff(self.spans_seconds).sum())

    def slice_from(self, seconds: float) -> "SpeechChunk":
        """Return the part from the first speech after `seconds`. It may have no spans."""
        spans = self.spans_seconds[self.spans_seconds[:, 1] > seconds].clip(min=seconds)
        if len(spans):
            seconds = max(seconds, spans[0, 0] - PADDING_FRAMES * FRAME_SECONDS)
        offset = round((seconds - self.start_seconds) * SAMPLE_RATE)
        return SpeechChunk(seconds, self.samples[offset:], spans)


class SpeechChunker:
    """Audio without speech is in no chunk, so Whisper cannot invent text for it."""

    def __init__(self, detector: VoiceActivityDetector) -> None:
        self._detector = detector
        self._detector_state: DetectorState | None = None
        self._samples = self._probabilities = np.zeros(0, np.float32)
        self._start_frame = 0

    def add_samples(self, samples: Samples) -> Iterator[SpeechChunk]:
        """The length of `samples` must be a multiple of FRAME_SAMPLES, except in the last call."""
        samples = np.pad(samples, (0, -len(samples) % FRAME_SAMPLES))
        probabilities, self._detector_state = self._detector(
            torch.from_numpy(samples), self._detector_state
        )
        self._samples = np.concatenate([self._samples, samples])
        self._probabilities = np.concatenate([self._probabilities, probabilities.numpy()])
        return self._iter_chunks(is_final=False)

    def flush(self) -> Iterator[SpeechChunk]:
        return self._iter_chunks(is_final=True)

    def _iter_chunks(self, is_final: bool) -> Iterator[SpeechChunk]:
        while len(spans := find_speech_spans(self._probabilities)):
            skipped_count = max(int(spans[0, 0]) - PADDING_FRAMES, 0)
            self._drop_frames(skipped_count)
            spans -= skipped_count
            if len(self._probabilities) > MAX_CHUNK_FRAMES:
                frame_count = _find_pause(self._probabilities, spans)
            elif is_final:
                frame_count = len(self._probabilities)
            else:
                return
            yield self._create_chunk(frame_count, spans[spans[:, 0] < frame_count])
            self._drop_frames(frame_count)
        # Speech may have started in the last frames.
        self._drop_frames(max(len(self._probabilities) - AUDIBLE_MARGIN_FRAMES, 0))

    def _create_chunk(self, frame_count: int, spans: NDArray[np.int64]) -> SpeechChunk:
        is_audible = np.zeros(frame_count, np.float32)
        for start, end in spans:
            is_audible[max(start - AUDIBLE_MARGIN_FRAMES, 0) : end + AUDIBLE_MARGIN_FRAMES] = 1
        samples = self._samples[: frame_count * FRAME_SAMPLES] * is_audible.repeat(FRAME_SAMPLES)
        spans_seconds = (self._start_frame + spans.clip(max=frame_count)) * FRAME_SECONDS
        return SpeechChunk(self._start_frame * FRAME_SECONDS, samples, spans_seconds)

    def _drop_frames(self, frame_count: int) -> None:
        self._samples = self._samples[frame_count * FRAME_SAMPLES :]
        self._probabilities = self._probabilities[frame_count:]
        self._start_frame += frame_count


def find_speech_spans(probabilities: NDArray[np.float32]) -> NDArray[np.int64]:
    """Return the start and end frames, (N, 2), of the runs that are speech by hysteresis.

    A run that is short and uncertain counts only next to one that is long or certain.
    """
    is_active = np.concatenate([[False], probabilities >= OFFSET_PROBABILITY, [False]])
    spans = np.flatnonzero(np.diff(is_active)).reshape(-1, 2)
    lengths = spans[:, 1] - spans[:, 0]
    peaks = np.array([probabilities[start:end].max() for start, end in spans])
    is_candidate = (lengths >= MIN_SPEECH_FRAMES) & (peaks >= ONSET_PROBABILITY)
    is_certain = is_candidate & ((lengths >= CERTAIN_FRAMES) | (peaks >= CERTAIN_PROBABILITY))
    starts, ends = spans[is_certain].T
    gaps = np.maximum(starts - spans[:, 1:], spans[:, :1] - ends)
    return spans[is_candidate & (gaps <= AUDIBLE_MARGIN_FRAMES).any(1)]


def _find_pause(probabilities: NDArray[np.float32], spans: NDArray[np.int64]) -> int:
    """Return the frame at which a chunk ends. Of similar pauses, the last is preferred."""
    candidates = probabilities[MIN_CHUNK_FRAMES:MAX_CHUNK_FRAMES]
    activity = sliding_window_view(candidates, PAUSE_FRAMES).mean(1)
    costs = activity + np.linspace(0.1, 0, len(activity))
    frame = MIN_CHUNK_FRAMES + int(costs.argmin()) + PAUSE_FRAMES // 2
    # The rest of a span that is cut must be long enough to count as speech.
    return min([frame, *(int(e) - MIN_SPEECH_FRAMES for s, e in spans if s < frame < e)])
