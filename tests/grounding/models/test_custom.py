"""Users' models, through examples/boundary_model.py."""

import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pydantic import SecretStr
from typer.testing import CliRunner

import vidground
from tests.support.synthetic_dataset import SENTENCES
from vidground.cli import build_app

pytestmark = pytest.mark.usefixtures("project", "no_plots")

MODEL = "boundary_model.BoundaryModel"


@pytest.fixture
def options(dataset):
    files = {"store": dataset.store, "train": dataset.train_file, "val": dataset.val_file}
    return files | {"preset": "small", "settings": {"epochs": 1}, "out": "run"}


def invoke_cli(*arguments):
    result = CliRunner().invoke(
        build_app(), [*map(str, arguments), "--json"], catch_exceptions=False
    )
    return json.loads(result.stdout)


def test_model_learns_and_its_run_needs_the_class_named(project, dataset, options):
    settings = {"epochs": 8, "learning_rate": 0.02, "clips": 12, "batch_size": 16}
    report = vidground.train(MODEL, **options | {"settings": settings})
    assert report.model == MODEL
    assert report.scores["R1@0.5"] >= 70 > 1.5 * report.fixed_span["R1@0.5"]

    project.reset_imports()
    for call in [
        lambda: vidground.load_run("run"),
        lambda: vidground.predict(dataset.val_file, store=dataset.store, run="run"),
        lambda: vidground.Search(dataset.store, run="run"),
        lambda: vidground.compare(["run"], dataset.val_file, store=dataset.store),
        lambda: vidground.train(**options | {"out": "other", "init_from": "run"}),
    ]:
        with pytest.raises(vidground.InputError, match=f"--model {MODEL}"):
            call()
    assert "boundary_model" not in sys.modules
    with pytest.raises(vidground.InputError, match=f"is {MODEL}, not pyramid"):
        vidground.load_run("run", model="pyramid")

    Path("boundary_model.py").rename("moved.py")
    arguments = [
        "--run",
        "run",
        "--model",
        "moved.BoundaryModel",
        "--store",
        dataset.store.location,
    ]
    invoke_cli("predict", *arguments, "--annotations", dataset.val_file, "--out", "out.json")
    scores = vidground.evaluate("out.json", dataset.val_file)
    assert scores["mIoU"] == pytest.approx(report.scores["mIoU"], abs=0.01)
    run = vidground.load_run("run", model="moved.BoundaryModel")
    [best] = run.open(dataset.store).rank("val0", SENTENCES[:1], 1)[0].spans_seconds
    moment = invoke_cli("search", SENTENCES[0], *arguments, "--video", "val0")["results"][0]
    assert [moment["start_seconds"], moment["end_seconds"]] == pytest.approx(best, abs=0.01)


def test_entry_point_sweeps_and_loads_without_being_named(project, dataset, options):
    project.install("[vidground.models]\nboundary = boundary_model:BoundaryModel")
    results = vidground.sweep("boundary", axes={"width": ["4", "8"]}, **options)
    assert sorted(row["settings"]["width"] for row in results) == [4, 8]
    project.reset_imports()
    sys.path.append(str(project.directory))
    assert vidground.load_run(results[0]["run"]).settings.width == results[0]["settings"]["width"]


def test_class_with_global_random_generators_resumes_exactly(options):
    class NoisyModel(vidground.CustomModel):
        class Settings(vidground.ModelSettings):
            token: SecretStr = SecretStr("")

        def __init__(self, settings, video_width, text_width):
            super().__init__(settings, video_width, text_width)
            self.layer = torch.nn.Linear(video_width, 1)

        def compute_loss(self, batch):
            assert not batch.video_features[~batch.video_mask].any()
            target = random.random() + np.random.rand() + torch.rand(())
            return {"noise": (self.layer(batch.video_features) - target).square().mean()}

        def predict_spans(self, batch):
            assert not batch.span_mask.any()
            return batch.row_spans_seconds, self.layer(batch.video_features)[..., 0]

    settings = {"feature_dropout": 0.1, "standardize": True, "token": "hunter2"}
    for out, epochs in [("a", 1), ("a", 2), ("b", 2)]:
        changes = {"out": out, "preset": "default", "settings": settings | {"epochs": epochs}}
        vidground.train(NoisyModel, **options | changes)
    actual, expected = (torch.load(f"{out}/last.pt")["model"] for out in "ab")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert "loss_noise" in Path("a/metrics.jsonl").read_text()
    assert "hunter2" not in Path("a/run.json").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def compute_loss", "def loss", "must define: compute_loss"),
        ("(vidground.CustomModel)", "(nn.Module)", "not a subclass of vidground.CustomModel"),
        ("Settings(vidground.ModelSettings)", "Settings", "subclass of vidground.ModelSettings"),
        ("argmin(1))", "argmin(1), reduction='none')", r"scalar tensor.*not \(32, 2\)"),
        ("return spans_seconds,", "return spans_seconds[:, 0],", r"not \(5, 2\) and \(5, 136\)"),
        ("return spans_seconds,", "return spans_seconds / 0,", "NaN or infinity"),
    ],
)
def test_invalid_class_gets_a_message(project, options, old, new, message):
    project.replace_source("boundary_model.py", old, new)
    with pytest.raises(vidground.InputError, match=message):
        vidground.train(MODEL, **options)


def test_run_does_not_resume_with_other_layers(project, options):
    vidground.train(MODEL, **options)
    project.replace_source("boundary_model.py", "2, 5, padding=2", "2, 3, padding=1")
    with pytest.raises(vidground.InputError, match="have changed since run was trained"):
        vidground.train(MODEL, **options | {"settings": {"epochs": 2}})
