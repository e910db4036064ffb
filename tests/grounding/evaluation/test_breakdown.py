"""`evaluate`'s `by` and `per_query`."""

import csv

import numpy as np
import pytest

from vidground.grounding.evaluation.evaluator import evaluate
from vidground.pipeline.annotations import Annotations, Query
from vidground.pipeline.errors import InputError

LABELS = """video,start,end,sentence,video_duration,Room,iou
a,6.4,16.4,"=SUM(1,2)",100,hall,x
a,90,95,two,100, Hall ,
-b,0,80,three,100,,
"""
PREDICTIONS = {"1": [6.4, 16.4], "2": [90, 200]}


@pytest.fixture
def labels(tmp_path):
    (tmp_path / "labels.csv").write_text(LABELS)
    return tmp_path / "labels.csv"


def summarize_groups(predictions, annotations, by):
    groups = evaluate(predictions, annotations, by=by)["by"][by]
    return [(group["group"], group["queries"], round(group["mIoU"], 2)) for group in groups]


def test_published_predictions_by_length_and_area(shared_data):
    directory = shared_data / "youmakeup"
    paths = directory / "dptmo_val_result.json", directory / "dev_step.json"
    groups = evaluate(*paths, by=["length", "area"])["by"]
    assert [(g["group"], g["queries"], round(g["R1@0.5"], 2)) for g, *_ in groups.values()] == [
        ("under 10 s", 867, 29.07),
        ("face", 535, 50.84),
    ]


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("length", [("under 10 s", 1, 50), ("10 to 30 s", 1, 100), ("60 s or more", 1, 0)]),
        ("length:20", [("under 20 s", 2, 75), ("20 s or more", 1, 0)]),
        ("position", [("under 20%", 1, 100), ("40 to 60%", 1, 0), ("80% or more", 1, 50)]),
        ("video", [("a", 2, 75), ("-b", 1, 0)]),
        ("room", [("hall", 2, 75), (None, 1, 0)]),
    ],
)
def test_groups_have_expected_scores(labels, by, expected):
    assert summarize_groups(PREDICTIONS, labels, by) == expected


def test_list_field_adds_the_query_to_each_group():
    fields = [{"video": ["x", "y", "X"]}, {"video": ["y"]}, {"video": {"nested": 1}}]
    queries = [Query(str(k), "a", str(k), ((0, 2),), None, f) for k, f in enumerate(fields)]
    groups = summarize_groups({"0": [0, 2]}, Annotations(tuple(queries)), "field:video")
    assert groups == [("y", 2, 50), ("x", 1, 100), (None, 1, 0)]


@pytest.mark.parametrize("by", ["length", "position", "video"])
def test_weighted_mean_of_groups_equals_the_overall_score(by):
    rng = np.random.default_rng(0)
    spans = np.sort(rng.uniform(0, 100, (200, 2, 2))).tolist()
    queries = [
        Query(str(k), f"v{k % 7}", str(k), (tuple(span),), 100 if k % 7 else None)
        for k, (span, _) in enumerate(spans)
    ]
    predictions = {str(k): span for k, (_, span) in enumerate(spans)}
    result = evaluate(predictions, Annotations(tuple(queries)), by=by)
    for key in ("R1@0.3", "R5@0.7", "mIoU", "mAP"):
        total = sum(group[key] * group["queries"] for group in result["by"][by])
        assert total / 200 == pytest.approx(result[key])


@pytest.mark.parametrize(
    ("by", "message"),
    [("area", "which have Room, iou"), ("length:9,3", "Invalid edges"), ("position:", "edges")],
)
def test_invalid_grouping_raises_input_error(labels, by, message):
    with pytest.raises(InputError, match=message):
        evaluate(PREDICTIONS, labels, by=by)


def test_per_query_file_has_clipped_spans_and_no_formulas(labels, tmp_path):
    for _ in range(2):  # the second call replaces the file
        evaluate(PREDICTIONS, labels, per_query=tmp_path / "q.csv")
    header, *rows = csv.reader((tmp_path / "q.csv").read_text().splitlines())
    assert (header[7], header[-2:]) == ("iou", ["Room", "field:iou"])
    assert [row[:8] for row in rows] == [
        ["1", "a", "'=SUM(1,2)", "6.4", "16.4", "6.4", "16.4", "1.0"],
        ["2", "a", "two", "90.0", "95.0", "90.0", "100.0", "0.5"],
        ["3", "'-b", "three", "0.0", "80.0", "", "", "0.0"],
    ]


def test_per_query_file_never_replaces_another_file(labels):
    with pytest.raises(InputError, match="not replaced"):
        evaluate(PREDICTIONS, labels, per_query=labels)
    assert labels.read_text() == LABELS
