import json
from itertools import product
from pathlib import Path

import av
import numpy as np
import pytest
from typer.testing import CliRunner

from tests.support import color_model
from tests.support.synthetic_dataset import SENTENCES
from vidground.cli import build_app
from vidground.grounding.evaluation.metrics import Ranking
from vidground.grounding.search.alignment import align_steps, select_segments
from vidground.grounding.search.chapters import segment
from vidground.grounding.search.segmentation import read_steps
from vidground.pipeline.errors import InputError

pytestmark = pytest.mark.usefixtures("color_encoders")

EXPECTED_SEGMENTS = [("red", 0, 5), ("green", 5, 11), ("blue", 11, 15), ("red", 15, 20)]


@pytest.fixture
def store():
    scenes = [(color, end - start) for color, start, end in EXPECTED_SEGMENTS]
    return color_model.add_video("store", "a", scenes)


def describe_segments(segments):
    return [(item.label, item.start_seconds, item.end_seconds) for item in segments]


def create_ranking(*candidates):
    values = np.array(candidates, float).reshape(-1, 3)
    return Ranking(values[:, :2], values[:, 2])


def test_unordered_labels_may_repeat_or_be_absent(store):
    segments = segment("a", store=store, steps=["blue", "orange", "green", "red", "blue"])
    assert describe_segments(segments) == EXPECTED_SEGMENTS


def test_ordered_steps_get_one_span_each(store):
    for expected in (EXPECTED_SEGMENTS, EXPECTED_SEGMENTS[:2], EXPECTED_SEGMENTS[2:]):
        steps = [label for label, _, _ in expected]
        assert describe_segments(segment("a", store=store, steps=steps, ordered=True)) == expected


def test_steps_without_a_candidate_share_the_gap():
    rankings = [[(0, 4, 0.9)], [(15, 18, 0.1)], [], [(10, 14, 0.8)], []]
    _, spans, scores = align_steps([create_ranking(*items) for items in rankings], 20)
    assert spans == pytest.approx(np.array([[0, 4], [4, 7], [7, 10], [10, 14], [14, 20]]), abs=1e-3)
    assert scores.tolist() == [0.9, 0, 0, 0.8, 0]


@pytest.mark.parametrize("seed", range(10))
def test_alignment_equals_exhaustive_search(seed):
    scores = np.random.default_rng(seed).random((4, 5))
    rankings = [create_ranking(*[(t, t + 1, s) for t, s in enumerate(row)]) for row in scores]
    expected_total = max(
        sum(scores[step, t] for step, t in enumerate(times) if t >= 0)
        for times in product(range(-1, 5), repeat=4)
        if (np.diff([t for t in times if t >= 0]) > 0).all()
    )
    assert align_steps(rankings, 5).scores.sum() == pytest.approx(expected_total)


@pytest.mark.parametrize("seed", range(40))
def test_spans_are_disjoint_nonempty_and_within_the_video(seed):
    rng = np.random.default_rng(seed)
    duration_seconds = 10 ** rng.uniform(-1, 3)
    rankings = [
        Ranking(np.sort(rng.uniform(0, duration_seconds, (count, 2))), rng.uniform(-0.2, 1, count))
        for count in rng.integers(0, 6, rng.integers(1, 20))
    ]
    for select_spans in (select_segments, align_steps):
        labels, spans, _ = select_spans(rankings, duration_seconds)
        assert (np.diff([0, *spans.ravel(), duration_seconds]) >= 0).all()
        assert (np.diff(spans) > 0).all()
    assert labels.tolist() == list(range(len(rankings)))


def test_labels_come_from_the_run_the_steps_or_both(dataset, no_plots, monkeypatch):
    run = dataset.train("mmn", "run").run
    options = {"store": dataset.store, "run": run}
    assert set() < {item.label for item in segment("val0", **options)} <= set(SENTENCES)
    label_lists = []
    monkeypatch.setattr(
        "vidground.grounding.search.searched_video.find_segments",
        lambda retriever, video_id, labels, ordered: label_lists.append(sorted(labels)),
    )
    segment("val0", **options)
    segment("val0", steps=["new"], **options)
    segment("val0", steps=["new", SENTENCES[0]], training_sentences=True, **options)
    assert label_lists == [sorted(SENTENCES), ["new"], sorted([*SENTENCES, "new"])]


def test_steps_file_may_be_a_typed_list():
    Path("steps.txt").write_bytes(b"\xef\xbb\xbf1. Mix \r\n\r\n- Add 2. eggs\r\n1.5 cups\r\n")
    assert read_steps("steps.txt") == ["Mix", "Add 2. eggs", "1.5 cups"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, {}, "--steps"),
        (None, {"steps": "missing.txt"}, "No such file"),
        (None, {"ordered": True}, "--ordered"),
        (b"red", {"training_sentences": True}, "--run"),
        (b" \n", {}, "empty"),
        ("red".encode("utf-16"), {}, "UTF-8"),
        ("red".encode("utf-16-le"), {}, "UTF-8"),
        (b'["red", "blue"]', {}, "JSON"),
        (b"red\n" * 501, {"ordered": True}, "up to 500"),
        (b"red", {"out": "steps.txt"}, "not replaced"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_arguments_raise_descriptive_errors(store, content, options, message):
    if content:
        Path("steps.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        segment("a", store=store, **{"steps": content and "steps.txt", **options})


def test_cli_writes_chapters_that_ffmpeg_reads(store):
    Path("steps.txt").write_text("green --> <b> & é\nblue\n")
    command = "segment --video a --store store --steps steps.txt --ordered --out c.vtt --json"
    for _ in range(2):
        result = CliRunner().invoke(build_app(), command, catch_exceptions=False)
    assert [item["start_seconds"] for item in json.loads(result.stdout)["segments"]] == [5, 11]
    with av.open("c.vtt") as container:
        cues = [(p.pts, p.duration, bytes(p).decode()) for p in container.demux() if p.size]
    assert cues == [(5000, 6000, "green --&gt; &lt;b&gt; &amp; é"), (11000, 4000, "blue")]
