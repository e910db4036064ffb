"""The span count of `predict`, and the IoU thresholds and mAP of `evaluate`."""

import json
from pathlib import Path

from tests.support.synthetic_dataset import SENTENCES, create_synthetic_dataset
from vidground.grounding.evaluation.prediction_files import read_predictions
from vidground.grounding.inference.prediction import predict


def write_annotations(path, *span_groups):
    records = [
        {"qid": index, "vid": "val0", "query": SENTENCES[index], "relevant_windows": spans}
        for index, spans in enumerate(span_groups)
    ]
    Path(path).write_text("\n".join(map(json.dumps, records)))


def test_predict_writes_ten_spans_if_any_query_has_several(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("vidground.grounding.training.runner.plot_curves", lambda *_: b"")
    monkeypatch.chdir(tmp_path)
    dataset = create_synthetic_dataset(tmp_path)
    dataset.train("dptmo", "run", settings={"epochs": 1, "nms_iou": 0.9})
    write_annotations("single.jsonl", [[1, 5]], [[2, 4]])
    write_annotations("multiple.jsonl", [[1, 5]], [[2, 4], [6, 8]])
    for options, expected_count in [
        ("single.jsonl", 5),
        ("multiple.jsonl --top 5", 5),
        ("multiple.jsonl", 10),
    ]:
        command = f"predict --run run --store store --out p.json --annotations {options}"
        exit_code, _, stderr = run_cli(*command.split())
        assert exit_code == 0, stderr
        assert [len(p.spans_seconds) for p in read_predictions("p.json")] == [expected_count] * 2
    assert predict("multiple.jsonl", store="store", run="run") == read_predictions("p.json")


def test_evaluate_reports_map_and_recall_at_given_thresholds(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_annotations("a.jsonl", [[0, 10], [20, 30]], [[0, 10]])
    Path("p.json").write_text('{"0": [0, 10], "1": [0, 2]}')
    arguments = ["evaluate", "p.json", "--annotations", "a.jsonl", "--iou"]

    result = json.loads(run_cli(*arguments, "0.1,0.3", "--json")[1])
    assert [result[key] for key in ("R1@0.1", "R1@0.3", "mAP", "mAP_long")] == [100, 50, 25, None]

    rows = [line.split() for line in run_cli(*arguments, "0.1")[1].splitlines()]
    assert rows[0] == ["2", "queries", "R1@0.1", "R5@0.1", "mIoU"]
    assert ["predictions", *["25.00"] * 4, "-", "-"] in rows

    exit_code, _, stderr = run_cli(*arguments, "0.1,30")
    assert (exit_code, "Invalid IoU threshold '30'" in stderr) == (2, True)


def test_breakdown_and_comparison_are_printed(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("video,start,end,sentence,area\na,0,10,x,lip\nb,0,4,y,\n")
    Path("p.json").write_text('{"1": [0, 10], "2": [0, 1]}')
    options = ["p.json", "--annotations", "a.csv"]

    stdout = run_cli("evaluate", *options, "--by", "area", "--per-query", "q.csv")[1]
    rows = [line.split()[:3] for line in stdout.splitlines()[-2:]]
    assert rows == [["lip", "1", "100.00"], ["(blank)", "1", "0.00"]]
    assert len(Path("q.csv").read_text().splitlines()) == 3

    stdout = run_cli("compare", *options, "--format", "csv", "--metrics", "mIoU")[1]
    assert stdout == "name,seeds,mIoU,mIoU_std,mIoU_low,mIoU_high\np,1,62.5,,25.0,100.0\n"
    [row] = json.loads(run_cli("compare", *options, "--json")[1])["rows"]
    assert (row["sources"][0]["path"], row["scores"]["mIoU"]["interval"]) == ("p.json", [25, 100])
