"""`compare` on trained runs."""

import json
import shutil
import sys

import pytest

import vidground
from vidground.grounding.models import registry
from vidground.pipeline.errors import InputError

MODULE_SOURCE = "from examples.boundary_model import BoundaryModel\nclass Mine(BoundaryModel): ..."


@pytest.fixture
def train_run(dataset, tmp_path, no_plots):
    def train(name, model="pyramid", **settings):
        # Without `val`, each seed holds out other videos.
        options = {"store": dataset.store, "train": dataset.train_file, "video_features": "i3d"}
        settings |= {"epochs": 1, "width": 16}
        return vidground.train(
            model, out=tmp_path / name, preset="small", settings=settings, **options
        )

    return train


def test_runs_that_differ_only_in_seed_share_a_row(dataset, train_run, tmp_path, caplog):
    reports = [train_run(f"base-{seed}", seed=seed) for seed in (1, 2)]
    train_run("slow", seed=3, learning_rate=1e-5)
    shutil.copytree(tmp_path / "base-1", tmp_path / "copy")
    options = {"annotations": dataset.val_file, "store": dataset.store}

    rows = vidground.compare(tmp_path, curves=tmp_path / "curves.svg", **options).rows
    seeds = {row.name: [source.seed for source in row.sources] for row in rows}
    assert seeds == {"base": [1, 2], "copy": [1], "slow": [3]}
    expected = [
        vidground.evaluate(vidground.predict(run=report.run, **options), dataset.val_file)["mIoU"]
        for report in reports
    ]
    assert rows[0].scores["mIoU"].mean == pytest.approx(sum(expected) / 2)
    assert "Training loss" in (tmp_path / "curves.svg").read_text()
    assert "inflate" not in caplog.text

    sources = {"mixed": [reports[0], vidground.load_run(tmp_path / "slow")]}
    vidground.compare(sources, dataset.train_file, store=dataset.store)
    assert "'mixed' differ in more than their seed" in caplog.text
    assert "was trained on (11) inflate" in caplog.text
    with pytest.raises(InputError, match="Pass --store"):
        vidground.compare(reports, dataset.val_file)


def test_users_model_is_imported_only_when_named(dataset, train_run, tmp_path, monkeypatch):
    (tmp_path / "compared_module.py").write_text(MODULE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_custom_models", {})
    reports = [train_run("mine", "compared_module.Mine"), train_run("builtin")]
    registry._custom_models.clear()
    del sys.modules["compared_module"]

    with pytest.raises(InputError, match=r"pass --model compared_module\.Mine"):
        vidground.compare(reports, dataset.val_file, store=dataset.store)
    assert "compared_module" not in sys.modules
    comparison = vidground.compare(
        reports, dataset.val_file, store=dataset.store, model="compared_module.Mine"
    )
    rows = json.loads(json.dumps(comparison.to_json()))["rows"]
    assert [row["sources"][0]["model"] for row in rows] == ["compared_module.Mine", "pyramid"]
