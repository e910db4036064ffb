"""Evaluation, and the prediction files that it reads."""

import json
import tracemalloc

import numpy as np
import pytest

from vidground.grounding.evaluation.evaluator import evaluate
from vidground.grounding.evaluation.prediction_files import (
    Prediction,
    read_predictions,
    write_predictions,
    write_submission,
)
from vidground.pipeline.annotations import Annotations, Query, read_annotations
from vidground.pipeline.errors import InputError

R1_KEYS = ["R1@0.3", "R1@0.5", "R1@0.7"]


def test_published_youmakeup_predictions_reproduce_published_scores(shared_data):
    directory = shared_data / "youmakeup"
    result = evaluate(
        directory / "dptmo_val_result.json", directory / "dev_step.json", directory / "steps.json"
    )
    assert [round(result[key], 2) for key in [*R1_KEYS, "mIoU"]] == [58.48, 45.72, 26.56, 40.18]
    assert result["queries"] == 3167
    assert [round(result["fixed_span"][key], 2) for key in R1_KEYS] == [6.35, 2.08, 0.51]


def test_fixed_span_baseline_on_charades(shared_data):
    predictions = [Prediction("1", ((0, 5),))]
    baseline = evaluate(predictions, shared_data / "charades_sta/charades_sta_test.txt")[
        "fixed_span"
    ]
    assert (baseline["start"], baseline["end"]) == (0, 10 / 32)
    assert [round(baseline[key], 2) for key in R1_KEYS] == [41.26, 30.73, 16.18]


def test_charades_ground_truth_scores_100_despite_clipped_ends(shared_data):
    path = shared_data / "charades_sta/charades_sta_test.txt"
    times = [line.split("##")[0].split()[1:] for line in path.read_text().splitlines()]
    result = evaluate({str(k): list(map(float, span)) for k, span in enumerate(times, 1)}, path)
    assert (result["R1@0.7"], result["mIoU"]) == (100, 100)
    assert result["true_ends_clipped"] == 562


def test_predictions_are_clipped_to_the_video_duration(tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text("video,start,end,sentence,video_duration\na,8,20,one,10\n")
    result = evaluate([Prediction("1", ((8, 20),))], read_annotations(path))
    assert (result["mIoU"], result["true_ends_clipped"]) == (100, 1)


@pytest.fixture
def labels(tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text("video,start,end,sentence\na,10,20,één\na,30,40,two\nb,10,21,three\n", "utf-8")
    return path


PREDICTIONS = [
    Prediction("1", ((10.0, 20.4), (0.0, 1.0)), (0.9, 0.1), "a", "één"),
    Prediction("2", ((3600.6, 3700.0), (30.0, 40.0)), (0.5, 0.4), "a", "two"),
    Prediction("3", (), (), "b", "three"),
]


@pytest.mark.parametrize("name", ["p.json", "p.jsonl"])
@pytest.mark.parametrize("count", [1, 3])
def test_predictions_round_trip_with_bom_and_crlf(tmp_path, name, count):
    write_predictions(PREDICTIONS[:count], tmp_path / name)
    assert read_predictions(tmp_path / name) == PREDICTIONS[:count]
    (tmp_path / name).write_text((tmp_path / name).read_text() + "\n", "utf-8-sig", newline="\r\n")
    assert read_predictions(tmp_path / name) == PREDICTIONS[:count]


def test_queries_without_prediction_count_as_misses(labels):
    for predictions in (PREDICTIONS, PREDICTIONS[:2]):
        result = evaluate(predictions, labels)
        assert (result["queries"], result["queries_without_prediction"]) == (3, 1)
        assert (result["R1@0.7"], result["R5@0.7"]) == pytest.approx((100 / 3, 200 / 3))
    assert result["fixed_span"]["unit"] == "seconds"  # the file has no durations
    assert result["fixed_span"]["R1@0.5"] == pytest.approx(200 / 3)


def test_submission_has_every_query_in_integer_seconds(tmp_path, labels):
    write_submission(PREDICTIONS, tmp_path / "results.json")
    assert json.loads((tmp_path / "results.json").read_text()) == {
        "1": ["00:00:10", "00:00:20"],
        "2": ["01:00:01", "01:01:40"],
        "3": ["00:00:00", "00:00:00"],
    }
    assert evaluate(tmp_path / "results.json", labels)["mIoU"] == pytest.approx(100 / 3)


def test_video_and_sentence_take_precedence_over_query_id(labels):
    renumbered = [Prediction("2", ((10, 20),), (1,), "a", "e\u0301e\u0301n")]
    assert evaluate(renumbered, labels)["mIoU"] == pytest.approx(100 / 3)
    with pytest.raises(InputError, match="No prediction matches any query"):
        evaluate([Prediction("1", ((10, 20),), (1,), "z", "other")], labels)


def make_record(qid, vid, query, *windows):
    return {"qid": qid, "vid": vid, "query": query, "pred_relevant_windows": list(windows)}


def test_records_match_after_normalization_and_mismatches_are_reported(labels, caplog):
    records = [
        make_record(1, "clips/a.mp4", "Één.", [10, 20, 1]),
        make_record(9, "a", " TWO ", [30, 40, 1]),
        make_record(3, "b", "four", [10, 21, 1]),
    ]
    assert evaluate(records, labels)["mIoU"] == pytest.approx(200 / 3)
    expected_message = "prediction '3' is 'four' in 'b', but query '3' is 'three' in 'b'"
    assert expected_message in caplog.text
    assert "order of score" not in caplog.text
    with pytest.raises(InputError, match=expected_message):
        evaluate(records[2:], labels)


def test_spans_keep_their_order_and_unsorted_scores_are_reported(labels, caplog):
    assert evaluate([make_record(1, "a", "één", [0, 1, 0.1], [10, 20, 0.9])], labels)["R1@0.3"] == 0
    assert "not in order of score: 1" in caplog.text


def test_swapped_arguments_raise_errors_that_name_the_file(labels, tmp_path):
    write_predictions(PREDICTIONS, tmp_path / "p.jsonl")
    with pytest.raises(InputError, match=r"predictions .*labels\.csv"):
        evaluate(labels, tmp_path / "p.jsonl")
    with pytest.raises(InputError, match=r"no ground-truth spans in .*p\.jsonl"):
        evaluate(PREDICTIONS, tmp_path / "p.jsonl")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no prediction"),
        ("[1, 2]", "is not a prediction"),
        ('{"1": ["soon", "later"]}', "'soon' is not a time"),
        ('{"1": [NaN, 2]}', "is not a time"),
        ('{"a": {"duration": 3}}', "and the annotations after it"),
        ('{"1": [3]}', r"instead of \[start, end\]"),
        ('{"qid": 1, "pred_relevant_windows": []}\n{"qid": 1,', "line 2, column 11: invalid JSON"),
        ('{"qid": 1, "pred_relevant_windows": []}\n' * 2, "predicted twice"),
    ],
)
def test_malformed_predictions_raise_input_error(tmp_path, text, message):
    (tmp_path / "p").write_text(text)
    with pytest.raises(InputError, match=message):
        read_predictions(tmp_path / "p")


def test_duplicate_key_is_rejected(tmp_path):
    (tmp_path / "p").write_text('{"1": [0, 1], "1": [2, 3]}')
    with pytest.raises(InputError, match="the key '1' twice"):
        read_predictions(tmp_path / "p")


def test_float_query_id_matches_its_integer(tmp_path, labels):
    text = '{"qid": 2.0, "pred_relevant_windows": [[30, 40, 1]]}'
    (tmp_path / "p").write_text(text)
    for predictions in (tmp_path / "p", json.loads(text)):
        assert evaluate(predictions, labels)["mIoU"] == pytest.approx(100 / 3)


def test_charades_without_durations_is_reported_as_unclipped(tmp_path, caplog):
    (tmp_path / "test.txt").write_text("AB12C 1.0 9.0##a person opens a door.\n")
    assert evaluate({"1": [1, 9]}, tmp_path / "test.txt")["queries_without_duration"] == 1
    assert "ends are not clipped" in caplog.text


def test_memory_is_linear_in_the_span_count():
    queries = [Query(str(index), "a", str(index), ((0, 1),), 2000) for index in range(999)]
    queries.append(Query("x", "a", "x", tuple((k, k + 1) for k in range(1000)), 2000))
    tracemalloc.start()
    try:
        result = evaluate({"x": [999, 1000]}, Annotations(tuple(queries)))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result["mIoU"] == pytest.approx(0.1)
    assert peak_bytes < 4e6  # padding every query to 1,000 spans takes 16 MB


@pytest.mark.parametrize(
    "thresholds", [[0.3, 0.1 * 3, 0.98], "0.98, .3", np.array([0.3, 0.98], np.float32)]
)
def test_iou_thresholds_replace_only_the_recall_keys(labels, thresholds):
    result = evaluate(PREDICTIONS, labels, iou_thresholds=thresholds)
    recalls = {key: value for key, value in result.items() if key.startswith("R")}
    expected = {"R1@0.3": 100 / 3, "R1@0.98": 0, "R5@0.3": 200 / 3, "R5@0.98": 100 / 3}
    assert recalls == pytest.approx(expected)
    assert [key for key in result["fixed_span"] if "@" in key] == ["R1@0.3", "R1@0.98"]
    assert result["mAP"] == evaluate(PREDICTIONS, labels)["mAP"]


@pytest.mark.parametrize(
    "thresholds", ["", "0,5", "0.1;0.3", "nan", "50", [], [0.5, -1], [None], 0, 1.5, True, None]
)
def test_invalid_iou_thresholds_raise_input_error(labels, thresholds):
    with pytest.raises(InputError, match=r"Invalid IoU threshold .* above 0 and at most 1"):
        evaluate(PREDICTIONS, labels, iou_thresholds=thresholds)
