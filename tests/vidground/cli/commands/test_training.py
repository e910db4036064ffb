import json

from tests.support.synthetic_dataset import TINY_SETTINGS, create_synthetic_dataset


def test_sweep_ranks_runs_and_exits_1_if_one_diverges(run_cli, tmp_path):
    dataset = create_synthetic_dataset(tmp_path)
    arguments = ["sweep", "--model", "lgi", "--preset", "small", "--out", tmp_path / "sweep"]
    arguments += ["--store", dataset.store.location, "--video-features", "i3d"]
    arguments += ["--train", dataset.train_file, "--val", dataset.val_file, "--set", "epochs=1"]
    arguments += [f"--set={key}={value}" for key, value in TINY_SETTINGS["lgi"].items()]

    exit_code, stdout, _ = run_cli(*arguments, "--axis", "learning-rate=1e30,0.01")
    header, best_row, diverged_row = (line.split() for line in stdout.splitlines())
    assert (exit_code, header[:2]) == (1, ["learning_rate", "R1@0.5"])
    assert (best_row[0], diverged_row[1:]) == ("0.01", ["-"] * 4)

    exit_code, stdout, _ = run_cli(*arguments, "--axis", "learning_rate=0.01", "--json")
    assert exit_code == 0
    assert json.loads(stdout) == json.loads((tmp_path / "sweep" / "sweep.json").read_text())

    exit_code, _, stderr = run_cli(*arguments, "--axis", "learning_rate")
    assert (exit_code, "Write KEY=VALUE" in stderr) == (2, True)


def test_every_command_reports_dropped_queries(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("vidground.grounding.training.runner.plot_curves", lambda *_: b"")
    monkeypatch.chdir(tmp_path)
    create_synthetic_dataset(tmp_path)
    rows = ["val0,1,5,door", "val0,0,0,sandwich", "val1,9,3,door", "val1,1,2,"]
    (tmp_path / "a.csv").write_text("\n".join(["video,start,end,sentence", *rows]))
    train = "train --model tall --preset small --set epochs=1 --video-features i3d --out run"
    _, stdout, stderr = run_cli(*f"{train} --store store --train a.csv --val a.csv --json".split())
    assert json.loads(stdout)["queries_dropped"] == 6
    assert "from training, and with them 3 of 4 queries" in stderr
    assert "a.csv, line 3: empty span" in stderr

    predict = "predict --run run --store store --annotations a.csv --out p.json --submission s.json"
    exit_code, stdout, stderr = run_cli(*predict.split(), "--json")
    assert (exit_code, "blank sentence (1) get no spans: 4" in stderr) == (1, True)
    assert (json.loads(stdout)["queries"], json.loads(stdout)["missing_videos"]) == (4, [])
    records = json.loads((tmp_path / "p.json").read_text())
    assert [bool(record["pred_relevant_windows"]) for record in records] == [True] * 3 + [False]
    assert list(json.loads((tmp_path / "s.json").read_text())) == ["1", "2", "3", "4"]

    for name in ("p.json", "s.json"):
        _, stdout, stderr = run_cli("evaluate", name, "--annotations", "a.csv")
        assert "not scored: 3 of 4" in stdout
        assert "whose ends are not clipped: 1" in stdout
        assert "match no query" not in stderr
