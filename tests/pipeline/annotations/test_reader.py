import json
import math
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vidground.pipeline.annotations import Annotations, Query, read_annotations
from vidground.pipeline.annotations.tabular import parse_csv, parse_rows
from vidground.pipeline.errors import InputError

QUERIES = (
    Query("1", "-2FjMSPITn8", "Blend it, then add rosé", ((96.0, 169.5),), None),
    Query("2", "007", 'She says "done"', ((1170.0, 1201.25),), None),
)
CANONICAL_CSV = '''video,start,end,sentence
-2FjMSPITn8,96,169.5,"Blend it, then add rosé"
007,1170,1201.25,"She says ""done"""
'''
SEMICOLONS = '''Video;Start;End;Sentence
-2FjMSPITn8;96;169,5;Blend it, then add rosé
007;1170;1201,25;"She says ""done"""
'''
ROWS = [
    {"video": q.video_id, "start": q.spans_seconds[0][0], "end": q.spans_seconds[0][1]}
    | {"sentence": q.sentence}
    for q in QUERIES
]
HEADER = "video,start,end,sentence\n"


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="labels"):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


def get_issue_counts(annotations):
    return {kind: count for kind, count in annotations.issue_counts.items() if count}


@pytest.mark.parametrize(
    ("name", "video_count", "query_count", "issue_counts"),
    [
        ("youmakeup/steps.json", 1680, 17_752 - 9, {"empty_span": 9, "end_past_video": 2}),
        ("youmakeup/dev_step.json", 280, 3167, {}),
        ("youmakeup/MTVG_test.json", 420, 5154, {}),
        ("charades_sta/charades_sta_train.txt", 5336, 12_404, {"reversed_span": 4}),
        ("charades_sta/charades_sta_test.txt", 1334, 3720, {"end_past_video": 562}),
        ("other_formats/activitynet_val.json", 4917, 17_505, {"end_past_video": 134}),
        ("other_formats/tacos_test.json", 25, 4001, {"end_past_video": 5}),
        ("other_formats/qvhighlights_val.jsonl", 1519, 1550, {}),
    ],
)
def test_published_files_have_expected_counts(
    shared_data, name, video_count, query_count, issue_counts
):
    annotations = read_annotations(shared_data / name)
    assert (
        len(annotations.video_ids),
        len(annotations.queries),
        get_issue_counts(annotations),
    ) == (video_count, query_count, issue_counts)


def test_youmakeup_validation_files_have_equal_queries(shared_data):
    challenge, release, converted = (
        [(q.query_id, q.video_id, q.sentence, q.spans_seconds) for q in annotations.queries]
        for name in ("dev_step", "valid_steps", "makeup_test")
        for annotations in [read_annotations(shared_data / f"youmakeup/{name}.json")]
    )
    assert challenge == release == converted


def create_step(start, end, caption, **extra_fields):
    return {"startime": start, "endtime": end, "caption": caption, "area": ["lid"], **extra_fields}


@pytest.mark.parametrize(
    ("content", "format_name", "expected"),
    [
        (
            {
                "video_id": "-a",
                "step": {
                    "10": create_step("00:02:00", "01:00:01", "late "),
                    "2": create_step("00:01:36", "00:01:40", "early"),
                },
            },
            "YouMakeup",
            [("1", "-a", "early", ((96, 100),), None), ("2", "-a", "late", ((120, 3601),), None)],
        ),
        (
            [
                {
                    "video_id": "a",
                    "duration": 9.5,
                    "step": {"1": create_step("00:00:01", "00:00:10", "x", query_idx="7")},
                }
            ],
            "YouMakeup",
            [("7", "a", "x", ((1, 9.5),), 9.5)],
        ),
        (
            [
                {
                    "query_idx": "7",
                    "video_id": "a",
                    "video_title": "",
                    "video_duration": 9,
                    "caption": "x",
                }
            ],
            "YouMakeup test queries",
            [("7", "a", "x", (), 9)],
        ),
        (
            "AB12C 2.5 4.0##says ## twice\n",
            "Charades-STA",
            [("1", "AB12C", "says ## twice", ((2.5, 4),), None)],
        ),
        (
            {"v_a": {"duration": 9, "timestamps": [[1, 2]], "sentences": [" x"]}},
            "ActivityNet Captions",
            [("1", "v_a", "x", ((1, 2),), 9)],
        ),
        (
            {
                "a.avi": {
                    "fps": 20,
                    "num_frames": 100,
                    "timestamps": [[10, 120]],
                    "sentences": ["x"],
                }
            },
            "TACoS",
            [("1", "a.avi", "x", ((0.5, 5),), 5)],
        ),
        (
            {
                "qid": 5.0,
                "vid": "a",
                "query": "x",
                "duration": 9,
                "relevant_windows": [[0, 2], [4, 6]],
            },
            "QVHighlights",
            [("5", "a", "x", ((0, 2), (4, 6)), 9)],
        ),
        ({"qid": 0, "vid": "a", "query": "x"}, "QVHighlights", [("0", "a", "x", (), None)]),
        (
            {"qid": 0, "vid": "a", "query": "x", "start_time": 1, "end_time": 2},
            "JSON rows",
            [("0", "a", "x", ((1, 2),), None)],
        ),
        ("video,sentence\na,x\n", "CSV", [("1", "a", "x", (), None)]),
        (
            "qid,video,start,end,sentence\nq,a,1,2,x\nq,a,4,5,x\n",
            "CSV",
            [("q", "a", "x", ((1, 2), (4, 5)), None)],
        ),
    ],
)
def test_format_is_detected_from_content(write_file, content, format_name, expected):
    annotations = read_annotations(write_file(content))
    assert annotations.files[0].format == format_name
    assert annotations.queries == tuple(Query(*fields) for fields in expected)


EQUIVALENT_FILES = {
    "clean": CANONICAL_CSV,
    "byte-order mark and CRLF": "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
    "blank rows": CANONICAL_CSV.replace("\n", "\n\n,,,\n"),
    "title rows": "My labels\nsep=,\n\n" + CANONICAL_CSV,
    "units row": CANONICAL_CSV.replace(HEADER, HEADER + ",s,s,\n"),
    "other header": CANONICAL_CSV.replace(HEADER, "VIDEO ID, Start (s), end_time, Caption\n"),
    "joined files": CANONICAL_CSV.replace("007", HEADER + "007"),
    "trailing commas": CANONICAL_CSV.replace("\n", ",\n"),
    "decimal commas": SEMICOLONS,
    "thousands points": SEMICOLONS.replace("1170;1201", "1.170;1.201"),
    "thousands commas": CANONICAL_CSV.replace("1170,1201.25", '"1,170","1,201.25"'),
    "tabs": SEMICOLONS.replace(";", "\t"),
    "clocks": CANONICAL_CSV.replace("96,169.5", "1:36,00:02:49.5").replace("1170", "19:30"),
    "pasted text": CANONICAL_CSV.replace("add rosé", "add\xa0rose\u0301"),
    "JSON Lines": "\n\n".join(map(json.dumps, ROWS)),
    "JSON array": json.dumps(ROWS, indent=1),
}


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_formatting_variants_parse_to_equal_queries(write_file, variant):
    assert read_annotations(write_file(EQUIVALENT_FILES[variant])).queries == QUERIES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "\na,1,5,3,2,x\n", "line 3: 6 cells under 4"),
        (HEADER + 'a,1,"1,234",x\n', "line 2, end: '1,234' is ambiguous"),
        (HEADER + "a,1:36,25:10:00,x\n", "line 2: '25:10:00' is ambiguous"),
        (HEADER + "a,00:05:00,00:30:00,x\na,01:36:00,02:49:00,y\n", "line 3: '02:49:00' is ambig"),
        (HEADER + 'a,1,2,"two\nlines"\nb,1,soon,x\n', "line 4, end: 'soon' is not a time"),
        (HEADER + 'a,1,2,"open\nb,1,2,x\n', "line 2: broken quotes"),
        (HEADER + "a,1,,x\n", "line 2: the end is blank"),
        (HEADER + ",1,2,x\n", "line 2: the video is blank"),
        (HEADER + "#NAME?,1,2,x\n", "line 2: .* starts with a dash"),
        (HEADER + "a,2,1,x\n", "no usable query"),
        ("video,start_ms,end_ms,sentence\na,1,2,x\n", "line 1: there is no 'start' column"),
        ("video,start,end,caption,text\na,1,2,x,y\n", "'caption' and 'text' could both"),
        ("video,start,end,sentence,duration\na,1,2,x,9\na,1,2,y,8\n", "line 3: 'a' lasts 8 s"),
        ("qid,video,sentence\n1,a,x\n1,b,y\n", "line 3: the query id '1' already"),
        ("a,1,2,x\n", "needs a header line"),
        ("\n", "empty"),
        ("A 1 2##x\nB 1##y\n", "line 2: expected 'VIDEO START END"),
        ('{"video": "a", "sentence": "x"}\n{"video": \n', "line 3, column 1: invalid JSON"),
        ('{"a": {"sentences": []}, "a": {"sentences": []}}', "the key 'a' twice"),
        ("[" * 100_000, "cannot be used"),
        ("[" * 2000 + "]" * 2000, "cannot be used|expected a JSON object"),
        ("[" + "9" * 4301 + "]", "has 4,301 digits"),
        ([ROWS[0] | {"end": 10**400}], "item 1, end: .* is not a time"),
        (HEADER + "k,00:04:00,00:09:00,x\nk,00:20:00,00:45:00,y\n", "line 3: '00:45:00' is ambig"),
        (HEADER + "k,0,00:04:00,x\nk,1:36,120.5,y\n", "line 2: '00:04:00' is ambiguous"),
        (HEADER + "k,0:04:00,0:09:00,x\nk,0:20:00,1:02:03,y\n", "line 3: '0:20:00' is ambiguous"),
        ("video,start,end,sentence,duration\nk,1,2,x,05:30:00\n", "'05:30:00' is ambiguous"),
        ([1], "item 1: expected a JSON object"),
        ({"a": {"timestamps": [[1, 2]], "sentences": []}}, "video 'a': there are 0 sentences"),
        ({"a": {"timestamps": [[1, float("nan")]], "sentences": ["x"]}}, "nan is not a time"),
        ({"a": {"timestamps": [[1, 2]], "sentences": ["x"], "duration": 0}}, "duration is 0"),
        ({"a1": {"timestamps": [[3, 5]], "sentences": ["x"], "query_idx": "1"}}, "placeholders"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_malformed_file_error_has_location_and_reason(write_file, content, message):
    with pytest.raises(InputError, match=f"labels.*{message}"):
        read_annotations(write_file(content))


def test_unreadable_files_are_rejected(tmp_path):
    (tmp_path / "latin").write_bytes(CANONICAL_CSV.encode("cp1252"))
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**30 + 1)
    messages = {
        "latin": "line 2 is not UTF-8",
        "huge": "1 GiB",
        "absent": "No such",
        "": "a directory",
    }
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            read_annotations(tmp_path / name)


def test_issues_are_recorded_and_query_ids_are_preserved(write_file):
    rows = ["3,3,x", "4,2,x", "12,14,x", "1,2,", "-1,2,early", "8,11,late"]
    annotations = read_annotations(
        write_file("duration," + HEADER + "".join(f"10,a,{row}\n" for row in rows))
    )
    assert [(q.query_id, q.spans_seconds) for q in annotations.queries] == [
        ("5", ((0, 2),)),
        ("6", ((8, 10),)),
    ]
    assert [(issue.location, issue.kind) for issue in annotations.issues] == [
        ("line 2", "empty_span"),
        ("line 3", "reversed_span"),
        ("line 4", "outside_video"),
        ("line 5", "no_sentence"),
        ("line 6", "negative_start"),
        ("line 7", "end_past_video"),
    ]


def test_span_length_column_is_not_used_as_duration(write_file):
    annotations = read_annotations(
        write_file("video,start,end,duration,text\na,5,8,3,x\nb,0,4,4,y\n")
    )
    assert [(q.spans_seconds, q.duration_seconds) for q in annotations.queries] == [
        (((5, 8),), None),
        (((0, 4),), None),
    ]


@pytest.mark.parametrize("name", ["Charades_v1_test.csv", "lengths.csv"])
def test_charades_durations_come_from_a_sibling_or_explicit_csv(write_file, name):
    lengths = write_file('id,script,actions,length\nAB12C,"Sits, eats.",c1 1 2;c2 3 4,3.5\n', name)
    queries = write_file("AB12C 2.5 4.0##x\n")
    [query] = read_annotations([lengths, queries] if name == "lengths.csv" else queries).queries
    assert (query.spans_seconds, query.duration_seconds) == (((2.5, 3.5),), 3.5)


def test_colliding_query_ids_get_file_prefixes(write_file):
    train, val = write_file(CANONICAL_CSV, "train.csv"), write_file(CANONICAL_CSV, "val.csv")
    ids = [query.query_id for query in read_annotations([train, val, train]).queries]
    assert ids == ["train-1", "train-2", "val-1", "val-2"]


def test_annotations_object_is_accepted_in_place_of_its_path(write_file):
    train_path, val_path = (write_file(CANONICAL_CSV, name) for name in ("train.csv", "val.csv"))
    train = read_annotations(train_path)
    assert read_annotations(train) is train
    assert read_annotations([train, val_path, train]) == read_annotations([train_path, val_path])
    assert read_annotations([Annotations(QUERIES), train]).queries[0].query_id == "annotations-1"
    with pytest.raises(InputError, match="no queries"):
        read_annotations(Annotations(()))


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ("00:01:36,00:02:00", (96, 120)),
        ("00:00:00,00:00:09", (0, 9)),
        ("00:04:00,00:09:00.0", (240, 540)),
    ],
)
def test_whole_minutes_are_accepted_with_evidence_of_seconds(times, expected):
    assert parse_csv(f"{HEADER}a,{times},x")[0].spans_seconds == (expected,)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.lists(st.tuples(st.floats(1.6, 500), st.floats(0.1, 60)), min_size=1, max_size=5),
    st.sampled_from([round, math.floor, math.ceil, float]),
)
def test_duration_column_is_classified_for_any_rounding(starts_and_lengths, round_seconds):
    def read_durations(get_duration):
        cells = [
            {"video": "a", "start": start, "end": start + length, "sentence": "x"}
            | {"duration": get_duration(length)}
            for start, length in starts_and_lengths
        ]
        return {query.duration_seconds for query in parse_rows([("line 1", row) for row in cells])}

    video_seconds = math.ceil(max(map(sum, starts_and_lengths)))
    assert read_durations(round_seconds) == {None}
    assert read_durations(lambda _: video_seconds) == {video_seconds}


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(1, 999_999), st.sampled_from(["1,5", "1.5", "1.234,5", "1:36"]))
def test_json_number_is_independent_of_other_rows(milliseconds, other_time):
    rows = [("item", ROWS[0] | {"end": end}) for end in (milliseconds / 1000, other_time)]
    assert parse_rows(rows)[0].spans_seconds[0][1] == milliseconds / 1000


def test_unpaired_surrogate_is_replaced_and_reported(write_file):
    annotations = read_annotations(write_file([ROWS[0] | {"sentence": "😀 smiles \ud83d"}]))
    assert annotations.sentences == ("😀 smiles \ufffd",)
    [issue] = annotations.issues
    assert (issue.kind, issue.location, issue.dropped_query) == ("invalid_unicode", "item 1", None)


def test_workbook_error_names_the_format_to_save(tmp_path):
    with zipfile.ZipFile(tmp_path / "labels.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    with pytest.raises(InputError, match=r"labels\.xlsx is a spreadsheet.*'CSV UTF-8'"):
        read_annotations(tmp_path / "labels.xlsx")


def test_name_with_a_leading_tilde_is_a_path():
    with pytest.raises(InputError, match=r"Cannot read .* ~\$labels"):
        read_annotations("~$labels.csv")


def test_dropped_queries_get_file_prefixes(write_file):
    train = write_file(HEADER + "a,2,1,x\na,1,2,y\n", "train.csv")
    annotations = read_annotations([train, write_file(HEADER + "b,1,2,z\n", "val.csv")])
    assert [query.query_id for query in annotations.queries] == ["train-2", "val-1"]
    assert annotations.issues[0].dropped_query.query_id == "train-1"
