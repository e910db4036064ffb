import json

import numpy as np
import pytest
from typer.testing import CliRunner

from vidground.cli import build_app


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "labels.csv").write_text(
        "video,start,end,sentence,duration\na,0,9,x,2\nb,0,1,y,2\n[red]\x1b[2Jc,2,1,z,2\n"
    )
    app = build_app()
    return lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_annotations_counts_usable_queries_and_lists_issues(run_cli):
    summary = json.loads(run_cli("annotations labels.csv --json").stdout)
    assert (summary["videos"], summary["queries"]) == (2, 2)
    assert (
        summary["fault_counts"]["end_past_video"] == summary["fault_counts"]["reversed_span"] == 1
    )
    text = run_cli("annotations labels.csv").stdout
    assert "End past video: 1 (clipped)\n  line 2: a, 0.0 to 9.0 s of 2.0 s" in text
    assert "Reversed span: 1 (dropped)\n  line 4: [red]\\x1b[2Jc" in text


def test_import_and_export_exit_1_on_failed_or_missing_videos(run_cli, tmp_path):
    (tmp_path / "in").mkdir()
    np.save("in/a.npy", np.ones((2, 3)))
    assert run_cli("import in --store s --name mine --stride 1").exit_code == 0
    (tmp_path / "in/b.npy").touch()
    result = run_cli("import in --store s --name mine --stride 1")
    assert result.exit_code == 1
    assert "0 videos imported, 1 unchanged, 1 failed" in result.stdout

    assert run_cli("export --store s --format mmn --out all.hdf5").exit_code == 0
    result = run_cli("export --store s --format npy --out some --annotations labels.csv --json")
    assert (result.exit_code, json.loads(result.stdout)["missing"]) == (1, ["b"])
    assert np.load("some/a.npy").tolist() == [[1, 1, 1]] * 2


def test_lighthouse_export_prints_its_settings(run_cli, tmp_path):
    np.save("a.npy", np.ones((3, 3)))
    assert run_cli("import a.npy --store s --name mine --stride 0.5 --window 1").exit_code == 0
    command = "export --store s --format lighthouse --annotations labels.csv --out"
    stdout = run_cli(f"{command} first").stdout
    assert "  max_v_l: -1\n  clip_length: 0.5\n" in stdout
    assert f'  train_path: "{tmp_path}/first/queries.jsonl"\n  eval_path: null  # export' in stdout
    settings = json.loads(run_cli(f"{command} second --json").stdout)["lighthouse_settings"]
    assert settings["v_feat_dirs"] == [str(tmp_path / "second")]
