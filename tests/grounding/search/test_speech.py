import numpy as np
import pytest
from typer.testing import CliRunner

from tests.support import color_model
from vidground.cli import build_app
from vidground.grounding.inference.span_proposals import normalize_vectors
from vidground.grounding.search.searcher import Search
from vidground.pipeline.errors import InputError
from vidground.pipeline.features.feature_sets import create_feature_set
from vidground.storage.errors import NotStoredError
from vidground.storage.records import FeatureSet
from vidground.storage.store import open_store
from vidground.storage.transcripts import Cue, Transcript

TRANSCRIPT_SET = FeatureSet("transcript", "video", settings={"context": 0}, stride_seconds=1.0)
CUES = [
    (0, 2, "We're at the Café in Greenbelt,"),
    (2, 4, "MARYLAND. 你好世界"),
    (4, 7, "an orange one"),
    (14, 16, "more blue"),
]


@pytest.fixture(autouse=True)
def color_word_embeddings(color_encoders, monkeypatch):
    text_set = create_feature_set(color_model.ColorTextEncoder())
    monkeypatch.setattr("vidground.grounding.search.speech.get_query_text_set", lambda _: text_set)


def add_transcript(location, video_id, cues, duration_seconds=16):
    store, rows = open_store(location, create=True), np.zeros((duration_seconds, 3), np.float32)
    store.add_feature_set(TRANSCRIPT_SET)
    for start, end, text in cues:
        rows[start:end] = color_model.ColorWordEmbedding()([text])[0][1].numpy()
    transcript = Transcript(tuple(Cue(*cue) for cue in cues), "sidecar")
    options = {"duration_seconds": duration_seconds, "transcript": transcript}
    store.write(TRANSCRIPT_SET, video_id, normalize_vectors(rows), **options)
    return store


@pytest.fixture
def store():
    add_transcript("store", "silent", [])
    return add_transcript("store", "talk", CUES)


def describe_moments(moments):
    return [(m.video_id, m.start_seconds, m.end_seconds, m.matched, m.quote) for m in moments]


@pytest.mark.parametrize("video", [None, "talk"])
@pytest.mark.parametrize(
    ("sentence", "expected_spans"),
    [
        ("Greenbelt, Maryland", [(0, 4)]),
        ("greenbelt", [(0, 2)]),
        ("maryland", [(2, 4)]),
        ("we\u2019re at the cafe", [(0, 2)]),
        ("世界", [(2, 4)]),
        ("belt", []),
        ("one more", []),  # seven seconds apart
        (".*", []),
    ],
)
def test_exact_words_match_whole_words_across_cues(store, video, sentence, expected_spans):
    moments = Search(store).find(sentence, video)
    assert [(moment.start_seconds, moment.end_seconds) for moment in moments] == expected_spans


def test_meaning_matches_and_exact_words_rank_first(store):
    expected = ("talk", 4, 7, ("speech",), "an orange one")
    assert describe_moments(Search(store).find("red")) == [expected]
    add_transcript(store, "other", [(1, 3, "red and white and white")])
    assert [moment.video_id for moment in Search(store).find("red")] == ["other", "talk"]


def test_store_search_equals_searching_each_video(store):
    rng, words = np.random.default_rng(0), [*color_model.COLORS, "and"]
    for index in range(10):
        cues = [(t, t + 2, " ".join(rng.choice(words, 3))) for t in range(0, 16, 2)]
        add_transcript(store, f"v{index}", cues)
    search = Search(store)
    for sentence in ("red", "blue green", "red white orange and", "orange sky"):
        scores = [
            m.score for id_ in store.video_ids("transcript") for m in search.find(sentence, id_, 9)
        ]
        assert [m.score for m in search.find(sentence, count=9)] == sorted(scores)[::-1][:9]


def test_changed_transcript_is_searched(store):
    search = Search(store)
    assert not search.find("goodbye")
    add_transcript(store, "talk", [(3, 5, "Goodbye!")])
    assert describe_moments(search.find("goodbye")) == [("talk", 3, 5, ("speech",), "Goodbye!")]


def test_pictures_and_speech_share_one_ranking(store, monkeypatch):
    monkeypatch.setattr("vidground.grounding.search.visual.COSINE_SCALE", 1)
    for location in ("visual-only", "store"):
        color_model.add_video(location, "talk", [("green", 4), ("orange", 3), ("blue", 9)])
        color_model.add_video(location, "mute", [("white", 4), ("red", 4)])
    search = Search(store)
    assert describe_moments(search.find("orange", count=2)) == [
        ("talk", 4, 7, ("visual", "speech"), "an orange one"),
        ("mute", 4, 8, ("visual",), None),
    ]
    assert search.find("Greenbelt", "talk")[0].quote == CUES[0][2]
    assert search.find("orange", within="visual") == Search("visual-only").find("orange")
    assert {moment.matched for moment in search.find("orange", within="speech")} == {("speech",)}
    assert search.find("red", "mute")[0].matched == ("visual",)
    assert search.get_coverage().searched_count == 3
    assert search.get_coverage("speech").searched_count == 2


def test_missing_modality_is_an_error(store):
    with pytest.raises(NotStoredError, match="-e siglip"):
        Search(store).find("red", within="visual")
    with pytest.raises(NotStoredError, match="-e transcript"):
        Search(color_model.add_video("other", "a", [("red", 2)])).find("red", within="speech")
    with pytest.raises(InputError, match="visual or speech"):
        Search(store).find("red", within="audio")


def test_cli_quotes_the_words(store):
    arguments = ["search", "more blue", "--store", "store", "--in", "speech", "--top", "1"]
    [_, row] = CliRunner().invoke(build_app(), arguments).stdout.splitlines()
    assert row.split() == ["1", "talk", "14.0", "16.0", "1.000", "speech", "more", "blue"]


def test_segment_uses_whichever_of_pictures_and_speech_matches_the_steps(store, caplog):
    color_model.add_video("store", "talk", [("green", 8), ("red", 8)])
    video = Search(store).video("talk")
    for label, expected_span in [("Greenbelt", (0, 2)), ("green", (0, 8))]:
        [segment] = video.segment([label], ordered=True)
        assert (segment.start_seconds, segment.end_seconds) == expected_span
    assert "match nothing" not in caplog.text
    Search(store).video("talk", within="speech").segment(["Greenbelt", "zebra"], ordered=True)
    assert "match nothing, so each fills a gap: 'zebra'" in caplog.text
