import numpy as np
import pytest
from spacy.tokens import Doc
from spacy.vocab import Vocab

from tests.support.tiny_models import create_runner, requires_parser, save_model
from vidground.extractors.encoders import verb_object
from vidground.extractors.encoders.verb_object import extract_pairs
from vidground.extractors.registry import create_encoder

# Each word as lemma/part of speech/dependency/index of its head.
PARSES = {
    "two verbs": "open/VERB/ROOT/0 door/NOUN/dobj/0 Eat/VERB/conj/0 sandwich/NOUN/dobj/2",
    "two objects": "open/VERB/ROOT/0 door/NOUN/dobj/0 and/CCONJ/cc/1 box/NOUN/conj/1",
    "catenative verb": "begin/VERB/ROOT/0 open/VERB/xcomp/0 door/NOUN/dobj/1",
    "repeated": "open/VERB/ROOT/0 door/NOUN/dobj/0 open/VERB/conj/0 door/NOUN/dobj/2",
    "intransitive verb": "person/NOUN/nsubj/1 laugh/VERB/ROOT/1 at/ADP/prep/1 door/NOUN/pobj/2",
    "no verb": "the/DET/det/1 door/NOUN/ROOT/1",
}


class StubParser:
    def pipe(self, names):
        for name in names:
            words = [word.split("/") for word in PARSES[name].split()]
            lemmas, tags, dependencies, heads = map(list, zip(*words, strict=True))
            yield Doc(
                Vocab(),
                lemmas,
                lemmas=lemmas,
                pos=tags,
                deps=dependencies,
                heads=[*map(int, heads)],
            )


@pytest.fixture
def stub_parser(monkeypatch, tmp_path):
    monkeypatch.setattr(verb_object, "fetch_parser_directory", lambda: tmp_path)
    monkeypatch.setattr(verb_object, "load_parser", lambda directory: StubParser())


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("two verbs", [("open", "door"), ("eat", "sandwich")]),
        ("two objects", [("open", "door"), ("open", "box")]),
        ("catenative verb", [("open", "door")]),
        ("repeated", [("open", "door")]),
        ("intransitive verb", [("laugh", "")]),
        ("no verb", []),
    ],
)
def test_verb_object_pairs_are_extracted(name, pairs):
    assert extract_pairs(next(StubParser().pipe([name]))) == pairs


def test_glove_rows_concatenate_word_vectors(stub_parser, glove):
    path, vectors = glove
    encoder = create_encoder("verb-object", {"weights": str(path)})
    encoded = create_runner(encoder).encode_sentences(
        ["two verbs", "two objects", "intransitive verb", "no verb"]
    )
    rows = [
        [("open", "door"), ("eat", "sandwich")],
        [("open", "door"), ("open", "box")],  # GloVe lacks "box"
        [("laugh", None)],
        [(None, None)],
    ]
    for (tokens, pooled), pairs in zip(encoded, rows, strict=True):
        expected = [np.concatenate([vectors.get(w, np.zeros(300)) for w in p]) for p in pairs]
        np.testing.assert_array_equal(tokens, expected)
        np.testing.assert_allclose(pooled, np.mean(expected, 0), atol=1e-6)


def test_long_sentence_is_parsed_completely(stub_parser, glove, monkeypatch):
    monkeypatch.setattr(verb_object, "MAX_PARSED_CHARACTERS", len("intransitive verb"))
    network = create_encoder("verb-object", {"weights": str(glove[0])}).load_network()
    long, short = network(["intransitive verb two verbs", "two verbs"])
    np.testing.assert_array_equal(long[0], short[0])


def test_bert_rows_are_pooled_pair_features(stub_parser, tmp_path):
    save_model("bert", tmp_path)
    pairs = create_runner(
        create_encoder("verb-object", {"weights": str(tmp_path), "embedding": "bert"})
    )
    bert = create_runner(create_encoder("bert", {"weights": str(tmp_path), "token_type": 1}))
    expected = [pooled for _, pooled in bert.encode_sentences(["open door", "eat sandwich"])]
    np.testing.assert_allclose(pairs.encode_sentences(["two verbs"])[0][0], expected, atol=1e-5)
    np.testing.assert_array_equal(pairs.encode_sentences(["no verb"])[0][0], np.zeros((1, 32)))


@requires_parser
def test_installed_parser_extracts_pairs(glove):
    path, vectors = glove
    sentences = ["A person opens the door and  eats a sandwich.", "a person is laughing", ""]
    encoded = create_runner(create_encoder("verb-object", {"weights": str(path)})).encode_sentences(
        sentences
    )
    words = [vectors[word] for word in ("open", "door", "eat", "sandwich")]
    np.testing.assert_array_equal(encoded[0][0], np.reshape(words, (2, 600)))
    np.testing.assert_array_equal(encoded[1][0], [[*vectors["laugh"], *np.zeros(300)]])
    np.testing.assert_array_equal(encoded[2][0], np.zeros((1, 600)))


@requires_parser
def test_hub_patterns_cover_the_parser_files(monkeypatch, tmp_path):
    installed, snapshot = verb_object.fetch_parser_directory(), tmp_path / "snapshot"

    def download_snapshot(repo, allow_patterns, ignore_patterns):
        assert (repo, ignore_patterns) == ("spacy/en_core_web_sm", None)
        for file in (file for pattern in allow_patterns for file in installed.glob(pattern)):
            link = snapshot / file.relative_to(installed)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
        return str(snapshot)

    monkeypatch.setenv("VIDGROUND_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    monkeypatch.setattr(verb_object, "find_spec", lambda name: None)
    assert verb_object.fetch_parser_directory() == snapshot
    assert extract_pairs(verb_object.load_parser(snapshot)("She opened the doors")) == [
        ("open", "door")
    ]
