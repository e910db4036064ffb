"""Early stopping, initial weights, training without validation, trackers and provenance."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from typer.testing import CliRunner

import vidground
from tests.support.synthetic_dataset import TINY_SETTINGS
from vidground.cli import build_app
from vidground.grounding.inference.run_directory import RunDirectory
from vidground.grounding.training import plots, trackers
from vidground.grounding.training.trainer import Trainer
from vidground.pipeline.errors import InputError

pytestmark = pytest.mark.usefixtures("no_plots")

FROZEN = {"learning_rate": 1e-30, "standardize": False}  # no epoch improves on the first


def load_weights(run, name="best.pt"):
    state = RunDirectory(run).load_checkpoint(name)
    return state.get("model", state)


def assert_weights_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def invoke_cli(*arguments):
    return CliRunner().invoke(build_app(), [*map(str, arguments)], catch_exceptions=False)


def test_early_stopping_is_final_until_its_limit_is_raised(dataset, tmp_path):
    def train(early_stopping):
        settings = FROZEN | {"epochs": 5}
        return dataset.train("tall", tmp_path, settings=settings, early_stopping=early_stopping)

    assert (train(1).epochs, train(1).epochs, train(2).epochs) == (2, 2, 3)
    (tmp_path / "last.pt").unlink()  # as a sweep does
    assert (train(2).epochs, train(2).best_epoch) == (3, 1)
    with pytest.raises(InputError, match=r"has no last\.pt"):
        train(None)


def test_run_without_validation_uses_every_video_and_keeps_the_last_epoch(
    dataset, tmp_path, caplog
):
    caplog.set_level("INFO")
    options = {"val": None, "no_validation": True, "settings": {"epochs": 2}}
    report = dataset.train("tall", tmp_path, **options)
    assert "Training videos: 12," in caplog.text
    assert (report.best_epoch, report.scores, report.fixed_span) == (2, {}, None)
    assert_weights_equal(load_weights(tmp_path), load_weights(tmp_path, "last.pt"))
    assert plots.plot_curves(RunDirectory(tmp_path).read_history(), "", 2, None)[1:4] == b"PNG"
    assert "last epoch, 2" in invoke_cli(*shlex.split(read_record(tmp_path)["command"])[1:]).stdout
    with pytest.raises(InputError, match="--no-validation differs"):
        dataset.train("tall", tmp_path, val=None, settings={"epochs": 2})
    for changes in ({"val": dataset.val_file}, {"early_stopping": 1}):
        with pytest.raises(InputError, match="--no-validation excludes"):
            dataset.train("tall", tmp_path, **options | changes)


def read_record(run):
    return json.loads((run / "run.json").read_text())


def test_init_from_supplies_model_settings_features_and_weights(dataset, tmp_path, caplog):
    source = dataset.train("pyramid", tmp_path / "source", video_features="coarse").run
    options = {"store": dataset.store, "train": dataset.val_file, "val": dataset.train_file}

    def train(name, **settings):
        return vidground.train(out=tmp_path / name, init_from=source, settings=settings, **options)

    frozen = vidground.load_run(train("frozen", learning_rate=1e-30).run)
    assert "was trained on (12) inflate the scores" in caplog.text
    assert (frozen.settings.width, frozen.video_sets[0].name) == (16, "coarse")
    key = "point_head.1.weight"
    assert_weights_equal(load_weights(frozen.path)[key], load_weights(source)[key])
    with pytest.raises(InputError, match=r"do not fit.*\(16, .*\(32, .* it has width=16\.$"):
        train("wider", width=32)
    with pytest.raises(InputError, match="are both"):
        train("source")
    with pytest.raises(InputError, match="--init-from, relative to the run, is None"):
        vidground.train(out=source, init_from=frozen, **options)

    settings = {"schedule": "constant", "warmup_fraction": 0}
    train("uninterrupted", epochs=2, **settings)
    train("resumed", epochs=1, **settings)
    shutil.rmtree(source)
    train("resumed", epochs=2, **settings)
    runs = tmp_path / "resumed", tmp_path / "uninterrupted"
    assert_weights_equal(*(load_weights(run, "last.pt") for run in runs))
    assert len({read_record(run)["experiment_digest"] for run in runs}) == 1


@pytest.mark.parametrize(
    ("preset", "expected_preset", "expected_rate"),
    [(None, "small", 0.5e-3), ("small", "small", 3e-3), ("default", "default", 2e-3)],
)
def test_any_explicit_preset_overrides_the_initial_run(
    dataset, tmp_path, preset, expected_preset, expected_rate
):
    source = dataset.train("pyramid", tmp_path / "source", settings={"learning_rate": 0.5e-3}).run
    options = {"store": dataset.store, "train": dataset.val_file, "no_validation": True}
    options |= {"init_from": source, "preset": preset, "settings": {"width": 16, "epochs": 1}}
    record = read_record(vidground.train(out=tmp_path / "tuned", **options).run)
    assert (record["preset"], record["settings"]["learning_rate"]) == (
        expected_preset,
        expected_rate,
    )
    assert record["settings"]["mask_fraction"] == 0  # the source's, as no preset sets it
    assert (f"--preset {expected_preset}" in record["command"]) == (preset is not None)


def test_recorded_command_reproduces_the_run_after_an_interrupt(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script.py", "--api-key=hunter2"])
    run = dataset.train("tall", tmp_path / "my run", settings={"epochs": 2, "milestones": ()}).run
    record, expected = read_record(run), load_weights(run, "last.pt")
    assert (record["preset"], record["version"]) == ("small", vidground.__version__)
    assert "hunter2" not in json.dumps(record)
    shutil.rmtree(run)
    arguments, run_epoch = shlex.split(record["command"])[1:], Trainer.run_epoch

    def interrupt_second_epoch(self, loader, epoch):
        if epoch == 2:
            signal.raise_signal(signal.SIGINT)
        return run_epoch(self, loader, epoch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_epoch", interrupt_second_epoch)
        result = invoke_cli(*arguments)
    assert result.exit_code == 130
    assert "Repeat the same command to resume" in result.stderr
    for version in ("8", "9"):  # only the first call trains
        monkeypatch.setattr(
            "vidground.grounding.training.preparation.get_version", Mock(return_value=version)
        )
        assert invoke_cli(*arguments).exit_code == 0
    assert read_record(run)["version"] == "8"
    assert_weights_equal(load_weights(run, "last.pt"), expected)


def test_trackers_get_every_epoch_once(dataset, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    logged, log = [], wandb.Run.log

    def record_log(self, values, **options):
        logged.append((self.id, options["step"], values["loss"]))
        log(self, values, **options)

    monkeypatch.setattr(wandb.Run, "log", record_log)
    run = dataset.train("tall", tmp_path / "run").run
    assert not {"tensorboard", "wandb"} & {path.name for path in run.iterdir()}
    try:
        dataset.train("tall", run, settings={"epochs": 2}, trackers="tensorboard")
        dataset.train("tall", run, settings={"epochs": 3}, trackers=["tensorboard", "wandb"])
    finally:
        wandb.teardown()
    losses = [epoch["loss"] for epoch in RunDirectory(run).read_history()]
    scalars = events.EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [scalar.value for scalar in scalars] == pytest.approx(losses)
    run_id = (run / trackers.WANDB_ID_FILE).read_text()
    assert logged == [(run_id, epoch, loss) for epoch, loss in enumerate(losses, 1)]
    assert list(run.glob(f"wandb/offline-run-*/run-{run_id}.wandb"))


def test_unknown_or_missing_tracker_is_rejected_before_any_write(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    for name, message in [("mlflow", "no tracker 'mlflow'"), ("wandb", "pip install wandb")]:
        with pytest.raises(InputError, match=message):
            dataset.train("tall", tmp_path / "run", trackers=[name])
    assert not (tmp_path / "run").exists()


def test_shards_of_a_sweep_merge_their_results(dataset, tmp_path):
    options = {"store": dataset.store, "train": dataset.train_file, "video_features": "i3d"}
    options |= {"preset": "small", "settings": TINY_SETTINGS["tall"] | {"epochs": 1}}
    options |= {"axes": {"learning_rate": [0.01, 1e30, 0.001]}, "text_features": "distilbert"}
    assert len(vidground.sweep("tall", out=tmp_path, shard="1/3", **options)) == 1
    assert len(vidground.sweep("tall", out=tmp_path, shard="2/3", **options)) == 2
    actual = vidground.sweep("tall", out=tmp_path, shard="0/3", **options)
    assert actual == json.loads((tmp_path / "sweep.json").read_text())
    assert sorted(actual, key=str) == sorted(
        vidground.sweep("tall", out=tmp_path, **options), key=str
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["train", "--device", "auto"], "train --device cuda"),
        (
            ["sweep", "--axis", "seed=1,2", "--shards", "5"],
            "sweep --shard 1/2 --device cuda --axis seed=1,2",
        ),
    ],
)
def test_sbatch_script_runs_setup_lines_and_the_command(
    dataset, tmp_path, monkeypatch, arguments, expected
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "python").write_text('#!/bin/sh\necho "$LOADED $*"\n')
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    files = ["--store", dataset.store.location, "--train", str(dataset.train_file), "--out", "run"]

    def run_job(setup_line):
        script = invoke_cli("sbatch", *arguments, *files, "--setup", setup_line).stdout
        assert ("--array=0-1" in script) == ("sweep" in arguments)
        environment = {"SLURM_ARRAY_TASK_ID": "1"}
        return subprocess.run(
            ["/bin/bash", "-c", script], env=environment, capture_output=True, text=True
        )

    assert (
        run_job("export LOADED=yes").stdout == f"yes -P -m vidground {expected} {' '.join(files)}\n"
    )
    failed_job = run_job("false")
    assert (failed_job.returncode, failed_job.stdout) == (1, "")
    with pytest.raises(InputError, match="no setting 'epoch'"):
        invoke_cli("sbatch", *arguments, *files, "--set", "epoch=1")
    assert not (tmp_path / "run").exists()
