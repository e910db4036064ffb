"""End-to-end training on the synthetic dataset."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from tests.support.synthetic_dataset import COARSE, I3D, SENTENCES, TEXT_SET, TINY_SETTINGS
from vidground.cli import build_app
from vidground.extractors.errors import EncoderError
from vidground.grounding.data.loader import BatchLoader
from vidground.grounding.evaluation.evaluator import EvaluationReport, FixedSpanScores, evaluate
from vidground.grounding.inference.grounder import load_run
from vidground.grounding.inference.prediction import predict
from vidground.grounding.inference.run_directory import RunDirectory
from vidground.grounding.models.presets import MODELS
from vidground.grounding.training.trainer import Trainer
from vidground.pipeline.annotations import read_annotations
from vidground.pipeline.errors import InputError
from vidground.storage.errors import StoreError
from vidground.storage.store import open_store

pytestmark = pytest.mark.usefixtures("no_plots")


def read_run_state(run):
    """Return a run's metrics, without resource usage, and its weights."""
    directory = RunDirectory(run)
    history = [{**epoch, "seconds": 0, "peak_gigabytes": 0} for epoch in directory.read_history()]
    states = directory.load_checkpoint("best.pt"), directory.load_checkpoint("last.pt")["model"]
    return history, [tensor.tolist() for state in states for tensor in state.values()]


def build_cli_options(model):
    values = {k: v[0] if isinstance(v, tuple) else v for k, v in TINY_SETTINGS[model].items()}
    return ["--model", model, "--preset", "small", *(f"--set={k}={v}" for k, v in values.items())]


@pytest.fixture(scope="module")
def run(dataset, tmp_path_factory):
    return dataset.train("dptmo", tmp_path_factory.mktemp("run")).run


@pytest.mark.parametrize("model", MODELS)
def test_model_learns_and_saved_run_reproduces_reported_scores(dataset, tmp_path, model):
    learning_rate = TINY_SETTINGS[model].get("learning_rate", 0.02)
    settings = {"epochs": 6, "learning_rate": learning_rate, "milestones": ()}
    features = ["i3d", "coarse"]
    report = dataset.train(model, tmp_path, settings=settings, video_features=features)
    result = evaluate(
        predict(dataset.val_file, store=dataset.store, run=tmp_path), dataset.val_file
    )
    assert {key: result[key] for key in report.scores} == pytest.approx(report.scores, abs=0.01)
    assert result["R1@0.5"] >= 70 > 1.5 * result["fixed_span"]["R1@0.5"]
    assert result["R1@0.5"] == max(
        epoch["R1@0.5"] for epoch in RunDirectory(tmp_path).read_history()
    )


class SimulatedCrash(BaseException):
    pass


@pytest.mark.parametrize(
    ("model", "write_limits"),
    [("dptmo", range(1, 7)), ("lgi", [4]), ("mml", [4]), ("pyramid", [4]), ("snag", [4])],
)
def test_run_interrupted_at_any_write_resumes_to_the_same_state(
    dataset, tmp_path, model, write_limits
):
    settings, fsync = {"epochs": 2, "milestones": (1,), "select_by": "mIoU"}, os.fsync
    expected = read_run_state(
        dataset.train(model, tmp_path / "uninterrupted", settings=settings).run
    )
    for write_limit in write_limits:
        remaining_writes = iter(range(write_limit))

        def fsync_or_crash(descriptor, remaining_writes=remaining_writes):
            if next(remaining_writes, None) is None:
                raise SimulatedCrash
            fsync(descriptor)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(SimulatedCrash):
            patch.setattr(os, "fsync", fsync_or_crash)  # once per file, before its rename
            dataset.train(model, tmp_path / str(write_limit), settings=settings)
        dataset.train(model, tmp_path / str(write_limit), settings=settings, cache_gigabytes=0)
        assert read_run_state(tmp_path / str(write_limit)) == expected


def test_run_can_be_extended_but_not_modified_or_overwritten(dataset, run, tmp_path):
    directory = shutil.copytree(run, tmp_path / "run")
    before = read_run_state(directory)
    for overrides, message in [
        ({"settings": {"margin": 0.2}}, "margin is 0.1, not 0.2"),
        ({"video_features": "coarse"}, "the features are video=i3d"),
        ({"val": None}, "the annotations differ"),
    ]:
        with pytest.raises(InputError, match=message):
            dataset.train("dptmo", directory, **overrides)
    with RunDirectory(directory).lock(), pytest.raises(InputError, match="Another process"):
        dataset.train("dptmo", directory)
    with pytest.raises(InputError, match="neither empty nor a run directory"):
        dataset.train("dptmo", tmp_path)
    dataset.train("dptmo", directory)
    assert read_run_state(directory) == before
    for out in (directory, tmp_path / "uninterrupted"):
        dataset.train("dptmo", out, settings={"epochs": 2})
    assert read_run_state(directory) == read_run_state(tmp_path / "uninterrupted")
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_default_validation_split_is_a_seeded_tenth(dataset, tmp_path, monkeypatch):
    training_ids, original_init = [], BatchLoader.__init__

    def record_training_ids(self, model, videos, *rest):
        training_ids.append({video.video_id for video in videos})
        original_init(self, model, videos, *rest)

    monkeypatch.setattr(BatchLoader, "__init__", record_training_ids)
    held_out = []
    for index, seed in enumerate((1, 1, 2)):
        report = dataset.train("mmn", tmp_path / str(index), val=None, settings={"seed": seed})
        held_out.append(RunDirectory(report.run).read_record().validation_video_ids)
        assert (
            (len(held_out[-1]), len(training_ids[-1] - {*held_out[-1]}))
            == (1, len(training_ids[-1]))
            == (1, 11)
        )
    assert held_out[0] == held_out[1] != held_out[2]


def test_out_of_memory_error_names_batch_size(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "step", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(EncoderError, match="batch_size=12 ran out of memory"):
        dataset.train("tall", tmp_path)


def test_objects_are_accepted_in_place_of_paths_and_names(dataset, tmp_path):
    names = {"store": dataset.store.location, "video_features": ["i3d", "coarse"]}
    expected = dataset.train("mmn", tmp_path / "names", text_features="distilbert", **names)
    train, val = map(read_annotations, (dataset.train_file, dataset.val_file))
    objects = {
        "train": train,
        "val": val,
        "video_features": [I3D, COARSE],
        "text_features": TEXT_SET,
    }
    actual = dataset.train("mmn", tmp_path / "objects", **objects)
    assert read_run_state(actual.run) == read_run_state(expected.run)

    run = load_run(actual.run)
    predictions = predict(val, store=dataset.store, run=run)
    assert predictions == predict(dataset.val_file, store=names["store"], run=expected.run)
    report = evaluate(predictions, val, train)
    assert report == evaluate(predictions, dataset.val_file, dataset.train_file)
    assert report.keys() == EvaluationReport.__required_keys__
    assert report["fixed_span"].keys() == FixedSpanScores.__required_keys__
    assert dataset.train("mmn", run, settings={"epochs": 2}, **objects).run == actual.run
    assert load_run(run).settings.epochs == 2


def test_nan_loss_aborts_training(dataset, tmp_path):
    with pytest.raises(InputError, match=r"training has stopped.*learning_rate below"):
        dataset.train("tall", tmp_path, settings={"learning_rate": 1e30})
    assert not (tmp_path / "best.pt").exists()


def test_run_rejects_feature_sets_with_different_settings(run, tmp_path):
    other = open_store(tmp_path / "other", create=True)
    other.add_feature_set(replace(I3D, settings={"fps": 32}))
    with pytest.raises(InputError, match="different settings: fps=32, not 16"):
        load_run(run).open(other)


def test_score_maps_agree_with_the_ranking(dataset, run):
    grounder = load_run(run).open(dataset.store)
    maps, best = (
        grounder.compute_score_maps("val0", SENTENCES[0]),
        grounder.rank("val0", SENTENCES)[0],
    )
    assert np.allclose(maps["agnostic"] * maps["conditioned"], maps["joint"], equal_nan=True)
    first, last = np.unravel_index(np.nanargmax(maps["joint"]), (12, 12))
    seconds = dataset.store.entry(I3D, "val0").duration_seconds / 12
    assert best.spans_seconds[0] == pytest.approx([first * seconds, (last + 1) * seconds])
    assert len(grounder.video_ids) == 16


def test_cli_reports_missing_videos_and_counts_them_as_misses(dataset, tmp_path):
    videos = json.loads(dataset.val_file.read_text())
    labels = tmp_path / "labels.json"
    labels.write_text(json.dumps({**videos, "missing": videos["val0"]}))
    store, out = ["--store", dataset.store.location], tmp_path / "out.json"

    def invoke_cli(*arguments, exit_code):
        result = CliRunner().invoke(
            build_app(), [*map(str, arguments), "--json"], catch_exceptions=False
        )
        assert result.exit_code == exit_code
        return json.loads(result.stdout)

    files = ["--train", dataset.train_file, "--val", labels, "--out", tmp_path / "run"]
    trained = invoke_cli(
        "train", *build_cli_options("mmn"), "--set", "epochs=2", *store, *files, exit_code=1
    )
    files = ["--annotations", labels, "--out", out, "--submission", tmp_path / "results.json"]
    predicted = invoke_cli("predict", "--run", tmp_path / "run", *store, *files, exit_code=1)
    scored = invoke_cli("evaluate", out, "--annotations", labels, exit_code=0)
    assert trained["missing_videos"] == predicted["missing_videos"] == ["missing"]
    assert trained["queries"] == scored["queries"] == 25
    assert scored["mIoU"] == pytest.approx(trained["scores"]["mIoU"])
    assert len(json.loads((tmp_path / "results.json").read_text())) == 25
    with pytest.raises(InputError, match="would replace an input"):
        predict(labels, store=dataset.store, run=tmp_path / "run", out=labels)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("dptmo", {"settings": {"epoch": 3}}, "no setting 'epoch'"),
        ("dptmo", {"settings": {"clips": "many"}}, "clips=many"),
        ("dptmo", {"settings": {"kernel": 4}}, "must be odd"),
        ("dptmo", {"video_features": "objects=i3d"}, "no role 'objects'"),
        ("dptmo", {"video_features": "i3d:fps=8"}, "no video feature set"),
        ("dptmo", {"text_features": ["distilbert", "verb-object"]}, "takes one text"),
        ("dptmo", {"video_features": replace(I3D, revision=2)}, "no video feature set"),
        ("dptmo", {"video_features": {"objects": I3D}}, "no role 'objects'"),
        ("dptmo", {"video_features": TEXT_SET}, "takes video features"),
        ("dptmo", {"text_features": I3D}, "takes text features"),
        ("mml", {"video_features": []}, "Choose with --video-features"),
    ],
)
def test_invalid_options_raise_before_any_write(dataset, tmp_path, model, options, message):
    with pytest.raises((InputError, StoreError), match=message):
        dataset.train(model, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_fine_tuning_starts_at_its_epoch_and_is_saved_with_the_run(dataset, tmp_path):
    from tests.support.tiny_models import save_model

    save_model("bert", tmp_path / "bert")
    options = {"text_features": f"bert:weights={tmp_path / 'bert'}"}

    def train_and_read_embeddings(epochs):
        settings = {"finetune_from_epoch": 2, "epochs": epochs}
        report = dataset.train("mmn", tmp_path / "run", settings=settings, **options)
        state = RunDirectory(report.run).load_checkpoint("last.pt")["model"]
        return report, state["language_model.model.embeddings.word_embeddings.weight"]

    from safetensors.torch import load_file

    pretrained = load_file(tmp_path / "bert/model.safetensors")[
        "bert.embeddings.word_embeddings.weight"
    ]
    assert torch.equal(train_and_read_embeddings(1)[1], pretrained)
    report, tuned = train_and_read_embeddings(2)
    assert not torch.equal(tuned, pretrained)
    predictions = predict(dataset.val_file, store=dataset.store, run=report.run)
    assert evaluate(predictions, dataset.val_file)["mIoU"] == pytest.approx(report.scores["mIoU"])


def test_distributed_training_with_two_processes(dataset, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    files = ["--train", dataset.train_file, "--val", dataset.val_file, "--out", tmp_path]
    # With 12 videos, the last batch has one for two processes.
    overrides = ["epochs=15", "batch_size=11", "learning_rate=0.02", "weight_decay=0"]
    arguments = [
        *build_cli_options("mmn"),
        *(f"--set={override}" for override in overrides),
        "--device=cpu",
    ]
    arguments += ["--store", dataset.store.location, *files, "--json"]
    result = subprocess.run(
        [*launch, "-m", "vidground", "train", *arguments],
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    assert "in 2 processes" in result.stderr
    report = json.loads(result.stdout)  # printed once
    assert report["epochs"] == 15
    assert report["scores"]["R1@0.5"] >= 75
