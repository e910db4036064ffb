import importlib.metadata
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import vidground
from vidground.storage.records import FeatureSet, VideoRecord

REPOSITORY_ROOT = Path(__file__).parents[3]


@pytest.fixture
def store(tmp_path):
    store = vidground.open_store(tmp_path / "store", create=True)
    i3d = FeatureSet("i3d", "video", stride_seconds=1.0, untrained=True)
    store.add_feature_set(i3d)
    store.write(i3d, "good", np.ones((3, 4)), duration_seconds=3)
    failed = {"failure": "the file is empty", "failed_sets": [i3d.id]}
    store.write_video_record(VideoRecord("[red]\x1b[2J", "/v.mp4", None, None, **failed))
    return store.location


def test_status_escapes_failures_and_marks_untrained_sets(run_cli, store):
    exit_code, stdout, _ = run_cli("status", "--store", store)
    assert exit_code == 0
    assert "(untrained)  1 video, 3.0 s" in stdout
    assert r"[red]\x1b[2J (/v.mp4): the file is empty" in stdout
    summary = json.loads(run_cli("status", "--store", store, "--json")[1])
    assert (summary["feature_sets"][0]["videos"], len(summary["failures"])) == (1, 1)


def test_status_lists_damaged_record_and_continues(run_cli, store):
    next(Path(store).glob("i3d-*/good/zarr.json")).write_text("")
    exit_code, stdout, _ = run_cli("status", "--store", store)
    assert exit_code == 0
    assert "good/zarr.json is damaged" in stdout
    assert "the file is empty" in stdout


def test_verify_exits_1_on_damage(run_cli, store):
    assert run_cli("verify", "--store", store)[0] == 0
    next(Path(store).rglob("c.0.0")).unlink()
    exit_code, stdout, _ = run_cli("verify", "--store", store)
    assert (exit_code, "'good'" in stdout) == (1, True)


def test_user_error_prints_message_and_exits_2(run_cli, tmp_path):
    exit_code, stdout, stderr = run_cli("status", "--store", tmp_path / "typo")
    assert (exit_code, stdout) == (2, "")
    assert stderr.startswith("Error: There is no feature store")


def test_encoders_lists_settings_and_failed_download_exits_2(run_cli, tmp_path):
    names = {encoder["name"] for encoder in json.loads(run_cli("encoders", "--json")[1])}
    assert {"i3d", "siglip", "distilbert", "bert", "roberta"} <= names
    assert "seconds per row" in run_cli("encoders", "i3d")[1]
    exit_code, _, stderr = run_cli("weights", "download", "i3d")
    assert (exit_code, "put it at" in stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "excluded_module"), [(["--help"], "numpy"), (["status", "--store"], "torch")]
)
def test_help_and_status_avoid_slow_imports(store, arguments, excluded_module):
    command = [sys.executable, "-X", "importtime", "-m", "vidground", *arguments, store]
    log = subprocess.run(
        command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=True
    ).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in loaded
    assert not loaded & {excluded_module, "zarr", "prefect", "av"}
    assert "--help" not in arguments or "pydantic" not in loaded


def test_package_imports_beside_user_modules_named_like_its_subpackages(tmp_path):
    for name in ("flows", "grounding", "pipeline", "extractors", "storage"):
        (tmp_path / f"{name}.py").write_text("raise AssertionError('user module imported')")
    program = (
        f"import sys; sys.path.append({str(REPOSITORY_ROOT)!r}); import vidground; "
        "print(vidground.open_store.__module__, vidground.read_annotations.__module__)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert [name.partition(".")[0] for name in output.split()] == ["vidground", "vidground"]


def test_forget_deletes_features_and_rejects_unknown_id(run_cli, store):
    vidground.open_store(store).write_video_record(VideoRecord("good", "/good.mp4", None, None))
    exit_code, _, stderr = run_cli("forget", "good", "typo", "--store", store)
    assert (exit_code, "'typo'" in stderr) == (2, True)
    assert vidground.open_store(store).video_ids("i3d") == ["good"]
    assert run_cli("forget", "good", "good", "--store", store)[:2] == (0, "Forgot 1 video.\n")
    assert vidground.open_store(store).video_ids("i3d") == []


def test_version_comes_from_package_metadata_or_checkout(run_cli, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "1.2.3")
    assert run_cli("--version")[:2] == (0, "vidground 1.2.3\n")

    def raise_not_found(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", raise_not_found)
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    assert run_cli("--version")[:2] == (0, f"vidground {project['version']}+source\n")
