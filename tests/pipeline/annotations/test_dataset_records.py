"""Ego4D NLQ, MAD, DiDeMo, TVR and YouCook2, annotation fields, and FILE:FIELD=VALUE."""

import json

import pytest

from vidground.grounding.evaluation.queries import get_labeled_queries
from vidground.pipeline.annotations import Query, read_annotations
from vidground.pipeline.errors import InputError


def create_ego4d(*language_queries):
    clip = {"clip_uid": "clip", "video_start_sec": 900, "video_end_sec": 1380}
    clip |= {"clip_start_sec": 0, "clip_end_sec": 480}
    clip["annotations"] = [{"annotation_uid": "uid", "language_queries": language_queries}]
    return {"version": "2.0", "videos": [{"video_uid": "full", "clips": [clip]}]}


EGO4D_TIMES = {"clip_start_sec": 4, "clip_end_sec": 9, "video_start_sec": 904}
MAD_QUERY = {"movie": "3003_A", "sentence": "x", "timestamps": [5, 6], "movie_duration": 7000}
DIDEMO_QUERY = {"annotation_id": 7, "video": "a.mov", "description": "x", "num_segments": 5}
TVR_QUERY = {"vid_name": "a", "duration": 61.5, "desc": "x", "type": "vt", "desc_id": 90200}
YOUCOOK2 = {
    "database": {
        video_id: {
            "duration": 99,
            "subset": subset,
            "annotations": [{"segment": [1, 8], "id": 0, "sentence": "x"}],
        }
        for video_id, subset in [("a", "training"), ("-b", "validation")]
    }
}


@pytest.fixture
def write_json(tmp_path):
    def write(content):
        (tmp_path / "labels").write_text(json.dumps(content))
        return tmp_path / "labels"

    return write


@pytest.mark.parametrize(
    ("content", "format_name", "expected_query", "expected_fields"),
    [
        (
            create_ego4d(EGO4D_TIMES, EGO4D_TIMES | {"query": "x", "template": "Where"}),
            "Ego4D NLQ",
            Query("uid_1", "clip", "x", ((4, 9),), 480),
            {"template": "Where", "video_uid": "full"},
        ),
        (create_ego4d({"query": "x"}), "Ego4D NLQ", Query("uid_0", "clip", "x", (), 480), {}),
        (
            {"1050": MAD_QUERY | {"ext_timestamps": [4.5, 6.5]}},
            "MAD",
            Query("1050", "3003_A", "x", ((4.5, 6.5),), 7000),
            {},
        ),
        (
            [DIDEMO_QUERY | {"times": [[0, 0], [1, 4], [1, 4], [3, 3]]}],
            "DiDeMo",
            Query("7", "a.mov", "x", ((5, 25),), 25, {}, ((0, 5), (5, 25), (5, 25), (15, 20))),
            {},
        ),
        (
            TVR_QUERY | {"ts": [0, 2.29]},
            "TVR",
            Query("90200", "a", "x", ((0, 2.29),), 61.5),
            {"type": "vt"},
        ),
        (YOUCOOK2, "YouCook2", Query("2", "-b", "x", ((1, 8),), 99), {"subset": "validation"}),
        (
            {"video": "a", "sentence": "x", "meta": {"annotations": 2}, "room": "hall"},
            "JSON rows",
            Query("1", "a", "x", (), None),
            {"room": "hall"},
        ),
    ],
)
def test_format_gives_expected_query(
    write_json, content, format_name, expected_query, expected_fields
):
    annotations = read_annotations(write_json(content))
    assert (annotations.files[0].format, annotations.queries[-1]) == (format_name, expected_query)
    assert expected_fields.items() <= annotations.queries[-1].fields.items()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (create_ego4d({"query": "x", "clip_end_sec": 4}), "'uid_0': it needs both"),
        ({"1": MAD_QUERY | {"ext_timestamps": [1]}}, "query '1', field 'ext_timestamps.1'"),
        ([DIDEMO_QUERY | {"times": [[0, 1.5]]}], "item 1, field 'times.0.1'"),
        ([DIDEMO_QUERY | {"times": []}], "item 1, field 'times'"),
        ([{"video": "a", "description": "x", "times": [[2, 5]]}], "no 'start' column"),
        ({"desc": "x", "desc_id": 1}, "test-public split withholds"),
        ({"database": {"a": {"annotations": [{"segment": [1, 2]}]}}}, "'annotations.0.sentence'"),
    ],
)
def test_malformed_record_names_its_location(write_json, content, message):
    with pytest.raises(InputError, match=message):
        read_annotations(write_json(content))


def test_file_with_several_splits_needs_a_filter_for_training(write_json):
    path = write_json(YOUCOOK2)
    with pytest.raises(InputError, match=r"labels:subset=training or .*labels:subset=validation"):
        get_labeled_queries(path, "training")
    sources = [f"{path}:subset=validation", f"{path}:Subset=training"]
    assert [query.query_id for query in get_labeled_queries(sources[0], "training")] == ["2"]
    assert [query.query_id for query in get_labeled_queries(sources, "training")] == ["2", "1"]


def test_filter_selects_queries_and_their_issues(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("video,start,end,sentence,split\na,2,1,x,train\nb,1,2,y,Val\n")
    annotations = read_annotations(f"{path}:split=val")
    assert (annotations.sentences, annotations.issues) == (("y",), ())
    assert (annotations.files[0].path, annotations.files[0].has_query_ids) == (path, False)
    with pytest.raises(InputError, match=r"no query has split=test.*'train', 'Val'"):
        read_annotations(f"{path}:split=test")
    with pytest.raises(InputError, match=r"no field 'fold' among \['split'\]"):
        read_annotations(f"{path}:fold=1")
    (tmp_path / "a.csv:split=val").write_text("video,sentence\nc,z\n")
    assert read_annotations(f"{path}:split=val").sentences == ("z",)
