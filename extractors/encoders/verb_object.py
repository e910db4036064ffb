"""A sentence's verb-object pairs, embedded: the high-level text input of MAC and MML."""

import textwrap
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from threading import Lock
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from vidground.extractors.base import TextEncoder
from vidground.extractors.encoders.bert import Bert
from vidground.extractors.errors import WeightsError
from vidground.extractors.weights import glove
from vidground.extractors.weights.hub import Snapshot
from vidground.extractors.weights.sources import Download, WeightSource

Pair = tuple[str, str]

MAX_PARSED_CHARACTERS = 4000  # a longer sentence is parsed in chunks, to bound spaCy's memory
PARSER_NAME = "en_core_web_sm"
PARSER_COMPONENTS = ("tok2vec", "tagger", "parser", "attribute_ruler", "lemmatizer", "vocab")
PARSER_FILES = Snapshot(
    f"spacy/{PARSER_NAME}",
    patterns=(
        "meta.json",
        "config.cfg",
        "tokenizer",
        *(f"{component}/*" for component in PARSER_COMPONENTS),
    ),
    required_patterns=("config.cfg", "parser/model"),
    has_subdirectories=True,
)


def extract_pairs(*documents: Any) -> list[Pair]:
    """Lemmas of each verb and direct object in spaCy Docs. Without objects, (verb, "")."""
    words = list(chain.from_iterable(documents))
    pairs = [
        (word.head.lemma_, direct_object.lemma_)
        for word in words
        if word.dep_ == "dobj"
        for direct_object in (word, *word.conjuncts)  # "takes a cup and a plate" is two pairs
        if direct_object.pos_ != "VERB" or direct_object == word
    ]
    pairs = pairs or [(word.lemma_, "") for word in words if word.pos_ == "VERB"]
    return list(dict.fromkeys((verb.lower(), noun.lower()) for verb, noun in pairs))


def _find_local_parser() -> Path | None:
    spec = find_spec(PARSER_NAME)
    installed = Path(spec.origin).parent.glob(f"{PARSER_NAME}-*") if spec and spec.origin else ()
    directory = next(filter(PARSER_FILES.is_complete_in, installed), None)
    return directory or PARSER_FILES.find_cached_directory()


def fetch_parser_directory() -> Path:
    install_hint = f"run `python -m spacy download {PARSER_NAME}`"
    return _find_local_parser() or PARSER_FILES.fetch_directory(install_hint)


def load_parser(directory: Path) -> Any:
    import spacy

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"\[W095\]")  # the hub's copy is a release behind
            return spacy.load(directory, exclude=["ner", "senter"])
    except (OSError, ValueError) as error:
        raise WeightsError(
            f"Cannot load the spaCy model in {directory} ({error}). Delete and reinstall it."
        ) from error


class GlovePairs(nn.Module):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.vectors = glove.WordVectors(path)

    def forward(self, pairs: Sequence[Pair]) -> Sequence[Tensor]:
        vectors = self.vectors.get_vectors(word for pair in pairs for word in pair)
        return [
            torch.from_numpy(np.concatenate([vectors[word] for word in pair])) for pair in pairs
        ]


class BertPairs(nn.Module):
    def __init__(self, bert: nn.Module) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, pairs: Sequence[Pair]) -> Sequence[Tensor]:
        return [pooled for _, pooled in self.bert([" ".join(pair).strip() for pair in pairs])]


class PairNetwork(nn.Module):
    """Tokens are one row per pair, or one zero row. The pooled vector is their mean."""

    def __init__(
        self, parser: Any, embed_pairs: Callable[[list[Pair]], Sequence[Tensor]], width: int
    ):
        super().__init__()
        self.parser, self.embed_pairs, self.width = parser, embed_pairs, width
        self._parser_lock = Lock()

    def forward(self, sentences: list[str]) -> list[tuple[Tensor, Tensor]]:
        chunks_by_sentence = [
            textwrap.wrap(" ".join(sentence.split()), MAX_PARSED_CHARACTERS) or [""]
            for sentence in sentences
        ]
        with self._parser_lock:
            documents = iter(self.parser.pipe(chain.from_iterable(chunks_by_sentence)))
            pairs = [
                extract_pairs(*islice(documents, len(chunks))) for chunks in chunks_by_sentence
            ]
        unique_pairs = list(dict.fromkeys(chain.from_iterable(pairs)))
        embeddings = self.embed_pairs(unique_pairs) if unique_pairs else []
        vectors = dict(zip(unique_pairs, embeddings, strict=True))
        zero_row = [torch.zeros(self.width)]
        rows = [
            torch.stack([vectors[pair] for pair in sentence_pairs] or zero_row)
            for sentence_pairs in pairs
        ]
        return [(tokens, tokens.mean(0)) for tokens in rows]


class VerbObject(TextEncoder):
    name = "verb-object"
    summary = "A row for each verb-object pair of a spaCy parse; 600-d with GloVe, 768-d with BERT"
    default_weights = glove.GloveSource(
        Download(
            "https://huggingface.co/stanfordnlp/glove/resolve/"
            "1db2080b2d94def6e5b0386a523102f9d8849e9d/glove.6B.zip",
            sha256="6471382cdd837544bf3ac72497a38715e845897d265b2b424b4761832009c837",
        ),
        "PDDL (GloVe), MIT (spaCy's model)",
    )

    embedding: Literal["glove", "bert"] = Field(default="glove", description="glove or bert")

    def get_weight_source(self) -> WeightSource:
        return self.default_weights if self.embedding == "glove" else Bert.default_weights

    def get_feature_width(self) -> int:
        return 2 * glove.VECTOR_WIDTH if self.embedding == "glove" else Bert.width

    def has_local_weights(self) -> bool:
        return super().has_local_weights() and _find_local_parser() is not None

    def fetch_weight_files(self) -> list[Path]:
        """The embedding's files, then the parser's, since its release determines the pairs."""
        embedding_files, directory = super().fetch_weight_files(), fetch_parser_directory()
        return embedding_files + [
            directory / component / "model" for component in ("tok2vec", "tagger", "parser")
        ]

    def build_network(self, files: list[Path]) -> nn.Module:
        parser = load_parser(fetch_parser_directory())
        if self.embedding == "glove":
            return PairNetwork(parser, GlovePairs(files[0]), self.get_feature_width())
        bert: Any = Bert(token_type=1).build_network(files)  # as MML encodes its sentences
        return PairNetwork(parser, BertPairs(bert), bert.model.config.hidden_size)
