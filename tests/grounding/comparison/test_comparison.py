"""`compare`: grouping, statistics, tables and curves."""

import csv
import html
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from vidground.grounding.comparison.bootstrap import resample_means
from vidground.grounding.comparison.runner import compare
from vidground.grounding.comparison.sources import _remove_seed
from vidground.grounding.evaluation.prediction_files import Prediction
from vidground.pipeline.annotations import Annotations, Query
from vidground.pipeline.errors import InputError

ANNOTATIONS = Annotations(
    tuple(Query(str(k), f"v{k // 2}", str(k), ((0, 10),), 99) for k in range(4))
)


def create_predictions(hit_count):
    return {str(k): [0, 10] if k < hit_count else [50, 60] for k in range(4)}


def compare_hit_counts(hit_counts_by_name, **options):
    sources = {name: map(create_predictions, counts) for name, counts in hit_counts_by_name.items()}
    return compare(sources, ANNOTATIONS, metrics="R1@0.5", **options)


def test_tables_have_means_sample_deviations_and_intervals():
    comparison = compare_hit_counts({"a": [1, 2, 3], "b": [4]})
    assert comparison.format_table().splitlines() == [
        "| Name | Seeds | R1@0.5                       |",
        "| ---- | ----- | ---------------------------- |",
        "| a    | 3     | 50.00 ± 25.00 [16.67, 83.33] |",
        "| b    | 1     | **100.00** [100.00, 100.00]  |",
    ]
    assert [" ".join(line.split()) for line in comparison.format_table("latex").splitlines()] == [
        r"\begin{tabular}{lcc}",
        r"\toprule",
        r"Name & Seeds & R1@0.5 \\",
        r"\midrule",
        r"a & 3 & 50.00 $\pm$ 25.00 \\",
        r"& & {\scriptsize $[16.67, 83.33]$} \\",
        r"b & 1 & \textbf{100.00} \\",
        r"& & {\scriptsize $[100.00, 100.00]$} \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
    header, *_, last_row = comparison.format_table("csv").splitlines()
    assert header == "name,seeds,R1@0.5,R1@0.5_std,R1@0.5_low,R1@0.5_high"
    assert last_row == "b,1,100.0,,100.0,100.0"


def test_differences_are_paired():
    comparison = compare_hit_counts({"a": [2], "same": [2], "worse": [1]})
    assert comparison.rows[0].scores["R1@0.5"].interval == (0, 100)
    table = comparison.format_table(differences=True)
    assert "**+0.00** [0.00, 0.00]" in table
    assert "-25.00 [-50.00, 0.00]" in table


def test_zero_resamples_omit_the_intervals():
    comparison = compare_hit_counts({"a": [2]}, resample_count=0)
    assert comparison.to_json()["rows"][0]["scores"]["mIoU"]["interval"] is None
    assert comparison.format_table().endswith("| a    | 1     | 50.00  |\n")


def test_resampling_equals_its_plain_form():
    rng = np.random.default_rng(1)
    values, video_indices = rng.random((60, 2)), rng.permutation(60) % 7
    expected = [
        np.concatenate([values[video_indices == index] for index in draws]).mean(0)
        for draws in np.random.default_rng(0).integers(7, size=(20, 7))
    ]
    np.testing.assert_allclose(resample_means(values, list(map(str, video_indices)), 20), expected)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.text("a_*|\\`[]()<>&~$!#=+@- \n", min_size=1).filter(str.strip))
@example("<b>_a_|[b](c)\\|&amp;")
@example("=a")
def test_name_stays_text_in_markdown_and_csv(name):
    comparison = compare_hit_counts({name: [1]}, resample_count=0)
    name = name.replace("\n", " ")
    rendered = MarkdownIt().enable(["table", "strikethrough"]).render(comparison.format_table())
    assert f"<td>{html.escape(name.strip())}</td>\n<td>1</td>" in rendered
    _, row = csv.reader(comparison.format_table("csv").splitlines())
    assert row[0] == (f"'{name}" if name.lstrip()[0] in "=+-@" else name)


def test_name_stays_text_in_latex():
    table = compare_hit_counts({r"[a]_1 & 5%--\input{x}": [1]}).format_table("latex")
    assert r"{[}a]\_1 \& 5\%-{}-\textbackslash{}input\{x\} & 1" in table


def test_files_are_named_and_grouped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for hit_count, path in enumerate(map(Path, ["a/p.json", "b/p.json", "k=1.json"])):
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(create_predictions(hit_count)))
    sources = ["a/p.json", "b/p.json", "k=1.json", "ours=*/p.json", "ours=k=1.json", "./a/p.json"]
    rows = compare([*sources, [Prediction("0", ((0, 10),))]], ANNOTATIONS).rows
    assert [(row.name, len(row.sources), row.scores["mIoU"].mean) for row in rows] == [
        ("a/p.json", 1, 0),
        ("b/p.json", 1, 25),
        ("k=1", 1, 50),
        ("ours", 3, 25),
        ("predictions", 1, 25),
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("i3d-1", "i3d"),
        ("seed=1,lr=0.1", "lr=0.1"),
        ("v1_s01", "v1"),
        ("clips1", "clips"),
        ("seed1", ""),
    ],
)
def test_seed_is_removed_from_a_directory_name(name, expected):
    assert _remove_seed(name, 1) == expected


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([], {}, "nothing to compare"),
        ("ours=absent", {}, "no run or prediction file at 'ours=absent'"),
        ([{"x": [0, 1]}], {}, "Cannot score the given predictions: No prediction matches"),
        ([], {"metrics": "R1@0.1"}, "no score 'R1@0.1'"),
        ([], {"resample_count": -1}, "from 0 to 100000, not -1"),
        ([], {"curves": "a.jpg"}, r"\.png, \.pdf or \.svg"),
    ],
)
def test_invalid_arguments_raise_input_error(sources, options, message):
    with pytest.raises(InputError, match=message):
        compare(sources, ANNOTATIONS, **options)


@pytest.mark.parametrize("suffix", [".png", ".pdf", ".svg"])
def test_curves_replace_only_an_earlier_figure(tmp_path, suffix):
    path = tmp_path / f"curves{suffix}"
    compare_hit_counts({r"_a $\x$": [1, 2]}, curves=path)
    with pytest.raises(InputError, match="nothing to compare"):  # the path was accepted
        compare([], ANNOTATIONS, curves=path)
    assert suffix != ".svg" or r"_a $\x$" in path.read_text()
    path.write_bytes(path.read_bytes().replace(b"vidground", b"otherprog"))
    with pytest.raises(InputError, match="not replaced"):
        compare([], ANNOTATIONS, curves=path)
