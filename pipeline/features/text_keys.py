"""Pairs imported text features, named by sentence or by query id, with their sentences."""

from collections import defaultdict
from collections.abc import Sequence

from vidground.pipeline.annotations import Annotations
from vidground.pipeline.annotations.validation import normalize_sentence
from vidground.pipeline.errors import InputError
from vidground.storage.exchange.text_readers import SourceText

_ID_PREFIXES = ("qid", "")  # Lighthouse omits the prefix for TACoS and TVSum


def match_sentences(
    texts: Sequence[SourceText], annotations: Annotations | None, source_name: str
) -> tuple[dict[str, list[SourceText]], list[str]]:
    """Return the features by sentence, and the annotated sentences that have none."""
    texts_by_name = defaultdict(list)
    for text in texts:
        texts_by_name[normalize_sentence(text.name)].append(text)
    if annotations is None:
        if all(name.isascii() and " " not in name for name in texts_by_name):
            raise InputError(
                f"{source_name} has keys such as {texts[0].name!r}, which are not sentences. "
                "Pass the --annotations that have these query ids."
            )
        return dict(texts_by_name), []
    sentences = annotations.sentences
    matches = {s: texts_by_name[s] for s in sentences if s in texts_by_name}
    matches_by_id: dict[str, list[SourceText]] = defaultdict(list)
    for query in annotations.queries:
        names = (f"{prefix}{query.query_id}" for prefix in _ID_PREFIXES)
        if name := next(filter(texts_by_name.__contains__, names), None):
            matches_by_id[query.sentence] += texts_by_name[name]
    if len(matches_by_id) > len(matches):
        _validate_query_ids(annotations, source_name)
        matches = dict(matches_by_id)
    if not matches:
        query = annotations.queries[0]
        raise InputError(
            f"{source_name} has none of the annotated queries: its keys are like "
            f"{texts[0].name!r}, and the first query has the id {query.query_id!r} and the "
            f"sentence {query.sentence!r}. Pass the annotations that the features were made from."
        )
    return matches, [sentence for sentence in sentences if sentence not in matches]


def _validate_query_ids(annotations: Annotations, source_name: str) -> None:
    """Reject positional ids: they match other tools' numbers, but name other sentences."""
    for file in annotations.files:
        if not file.has_query_ids:
            raise InputError(
                f"{source_name} is keyed by query id, and {file.path} has no query ids. Pass the "
                "file that the features were made from, such as Lighthouse's *_release.jsonl."
            )
