"""Retrieval from transcripts, by meaning and by exact words."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from vidground.grounding.inference.memory import translate_inference_memory_errors
from vidground.grounding.inference.span_proposals import Float32Array, normalize_vectors
from vidground.grounding.search.moments import Moment, widen_span
from vidground.grounding.search.quantization import quantize_vectors
from vidground.grounding.search.retrieval import Retriever
from vidground.pipeline.features.text import TextFeatureProvider
from vidground.pipeline.features.transcripts import get_query_text_set, list_transcript_sets
from vidground.storage.records import FeatureSet, Rows
from vidground.storage.store import Store
from vidground.storage.transcripts import Cue

EXACT_MATCH_SCORE = 0.9  # at a cosine of 0; only a near-verbatim sentence has a higher cosine
MIN_MOMENT_SECONDS = 0.5
MAX_PHRASE_PAUSE_SECONDS = 5  # between two cues that share a phrase

# Thai, Lao, Burmese, Khmer, kana and Han have no spaces, so each character counts as a word.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0970-\u0dff])+")
_IGNORED_CHARACTERS = re.compile(r"[\u0300-\u036f'\u2019]")  # accents and apostrophes


def select_transcript_set(store: Store) -> FeatureSet | None:
    """Return the transcript set that has the most videos, if there is any."""
    sets = [feature_set for feature_set in list_transcript_sets(store) if not feature_set.untrained]
    if len(sets) > 1:
        return max(sets, key=lambda feature_set: len(store.video_ids(feature_set)))
    return next(iter(sets), None)


def normalize_words(text: str) -> str:
    """Drop case, accents and punctuation: "Café, 2" gives "cafe 2 ", with the final space."""
    text = _IGNORED_CHARACTERS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return " ".join([*_WORD.findall(text), ""])


class SpeechRetriever(Retriever):
    """A moment is one or more whole cues. Its score is a cosine, raised if the words match."""

    def __init__(self, store: Store, feature_set: FeatureSet, device: str) -> None:
        self._text_source = TextFeatureProvider(store, get_query_text_set(feature_set), device)
        super().__init__(store, [feature_set], [self._text_source.feature_set])
        self._query_vectors: dict[str, Float32Array] = {}

    @translate_inference_memory_errors
    def find_in_video(
        self, video_id: str, sentences: Sequence[str], count: int
    ) -> list[list[Moment]]:
        [feature_set] = self.feature_sets
        cues = self.store.read_transcript(video_id, feature_set).cues
        if not cues:
            return [[] for _ in sentences]
        rows = self.store.read(feature_set, video_id)
        speech = _VideoSpeech(video_id, cues, rows, feature_set.settings.get("context", 0))
        return [
            speech.find_moments(sentence, query, count)
            for sentence, query in zip(sentences, self._get_query_vectors(sentences), strict=True)
        ]

    def compute_upper_bounds(self, sentence: str) -> dict[str, float]:
        [feature_set], [query] = self.feature_sets, self._get_query_vectors([sentence])

        def quantize_rows(video_id: str) -> bytes:
            rows = self.store.read(feature_set, video_id).features
            is_new = np.append(True, (rows[1:] != rows[:-1]).any(axis=1))
            return quantize_vectors(rows[is_new & rows.any(axis=1)])

        def encode_words(video_id: str) -> bytes:
            cues = self.store.read_transcript(video_id, feature_set).cues
            return (" " + "".join(_normalize_cues(cues))).encode()

        bounds = self.scan_vectors(query, quantize_rows)
        if words := normalize_words(sentence):
            phrase = f" {words}".encode()
            matches = self.scan_index("words", encode_words, lambda data: phrase in data.tobytes())
            bounds |= {
                video_id: _score_exact_match(bound)
                for video_id, bound in bounds.items()
                if matches.get(video_id)
            }
        return {video_id: bound for video_id, bound in bounds.items() if bound > 0}

    def _get_query_vectors(self, sentences: Sequence[str]) -> list[Float32Array]:
        if uncached := [sentence for sentence in sentences if sentence not in self._query_vectors]:
            features = self._text_source.get_features(uncached)
            vectors = normalize_vectors(np.stack([item.pooled for item in features]))
            self._query_vectors.update(zip(uncached, vectors, strict=True))
        return [self._query_vectors[sentence] for sentence in sentences]


class _VideoSpeech:
    """A row embeds the cues within `context_seconds` of its span."""

    def __init__(
        self, video_id: str, cues: Sequence[Cue], rows: Rows, context_seconds: float
    ) -> None:
        self._video_id, self._cues, self._rows = video_id, cues, rows
        self._context_seconds = context_seconds
        self._starts, self._ends = np.array([(c.start_seconds, c.end_seconds) for c in cues]).T
        cue_words = _normalize_cues(cues)
        self._words = " " + "".join(cue_words)
        self._cue_end_offsets = list(accumulate(map(len, cue_words)))

    def find_moments(self, sentence: str, query: Float32Array, count: int) -> list[Moment]:
        """Return up to `count` moments that share no cue, best first."""
        cosines = self._rows.features @ query
        exact_matches = [
            (_score_exact_match(self._get_max_cosine(cosines, indices)), indices)
            for indices in self._iter_phrase_matches(sentence)
        ]
        exact_matches = sorted(exact_matches, key=lambda match: -match[0])
        moments: list[Moment] = []
        used_indices: set[int] = set()
        # Exact matches claim their cues first, so that a quote has the whole phrase.
        for matches in (exact_matches, self._iter_row_matches(cosines)):
            max_count = len(moments) + count
            for score, indices in matches:
                if len(moments) == max_count:
                    break
                if indices and used_indices.isdisjoint(indices):
                    used_indices.update(indices)
                    moments.append(self._create_moment(score, indices))
        return sorted(moments, key=lambda moment: -moment.score)[:count]

    def _iter_phrase_matches(self, sentence: str) -> Iterator[list[int]]:
        """Yield the indices of the cues that each occurrence of the sentence's words spans."""
        if words := normalize_words(sentence):
            for match in re.finditer(f" (?={re.escape(words)})", self._words):
                offsets = match.start(), match.start() + len(words) - 1
                first, last = (bisect_right(self._cue_end_offsets, offset) for offset in offsets)
                yield list(range(first, last + 1))

    def _iter_row_matches(self, cosines: Float32Array) -> Iterator[tuple[float, list[int]]]:
        """Yield each positive cosine, highest first, with the indices of its row's cues."""
        for row in np.argsort(-cosines, kind="stable")[: np.count_nonzero(cosines > 0)]:
            start, end = self._rows.spans_seconds[row]
            is_embedded = (self._starts < end + self._context_seconds) & (
                self._ends > start - self._context_seconds
            )
            yield min(float(cosines[row]), 1), np.flatnonzero(is_embedded).tolist()

    def _get_max_cosine(self, cosines: Float32Array, indices: list[int]) -> float:
        row_starts, row_ends = self._rows.spans_seconds.T
        first_row = np.searchsorted(row_ends, self._starts[indices[0]], "right")
        end_row = np.searchsorted(row_starts, self._ends[indices].max())
        return float(cosines[first_row:end_row].max(initial=0))

    def _create_moment(self, score: float, indices: list[int]) -> Moment:
        span = self._starts[indices[0]], self._ends[indices].max()
        start, end = widen_span(*span, MIN_MOMENT_SECONDS, self._rows.spans_seconds[-1, 1])
        quote = " ".join(self._cues[index].text for index in indices)
        return Moment(self._video_id, start, end, score, matched=("speech",), quote=quote)


def _score_exact_match(cosine: float) -> float:
    return EXACT_MATCH_SCORE + (1 - EXACT_MATCH_SCORE) * min(max(cosine, 0), 1)


def _normalize_cues(cues: Sequence[Cue]) -> list[str]:
    """Return each cue's words. A long pause adds a period, which no normalized query has."""
    next_starts = [*(cue.start_seconds for cue in cues[1:]), 0]
    return [
        normalize_words(cue.text)
        + (". " if next_start - cue.end_seconds > MAX_PHRASE_PAUSE_SECONDS else "")
        for cue, next_start in zip(cues, next_starts, strict=False)
    ]
