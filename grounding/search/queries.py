"""Validation of query sentences, and detection of those that exceed a token limit."""

import unicodedata
from collections.abc import Callable, Sequence
from functools import lru_cache

from vidground._core.errors import VidgroundError
from vidground.extractors.base import TextEncoder
from vidground.extractors.huggingface.sentences import TokenizedTextEncoder
from vidground.pipeline.errors import InputError
from vidground.pipeline.features.feature_sets import create_encoder_for_set
from vidground.storage.records import FeatureSet


def parse_sentence(sentence: str, count: int = 1) -> str:
    if not isinstance(sentence, str):
        raise InputError(f"{sentence!r:.80} is not a sentence. Search for one string at a time.")
    if count < 1:
        raise InputError(f"The moment count must be 1 or more, not {count}.")
    if not sentence.strip():
        raise InputError("The sentence is empty. Describe the moment that you are looking for.")
    try:
        sentence.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The sentence {sentence!r} is not valid UTF-8.") from error
    return unicodedata.normalize("NFC", sentence.strip())  # as annotations are


def is_truncated(text_set: FeatureSet, sentence: str) -> bool:
    return bool(_load_truncation_filter(text_set)([sentence]))


@lru_cache
def _load_truncation_filter(text_set: FeatureSet) -> Callable[[Sequence[str]], list[str]]:
    try:
        encoder = create_encoder_for_set(text_set)
    except VidgroundError:  # without its encoder, a set serves only its stored sentences
        return lambda sentences: []
    if isinstance(encoder, TokenizedTextEncoder):  # its own method reloads the tokenizer each time
        return encoder.load_tokenizer(encoder.fetch_weight_files()[0].parent).find_truncated
    assert isinstance(encoder, TextEncoder)
    return encoder.find_truncated_sentences
