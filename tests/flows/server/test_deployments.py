"""`make serve`, and Prefect's own command line against it."""

import json
import os
import re
import shutil
import tomllib
from pathlib import Path

import httpx
import pytest
import yaml
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import vidground
from tests.support.fake_encoders import write_video
from tests.support.processes import get_listening_hosts, has_exited, wait_until
from tests.support.synthetic_dataset import TINY_SETTINGS, create_synthetic_dataset
from vidground.cli.commands.flow import run_serve

REPOSITORY_ROOT = Path(__file__).parents[3]


def test_prefect_settings_use_default_port_and_disable_telemetry():
    settings = tomllib.loads((REPOSITORY_ROOT / "prefect.toml").read_text())
    assert settings["api"]["url"] == f"http://127.0.0.1:{run_serve.__defaults__[0]}/api"
    assert settings["server"]["analytics_enabled"] is False


def assert_websockets_require_password_and_same_origin(url, password):
    options = {"subprotocols": ["prefect"], "proxy": None}
    for path in ["events/in", "events/out", "logs/out"]:
        websocket_url = f"ws{url.removeprefix('http')}/api/{path}"
        with pytest.raises(InvalidStatus, match="403"):
            connect(websocket_url, origin="http://other.example", **options)
        with connect(websocket_url, origin=url, **options) as websocket:
            websocket.send(json.dumps({"type": "auth", "token": "wrong"}))
            with pytest.raises(ConnectionClosed):
                websocket.recv(60)
        with connect(websocket_url, origin=url, **options) as websocket:
            websocket.send(json.dumps({"type": "auth", "token": password}))
            assert json.loads(websocket.recv(60))["type"] == "auth_success"


def test_deployments_run_publish_artifacts_and_can_be_canceled(start_module, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PREFECT_API_")]:
        monkeypatch.delenv(name)
    shutil.copy(REPOSITORY_ROOT / "prefect.yaml", tmp_path)
    data = tmp_path / "data" / "youmakeup"
    write_video(data / "videos" / "good.mp4", duration_seconds=1)
    (data / "videos" / "bad.mp4").write_text("<html>")
    (data / "annotations").mkdir()
    labels = {"duration": 1, "timestamps": [[0, 1]], "sentences": ["apply blush"]}
    annotations = dict.fromkeys(["good", "bad", "absent"], labels)
    (data / "annotations" / "steps.json").write_text(json.dumps(annotations))

    server = start_module("vidground", "serve", "--port", 0)
    match = wait_until(
        lambda: has_exited(server) or re.search(r"at (http\S+)\.", server.stderr_path.read_text())
    )
    assert not has_exited(server), server.stderr_path.read_text()
    url, token = match[1], {"client": "test"}
    api = httpx.Client(base_url=f"{url}/api", timeout=120, trust_env=False)
    dotenv_path = tmp_path / ".env"
    settings = dict(line.split()[0].split("=") for line in dotenv_path.read_text().splitlines())
    assert (settings["PREFECT_API_URL"], dotenv_path.stat().st_mode & 0o777) == (
        f"{url}/api",
        0o600,
    )
    password = settings["PREFECT_API_AUTH_STRING"]
    assert api.get("/csrf-token", params=token).status_code == 401
    assert api.get("/deployments/name/extract/sample").status_code == 401
    assert_websockets_require_password_and_same_origin(url, password)
    api.auth = tuple(password.split(":"))
    assert api.post("/deployments/filter").status_code == 403  # no CSRF token
    assert api.get("/health", headers={"Origin": "http://other.example"}).status_code == 403
    assert api.get("/health", headers={"Host": "rebound.example"}).status_code == 400
    api.headers["Prefect-Csrf-Token"] = api.get("/csrf-token", params=token).json()["token"]
    api.headers["Prefect-Csrf-Client"] = "test"
    deployments = api.post("/deployments/filter").json()
    assert len(deployments) == len(
        yaml.safe_load((REPOSITORY_ROOT / "prefect.yaml").read_text())["deployments"]
    )

    command = ["prefect", "deployment", "run", "extract/youmakeup", "--watch"]
    command += ["--param", "weights=random", "--param", "encoders=tsm:frames=8"]
    home = {"PREFECT_HOME": str(tmp_path / "home"), "DO_NOT_TRACK": "1"}
    assert start_module(*command, **home).wait(300) == 1
    assert vidground.open_store(data / "features.zarr").video_ids("tsm") == ["good"]
    artifacts = {item["key"]: item["data"] for item in api.post("/artifacts/filter").json()}
    assert artifacts["progress"] == 100
    outcomes = {row["video"]: row["outcome"] for row in json.loads(artifacts["report"])}
    assert outcomes == {"good": "extracted", "bad": "failed", "absent": "missing"}

    def get_task_states():
        return {item["name"]: item["state_type"] for item in api.post("/task_runs/filter").json()}

    wait_until(lambda: get_task_states() == {"good": "COMPLETED", "bad": "FAILED"})

    # The train flow shares this server, since starting one takes longer than the training.
    dataset = create_synthetic_dataset(tmp_path)
    train_parameters = {
        "model": "lgi",
        "settings": TINY_SETTINGS["lgi"] | {"epochs": 1},
        "store": dataset.store.location,
        "video_features": "i3d",
        "train": str(dataset.train_file),
        "val": str(dataset.val_file),
    }
    command = ["prefect", "deployment", "run", "train/sample", "--watch", "--watch-interval", 1]
    command += ["--params", json.dumps(train_parameters)]
    client = start_module(*command, **home)
    assert client.wait(300) == 0, client.stdout_path.read_text()
    assert (tmp_path / "runs" / "sample" / "best.pt").is_file()
    artifacts = {item["key"]: item["data"] for item in api.post("/artifacts/filter").json()}
    assert "R1@0.5" in {row["metric"] for row in json.loads(artifacts["scores"])}

    write_video(tmp_path / "long.mp4", duration_seconds=120)
    sample = api.get("/deployments/name/extract/sample").json()["id"]
    long_paths = ["./" * 2000 + "long.mp4"] * 150  # exceeds Prefect's default parameter size limit
    parameters = {"videos": long_paths, "encoders": "tsm", "weights": "random"}
    run = api.post(f"/deployments/{sample}/create_flow_run", json={"parameters": parameters})
    path = f"/flow_runs/{run.json()['id']}"
    wait_until(lambda: "long" in get_task_states())
    descendants = server.children(recursive=True)
    assert get_listening_hosts(descendants) == {"127.0.0.1"}
    api.post(f"{path}/set_state", json={"state": {"type": "CANCELLING"}}).raise_for_status()
    wait_until(lambda: api.get(path).json()["state_type"] == "CANCELLED")
    assert [p for p in descendants if not has_exited(p)] == server.children()
    assert vidground.open_store(tmp_path / "features.zarr").video_ids("tsm") == []

    server.terminate()
    assert server.wait(60) == 143
    wait_until(lambda: all(map(has_exited, descendants)))
    output = server.stderr_path.read_text() + server.stdout_path.read_text()
    assert "Traceback" not in output
    assert password not in output
    assert not dotenv_path.exists()
