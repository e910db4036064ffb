"""Hyperparameter sweeps on the synthetic dataset."""

import inspect
import json
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tests.support.synthetic_dataset import COARSE, I3D, TEXT_SET, TINY_SETTINGS
from vidground.grounding.inference.run_directory import RunDirectory
from vidground.grounding.training.runner import train
from vidground.grounding.training.sweep import MML_AXES, SweepResult, sweep
from vidground.grounding.training.trainer import Trainer
from vidground.pipeline.annotations import read_annotations
from vidground.pipeline.errors import InputError
from vidground.storage.errors import StoreError

pytestmark = pytest.mark.usefixtures("no_plots")


def test_sweep_ranks_all_combinations_and_skips_finished_runs(dataset, tmp_path):
    options = {"store": dataset.store, "train": dataset.train_file, "val": dataset.val_file}
    options |= {
        "preset": "small",
        "settings": TINY_SETTINGS["mml"] | {"epochs": 1},
        "out": tmp_path,
    }
    with pytest.raises(StoreError, match="ade20k"):
        sweep(video_features="i3d", **options)
    options["video_features"] = ["i3d", "objects=coarse", "concepts=i3d", "tsm=coarse"]
    axes = {"object_scale": ["0", "1"], "learning_rate": ["0.01", "1e30"]}
    results = sweep(axes=axes, **options)
    assert ["error" in row for row in results] == [False, False, True, True]
    assert results[0]["R1@0.5"] >= results[1]["R1@0.5"]
    assert results[0]["mIoU"] != results[1]["mIoU"]
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/best.pt")}
    assert (
        sweep(axes=axes, **options) == results == json.loads((tmp_path / "sweep.json").read_text())
    )
    assert modification_times == {
        path: path.stat().st_mtime_ns for path in tmp_path.glob("*/best.pt")
    }
    assert np.prod([len(values) for values in MML_AXES.values()]) == 128


@pytest.fixture
def options(dataset, tmp_path):
    """The arguments of a two-run sweep, as objects instead of paths and names."""
    return {
        "store": dataset.store,
        "train": read_annotations(dataset.train_file),
        "val": read_annotations(dataset.val_file),
        "out": tmp_path,
        "axes": {"object_scale": [0, 1]},
        "preset": "small",
        "settings": TINY_SETTINGS["mml"] | {"epochs": 1},
        "video_features": {"video": I3D, "objects": [COARSE]},
        "text_features": TEXT_SET,
    }


def test_sweep_declares_every_keyword_of_train():
    expected, actual = (dict(inspect.signature(f).parameters) for f in (train, sweep))
    del expected["model"], actual["model"], actual["axes"], actual["shard"]
    del expected["no_validation"]  # a sweep ranks its runs by validation scores
    assert actual == expected


def test_unknown_keys_of_sweep_json_are_ignored_and_kept(options, tmp_path):
    results, path = sweep(**options), tmp_path / "sweep.json"
    assert results[0].keys() == SweepResult.__annotations__.keys() - {"error"}
    annotated = [row | {"note": index} for index, row in enumerate(results)]
    path.write_text(json.dumps(annotated))
    assert sweep(**options) == results
    assert json.loads(path.read_text()) == annotated


@pytest.mark.parametrize("text", ["[{", '{"method": "grid"}', '[{"run": 1}]', "notes"])
def test_foreign_sweep_json_is_not_replaced(options, tmp_path, text):
    (tmp_path / "sweep.json").write_text(text)
    with pytest.raises(InputError, match="not an output of `vidground sweep`"):
        sweep(**options)
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


def test_run_that_is_out_of_memory_does_not_stop_the_sweep(options, monkeypatch):
    monkeypatch.setattr(Trainer, "step", Mock(side_effect=torch.OutOfMemoryError))
    first, second = sweep(**options)
    assert "object_scale=0" in first["error"]
    assert "batch_size=12 ran out of memory" in second["error"]


def test_seed_axis_without_val_has_one_validation_split(options, dataset, tmp_path):
    results = sweep(**options | {"val": None, "axes": {"seed": [1, 2, 3]}})
    runs = [row["run"] for row in results] + [dataset.train("tall", tmp_path / "a", val=None).run]
    records = [RunDirectory(run).read_record() for run in runs]
    assert len({(*record.validation_video_ids, record.data_digest) for record in records}) == 1
