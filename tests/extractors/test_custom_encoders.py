"""Users' encoders, through examples/color_encoder.py."""

import json
import pickle
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import vidground
from tests.support.fake_encoders import write_video
from tests.support.plugins import EXAMPLES
from vidground.cli import build_app
from vidground.flows.preparation import prepare_extraction, split_encoder_specs
from vidground.pipeline.features.feature_sets import create_encoder_for_set, create_feature_set
from vidground.pipeline.recipes import select_encoders

pytestmark = pytest.mark.usefixtures("project")

ENCODER = "color_encoder.ColorEncoder"


def get_set_id(spec, recipe=None):
    return create_feature_set(select_encoders([spec] if spec else [], recipe)[0]).id


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_example_is_under_60_lines(path):
    assert len(path.read_text().splitlines()) < 60


def test_extraction_by_dotted_path_is_resumed_by_class_and_instance(project):
    write_video(Path("videos/dark.mp4"), duration_seconds=1, initial_brightness=20)
    report = vidground.extract("videos", store="s", encoders=f"{ENCODER}:bins=2", workers=1)
    assert report.extracted == ["dark"]
    assert vidground.open_store("s").read("color", "dark").features.tolist() == [[1] + [0] * 7]
    encoder_type = sys.modules["color_encoder"].ColorEncoder
    assert vidground.extract("videos", store="s", encoders=encoder_type(bins=2)).skipped == ["dark"]
    assert get_set_id(encoder_type) == get_set_id(ENCODER) != report.feature_sets[0].id

    project.reset_imports()
    with pytest.raises(vidground.InputError, match=f"-e {ENCODER}:.*bins=2.* --encoder {ENCODER}"):
        create_encoder_for_set(vidground.open_store("s").get_feature_set("color"))
    with pytest.raises(vidground.VidgroundError):
        vidground.extract("videos", store="s")
    assert "color_encoder" not in sys.modules


def test_stored_name_that_is_a_dotted_path_is_never_imported():
    write_video(Path("videos/a.mp4"), duration_seconds=1)
    store = vidground.open_store("s", create=True)
    store.add_feature_set(video_set := vidground.FeatureSet(ENCODER, "video", stride_seconds=1))
    store.write(video_set, "a", np.ones((1, 2)), duration_seconds=1)
    for call in [
        lambda: vidground.extract("videos", store=store),
        lambda: vidground.extract("videos", store=store, encoders=video_set.id),
        lambda: vidground.top_classes(store, "a"),
        lambda: vidground.Search(store).find("red"),
    ]:
        with pytest.raises(vidground.VidgroundError):
            call()
    assert "color_encoder" not in sys.modules


def test_set_id_follows_revision_settings_and_weights(project):
    ids = [get_set_id(ENCODER), get_set_id(f"{ENCODER}:stride=2")]
    for value in (2.0, 3.0):
        torch.save({"scale": torch.full((64,), value)}, "weights.pt")
        ids.append(get_set_id(f"{ENCODER}:weights=weights.pt"))
    Path("weights.pt").rename("moved.pt")
    assert get_set_id(f"{ENCODER}:weights=moved.pt") == ids[-1]
    for old, new in [
        ("revision = 1", "revision = 2"),
        ("torch.ones(", "torch.rand("),  # weights that no file holds
    ]:
        project.replace_source("color_encoder.py", old, new)
        ids.append(get_set_id(ENCODER))
    assert get_set_id(ENCODER) == ids[-1]
    assert len(set(ids)) == len(ids)


def test_subclass_does_not_inherit_a_name():
    Path("mine.py").write_text(
        "from color_encoder import ColorEncoder\nclass WarmColor(ColorEncoder): pass"
    )
    assert get_set_id("mine.WarmColor").startswith("warm-color-")


def test_recipe_and_entry_point_name_the_same_set(project, caplog):
    expected = get_set_id(ENCODER)
    project.reset_imports()
    Path("recipe.toml").write_text(f'[[encoder]]\nname = "{ENCODER}"')
    assert get_set_id(None, "recipe.toml") == expected
    project.install("[vidground.encoders]\nrgb = color_encoder:ColorEncoder\nbad = absent:Encoder")
    assert get_set_id("rgb") == get_set_id("color") == expected
    assert "Ignoring the plugin absent:Encoder" in caplog.text


@pytest.mark.parametrize(
    ("spec", "source", "message"),
    [
        ("absent.Encoder", "", "neither installed nor in the current directory"),
        ("mine.py", "", "is a file. Name a class in it"),
        ("mine.Absent", "", "has no class 'Absent'"),
        ("mine.A", "A = 1", "is not a subclass"),
        ("mine.A", "\n1 / 0", r"ZeroDivisionError.*mine.py, line 3"),
        ("mine.A", "class A(", "SyntaxError"),
        ("mine.A", "class A(vidground.TextEncoder): pass", "must define: build_network, width"),
        ("mine.A", "class A(ColorEncoder): name = 'i3d'", "Give it another name"),
        ("mine.A", "class A(ColorEncoder): name = 'a/b'", "Use lower-case letters"),
        (f"{ENCODER}:bins=1", "", "bins=1"),
        (f"{ENCODER}:weights=absent.pt", "", "no weights file"),
    ],
)
def test_invalid_class_gets_a_message(spec, source, message):
    Path("mine.py").write_text(f"import vidground; from color_encoder import *\n{source}")
    with pytest.raises(vidground.EncoderError, match=message):
        get_set_id(spec)


def test_dask_worker_imports_the_encoder_from_the_drivers_directory(project, monkeypatch):
    from vidground.flows.cluster.worker import WorkerRunConfig

    project.replace_source("color_encoder.py", 'name = "color"', "")
    write_video(Path("a.mp4"), duration_seconds=1)
    with closing(prepare_extraction("none", videos="a.mp4", store="s", encoders=ENCODER)) as driver:
        message = pickle.dumps(WorkerRunConfig.create("run", driver.request, driver.plan.encoders))
    project.reset_imports()
    monkeypatch.chdir("/")
    config = pickle.loads(message)  # as the scheduler does
    assert "color_encoder" not in sys.modules
    [(feature_set, encoder)] = config.load_encoders().items()
    assert create_feature_set(encoder) == feature_set


def test_dotted_path_starts_a_spec_unlike_a_file_name():
    expected = ["i3d:weights=my best.pt", f"{ENCODER}:bins=2"]
    assert split_encoder_specs(" ".join(expected)) == expected


def test_encoders_command_describes_a_class():
    [description] = json.loads(
        CliRunner().invoke(build_app(), ["encoders", ENCODER, "--json"]).stdout
    )
    assert description["settings"]["bins"] == {"default": 4, "meaning": "bins per channel"}
