"""Tokenization within a model's token limit, and batched sentence encoding."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, batched
from pathlib import Path
from threading import Lock
from typing import Any

import torch
from torch import Tensor, nn

from vidground.extractors.base import TextEncoder
from vidground.extractors.errors import WeightsError
from vidground.extractors.huggingface.loading import translate_loading_errors

log = logging.getLogger("vidground.text")

TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 16384}
MAX_PADDING_FRACTION = 1 / 32  # of TOKENS_PER_BATCH: about the overhead of one more batch
SENTENCES_PER_TOKENIZER_CALL = 4096


class SentenceTokenizer:
    """The tokenizer in `directory`, limited to `max_tokens` or its own maximum. Thread-safe."""

    def __init__(self, directory: Path, max_tokens: int) -> None:
        from transformers import AutoTokenizer

        with translate_loading_errors(directory):
            tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        # Without its files, transformers builds a tokenizer that has only the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise WeightsError(f"{directory} has no tokenizer files. Put tokenizer.json there.")
        self.token_limit: int = min(max_tokens, tokenizer.model_max_length)
        self.pad_token_id: int = tokenizer.pad_token_id or 0
        self._tokenizer, self._lock = tokenizer, Lock()
        self._logged_sentences: set[str] = set()

    def tokenize(self, sentences: Sequence[str]) -> list[list[int]]:
        """Return each sentence's token ids. A truncation is logged once per sentence."""
        token_ids = self._get_token_ids(sentences, self.token_limit)
        at_limit = [
            s for s, ids in zip(sentences, token_ids, strict=True) if len(ids) == self.token_limit
        ]
        for sentence in self.find_truncated(at_limit):
            if sentence not in self._logged_sentences:
                self._logged_sentences.add(sentence)
                log.warning(
                    "Only the first %d tokens of %.60r... are encoded.", self.token_limit, sentence
                )
        return token_ids

    def find_truncated(self, sentences: Sequence[str]) -> list[str]:
        return [
            sentence
            for batch in batched(sentences, SENTENCES_PER_TOKENIZER_CALL)
            for sentence, ids in zip(
                batch, self._get_token_ids(batch, self.token_limit + 1), strict=True
            )
            if len(ids) > self.token_limit
        ]

    def _get_token_ids(self, sentences: Sequence[str], max_length: int) -> list[list[int]]:
        with self._lock:
            encoding = self._tokenizer(list(sentences), truncation=True, max_length=max_length)
        token_ids: list[list[int]] = encoding.input_ids
        return token_ids


class TokenizedTextEncoder(TextEncoder):
    """A text encoder whose model has a token limit."""

    @abstractmethod
    def load_tokenizer(self, directory: Path) -> SentenceTokenizer:
        """Load the tokenizer and determine the model's limit, without reading any tensor."""

    def find_truncated_sentences(self, sentences: Sequence[str]) -> list[str]:
        return self.load_tokenizer(self.fetch_weight_files()[0].parent).find_truncated(sentences)


class SentenceNetwork(nn.Module):
    """Batches sentences by token count, to minimize padding.

    `encode_tokens(model, token_ids, mask)` returns tokens (B, L, D) and pooled vectors (B, D).
    A model trained on one fixed length needs `pad_to_limit`.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: SentenceTokenizer,
        encode_tokens: Callable[[Any, Tensor, Tensor], tuple[Tensor, Tensor]],
        pad_to_limit: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.tokenizer, self.encode_tokens = model, tokenizer, encode_tokens
        self.token_limit, self.pad_to_limit = tokenizer.token_limit, pad_to_limit

    def forward(self, sentences: list[str]) -> list[tuple[Tensor, Tensor]]:
        token_ids = self.tokenizer.tokenize(sentences)
        lengths = list(map(len, token_ids))
        device = next(self.model.parameters()).device
        results = {}
        for indices, padded_length in self._iter_batches(lengths, TOKENS_PER_BATCH[device.type]):
            padding = [self.tokenizer.pad_token_id] * padded_length
            padded_ids = torch.tensor([(token_ids[i] + padding)[:padded_length] for i in indices])
            mask = torch.arange(padded_length) < torch.tensor([[lengths[i]] for i in indices])
            encoded = self.encode_tokens(self.model, padded_ids.to(device), mask.to(device))
            tokens, pooled = (part.float().cpu() for part in encoded)
            for row, index in enumerate(indices):
                results[index] = tokens[row, : lengths[index]], pooled[row]
        return [results[index] for index in range(len(lengths))]

    def _iter_batches(self, lengths: list[int], max_tokens: int) -> Iterator[tuple[list[int], int]]:
        """Yield each batch's sentence indices and padded length, longest sentences first."""
        pending = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        while pending:
            padded_length = self.token_limit if self.pad_to_limit else lengths[pending[0]]
            batch_size = max(1, max_tokens // padded_length)
            if not self.pad_to_limit:
                padding = accumulate(padded_length - lengths[i] for i in pending[:batch_size])
                batch_size = sum(total <= MAX_PADDING_FRACTION * max_tokens for total in padding)
            yield pending[:batch_size], padded_length
            pending = pending[batch_size:]
