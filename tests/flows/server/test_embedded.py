"""`make features` and `vidground flow` as subprocesses, and their input validation."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import vidground
from tests.support.fake_encoders import write_video
from tests.support.processes import get_listening_hosts, has_exited, list_committed_ids, wait_until
from vidground.flows.preparation import prepare_extraction, split_encoder_specs
from vidground.flows.server import embedded

REPOSITORY_ROOT = Path(__file__).parents[3]


def run_make(*arguments, bin_directory=Path(sys.executable).parent):
    command = [
        "make",
        "-s",
        "-C",
        REPOSITORY_ROOT,
        "-o",
        ".venv/.installed",
        f"BIN={bin_directory}",
        *arguments,
    ]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def test_make_passes_variables_without_shell_expansion(tmp_path):
    (tmp_path / "vidground").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "vidground").chmod(0o755)
    text = """-a b's "c" $(shell false) $HOME `d` ;#*\\"""
    names = ["STORE", "ANNOTATIONS", "RECIPE", "ENCODERS", "WEIGHTS", "FRAME_RATE", "VIDEOS"]
    output = run_make("features", *(f"{n}={text}{n}" for n in names), bin_directory=tmp_path).stdout
    flags = ["--store", "--annotations", "--recipe", "--encoder", "--weights", "--frame-rate", "--"]
    pairs = zip(flags, names, strict=True)
    assert output.splitlines()[3:] == [word for flag, name in pairs for word in (flag, text + name)]
    assert run_make("features", bin_directory=tmp_path).stdout.splitlines()[3:] == ["--"]


def test_make_passes_ids_and_replaces_only_for_a_true_value(tmp_path):
    (tmp_path / "vidground").symlink_to(shutil.which("echo"))

    def list_arguments(*variables):
        return run_make("features", *variables, bin_directory=tmp_path).stdout.split()[3:]

    assert list_arguments("IDS=stem", "REPLACE=1") == ["--ids", "stem", "--replace", "--"]
    assert list_arguments("REPLACE=0") == list_arguments("REPLACE=false") == ["--"]
    result = run_make("features", "REPLACE=never", bin_directory=tmp_path)
    assert (result.returncode, result.stdout, "REPLACE=never" in result.stderr) == (2, "", True)


def assert_password_and_same_origin_are_required(environment):
    url = environment["PREFECT_API_URL"]
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as api:
        assert api.get("/admin/version").status_code == 401
        api.auth = tuple(environment["PREFECT_API_AUTH_STRING"].split(":"))
        assert api.get("/admin/version").status_code == 200
        assert api.get("/admin/version", headers={"Origin": "null"}).status_code == 403
        assert api.get("/admin/version", headers={"Host": "other.example"}).status_code == 400


def test_make_features_extracts_and_prints_next_commands(tmp_path, monkeypatch):
    write_video(tmp_path / "my videos" / "clip.mp4", duration_seconds=1)
    store = tmp_path / "it's.zarr"
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")  # as on many clusters
    variables = {"VIDEOS": tmp_path / "my videos", "STORE": store, "WEIGHTS": "random"}
    variables |= {"RECIPE": "youmakeup", "ENCODERS": "tsm:frames=8"}
    result = run_make("features", *(f"{name}={value}" for name, value in variables.items()))
    assert result.returncode == 0, result.stderr
    assert "for flow 'extract'" in result.stderr
    assert vidground.open_store(store).read("tsm", "clip").features.shape == (1, 2048)
    suggestions = result.stdout.partition("Next, try:\n")[2].splitlines()
    assert shlex.split(suggestions[0])[1:] == ["status", "--store", str(store)]


def test_killed_worker_or_driver_loses_only_videos_in_flight(start_module, tmp_path):
    video_ids = [f"v{index}" for index in range(8)]
    for video_id in video_ids:
        write_video(tmp_path / "videos" / f"{video_id}.mp4", duration_seconds=4)
    store = tmp_path / "features.zarr"
    command = ["tests.support.cli", "flow", "videos", "-e", "toy", "--workers", 1, "--json"]
    driver = start_module(*command, "--cluster", "local", delay_seconds=1)
    wait_until(lambda: list_committed_ids(store))
    (worker,) = [p for p in driver.children() if "spawn_main" in " ".join(p.cmdline())]
    worker.kill()
    wait_until(lambda: has_exited(worker))
    committed_count = len(list_committed_ids(store))
    wait_until(lambda: len(list_committed_ids(store)) > committed_count)
    descendants = driver.children(recursive=True)
    assert get_listening_hosts([driver, *descendants]) == {"127.0.0.1"}
    (server,) = [
        p for p in descendants if "vidground.flows.server.process" in " ".join(p.cmdline())
    ]
    assert server.environ()["PREFECT_SERVER_ANALYTICS_ENABLED"] == "false"
    assert_password_and_same_origin_are_required(server.environ())  # saves starting a server
    driver.kill()
    wait_until(lambda: all(map(has_exited, descendants)), 30)

    committed_ids = list_committed_ids(store)
    (tmp_path / "videos" / os.fsdecode(b"bad {0} \xff.mp4")).write_text("<html>")
    rerun = start_module(*command)
    assert rerun.wait(300) == 1
    report = json.loads(rerun.stdout_path.read_text())
    assert (report["skipped"], sorted(committed_ids + report["extracted"])) == (
        committed_ids,
        video_ids,
    )
    assert list(report["failed"]) == ["bad {0} \udcff"]
    assert "Finished in state Failed" in rerun.stderr_path.read_text()
    assert "Traceback" not in rerun.stderr_path.read_text()


@pytest.mark.parametrize(
    ("invalid_input", "message"),
    [
        ({"videos": "nowhere"}, "no file or .* at nowhere"),
        ({"encoders": "toy i4d"}, "no encoder 'i4d'"),
        ({"recipe": "youmakeupp"}, "youmakeupp"),
        ({"weights": "w.pt"}, "i3d:weights=w.pt"),
        ({"annotations": "."}, "has no .json"),
        ({"cluster": "lokal"}, "'lokal'"),
        ({"cluster": "local:workers=0"}, "workers=0"),
        ({"cluster": "slurm:partition=a;b"}, "partition=a;b"),
        ({"cluster": "slurm:nodes=2"}, "nodes=2.*Valid settings: jobs"),
    ],
)
def test_invalid_input_fails_before_server_starts(
    tmp_path, monkeypatch, fake_encoders, invalid_input, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(embedded, "start_embedded_server", lambda: pytest.fail("a server started"))
    with pytest.raises((vidground.InputError, vidground.EncoderError), match=message):
        embedded.run_embedded_flow(**{"store": "store", "encoders": "toy"} | invalid_input)
    assert list(tmp_path.iterdir()) == []


def test_sample_dataset_is_planned_without_inputs(tmp_path, monkeypatch, fake_encoders):
    monkeypatch.chdir(tmp_path)
    plan = prepare_extraction(store="store", encoders="toy toy-words").plan
    assert sorted(job.video.id for job in plan.jobs) == ["home", "outdoors", "space"]
    assert [len(sentences) for sentences in plan.sentences.values()] == [9]
    directory_plan = prepare_extraction(
        store="store", encoders="toy-words", annotations="sample"
    ).plan
    assert directory_plan.sentences == plan.sentences


def test_encoder_specs_are_split_only_at_encoder_names():
    assert split_encoder_specs(" i3d  c3d\ttsm ") == ["i3d", "c3d", "tsm"]
    spaced = "i3d:weights=my  best.pt, fps=8"
    assert split_encoder_specs(f"{spaced} TSM:frames=8") == [spaced, "TSM:frames=8"]
