"""Greedy transcription of a batch of windows, with Whisper's timestamp tokens."""

import math
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from vidground.extractors.errors import EncoderError, WeightsError
from vidground.extractors.huggingface.loading import load_model, translate_loading_errors
from vidground.extractors.speech.whisper_decoder import StepDecoder
from vidground.extractors.speech.whisper_encoder import STATE_SECONDS, WINDOW_SECONDS

# These are the defaults of OpenAI's implementation.
MAX_TOKENS = 224
MAX_FIRST_TIMESTAMP_INDEX = 50
MAX_NO_SPEECH_PROBABILITY = 0.6
MIN_MEAN_LOG_PROBABILITY = -1.0
MAX_COMPRESSION_RATIO = 2.4  # text that compresses better is a repetition loop

_REPETITION = re.compile(r"(.+?)\1{3,}")
_REPETITIONS_IN_LOOP = 3


@dataclass(frozen=True)
class TextSegment:
    """The times are relative to the window's start."""

    start_seconds: float
    end_seconds: float
    text: str


@dataclass(frozen=True)
class WindowTranscript:
    """Unless `is_complete`, Whisper stopped before the end of the window's speech."""

    segments: list[TextSegment]
    language: str
    language_probability: float
    is_complete: bool


@dataclass
class _Sequence:
    language: str = "en"
    language_probability: float = 1.0
    no_speech_probability: float = 0.0
    log_probability: float = 0.0
    token_ids: list[int] = field(default_factory=list)  # after the prompt
    is_finished: bool = False


class WhisperGenerator(nn.Module):
    """Threads may share one."""

    suppression_bias: Tensor

    def __init__(self, directory: Path) -> None:
        from transformers import AutoTokenizer, GenerationConfig, WhisperForConditionalGeneration

        super().__init__()
        model = load_model(WhisperForConditionalGeneration, directory)
        self.decoder = StepDecoder(model.model.decoder, model.proj_out)
        with translate_loading_errors(directory):
            tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
            config = GenerationConfig.from_pretrained(directory).to_dict()
        if "no_timestamps_token_id" not in config or len(tokenizer) < config["eos_token_id"]:
            raise WeightsError(
                f"{directory} lacks the tokenizer files or the generation_config.json of a Whisper "
                "model. Copy them from the model that it was fine-tuned from."
            )
        self._tokenizer = tokenizer.backend_tokenizer
        self._start_id, self._end_id = config["decoder_start_token_id"], config["eos_token_id"]
        self._no_speech_id = config["no_timestamps_token_id"] - 1
        self._first_timestamp_id = config["no_timestamps_token_id"] + 1
        self._transcribe_id = config.get("task_to_id", {}).get("transcribe")
        language_ids = config.get("lang_to_id", {}) if config.get("is_multilingual") else {}
        self._language_ids = {token.strip("<|>"): id_ for token, id_ in language_ids.items()}
        bias = torch.zeros(model.config.vocab_size)
        bias[config.get("suppress_tokens") or []] = -math.inf
        bias[self._end_id + 1 : self._first_timestamp_id] = -math.inf  # the prompt's tokens
        self.register_buffer("suppression_bias", bias)
        self._max_tokens = min(MAX_TOKENS, model.config.max_target_positions // 2)

    def validate_language(self, language: str | None) -> None:
        if language and language not in (languages := self._language_ids or ["en"]):
            raise EncoderError(
                f"This Whisper model does not support language={language}. "
                f"Choose from: {', '.join(sorted(languages))}."
            )

    def forward(
        self,
        states: Tensor,
        languages: Sequence[str | None],
        on_step: Callable[[], None] = lambda: None,
    ) -> list[WindowTranscript]:
        """Transcribe `states` (B, 1500, D), which are overwritten. A None language is detected.

        `on_step` is called before each token, and may raise to cancel the batch.
        """
        cache = self.decoder.create_cache(states, self._max_tokens + 3)
        sequences = [_Sequence() for _ in languages]
        logits = self.decoder([self._start_id] * len(sequences), cache)
        no_speech_probabilities = logits.softmax(1)[:, self._no_speech_id].tolist()
        for sequence, probability in zip(sequences, no_speech_probabilities, strict=True):
            sequence.no_speech_probability = probability
        if self._language_ids:
            self._assign_languages(sequences, languages, logits)
            self.decoder([self._language_ids[s.language] for s in sequences], cache)
            logits = self.decoder([self._transcribe_id] * len(sequences), cache)
        active = list(sequences)
        for _ in range(self._max_tokens):
            on_step()
            self._append_tokens(active, logits)
            for index in reversed(range(len(active))):
                if active[index].is_finished:
                    cache.remove_sequence(index)
                    active[index] = active[-1]
                    active.pop()
            if not active:
                break
            logits = self.decoder([sequence.token_ids[-1] for sequence in active], cache)
        return list(map(self._parse_sequence, sequences))

    def _assign_languages(
        self, sequences: list[_Sequence], languages: Sequence[str | None], logits: Tensor
    ) -> None:
        names = list(self._language_ids)
        best = logits[:, list(self._language_ids.values())].softmax(1).max(1)
        for sequence, language, probability, index in zip(
            sequences, languages, best.values.tolist(), best.indices.tolist(), strict=True
        ):
            sequence.language = language or names[index]
            sequence.language_probability = 1.0 if language else probability

    def _get_allowed_tokens(self, token_ids: list[int]) -> tuple[bool, bool, int, int]:
        """Return whether text and the end token may follow, and the range of timestamp indices.

        A segment is a timestamp, text, and a later timestamp.
        """
        if not token_ids:
            return False, False, 0, MAX_FIRST_TIMESTAMP_INDEX
        offset, max_index = self._first_timestamp_id, round(WINDOW_SECONDS / STATE_SECONDS)
        last_index = next(i for i in reversed(token_ids) if i >= offset) - offset
        if token_ids[-1] < offset:
            return True, True, last_index + 1, max_index
        if len(token_ids) > 1 and token_ids[-2] < offset:  # the timestamp ends a segment
            return False, True, last_index, max_index
        return True, True, 0, -1

    def _append_tokens(self, sequences: list[_Sequence], logits: Tensor) -> None:
        allowed = [self._get_allowed_tokens(sequence.token_ids) for sequence in sequences]
        limits = torch.tensor(allowed, device=logits.device)
        log_probabilities = (logits + self.suppression_bias).log_softmax(1)
        timestamps = log_probabilities[:, self._first_timestamp_id :]
        indices = torch.arange(timestamps.shape[1], device=logits.device)
        timestamps.masked_fill_((indices < limits[:, 2:3]) | (indices > limits[:, 3:]), -math.inf)
        text_scores, text_ids = log_probabilities[:, : self._end_id].max(1)
        # A timestamp competes with the total probability of all timestamps.
        scores = torch.stack(
            [text_scores, log_probabilities[:, self._end_id], timestamps.logsumexp(1)], 1
        )
        scores[:, :2].masked_fill_(limits[:, :2] == 0, -math.inf)
        timestamp_ids = timestamps.argmax(1) + self._first_timestamp_id
        candidates = torch.stack([text_ids, torch.full_like(text_ids, self._end_id), timestamp_ids])
        token_ids = candidates.T.gather(1, scores.argmax(1, keepdim=True))
        selected_scores = log_probabilities.gather(1, token_ids)
        for sequence, (token_id,), (score,) in zip(
            sequences, token_ids.tolist(), selected_scores.tolist(), strict=True
        ):
            sequence.log_probability += score
            sequence.is_finished = token_id == self._end_id
            if not sequence.is_finished:
                sequence.token_ids.append(token_id)

    def _parse_sequence(self, sequence: _Sequence) -> WindowTranscript:
        language = sequence.language, sequence.language_probability
        mean_log_probability = sequence.log_probability / (len(sequence.token_ids) + 1)
        if (
            sequence.no_speech_probability > MAX_NO_SPEECH_PROBABILITY
            and mean_log_probability < MIN_MEAN_LOG_PROBABILITY
        ):
            return WindowTranscript([], *language, is_complete=True)
        segments: list[TextSegment] = []
        text_ids: list[int] = []
        start_seconds, has_empty_segment = 0.0, False
        for token_id in sequence.token_ids:
            if token_id < self._first_timestamp_id:
                text_ids.append(token_id)
                has_empty_segment = False
                continue
            seconds = (token_id - self._first_timestamp_id) * STATE_SECONDS
            if text_ids:
                segments.append(TextSegment(start_seconds, seconds, self._decode_text(text_ids)))
            start_seconds, has_empty_segment, text_ids = seconds, not text_ids, []
        if text_ids and (sequence.is_finished or not segments):  # else it is transcribed again
            segments.append(TextSegment(start_seconds, WINDOW_SECONDS, self._decode_text(text_ids)))
        kept_segments = truncate_repetition_loop(segments)
        is_complete = sequence.is_finished and not has_empty_segment and kept_segments == segments
        return WindowTranscript(kept_segments, *language, is_complete)

    def _decode_text(self, token_ids: list[int]) -> str:
        return " ".join(self._tokenizer.decode(token_ids).replace("\ufffd", "").split())


def truncate_repetition_loop(segments: list[TextSegment]) -> list[TextSegment]:
    """Return the segments up to the first occurrence of a text that the decoder then repeats."""
    if not _is_repetitive(" ".join(segment.text for segment in segments)):
        return segments
    for index, segment in enumerate(segments):
        if _is_repetitive(segment.text):
            text = _REPETITION.sub(r"\1", f"{segment.text} ").strip()
            return [
                *segments[:index],
                TextSegment(segment.start_seconds, segment.end_seconds, text),
            ]
        if sum(later.text == segment.text for later in segments[index:]) > _REPETITIONS_IN_LOOP:
            return segments[: index + 1]
    return segments


def _is_repetitive(text: str) -> bool:
    data = text.encode()
    return len(data) > MAX_COMPRESSION_RATIO * len(zlib.compress(data))
