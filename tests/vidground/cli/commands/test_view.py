import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np

import vidground
from vidground.storage.records import FeatureSet

REPOSITORY_ROOT = Path(__file__).parents[4]


def test_view_prints_url_serves_store_and_exits_0_on_sigint(tmp_path):
    store = vidground.open_store(tmp_path, create=True)
    feature_set = FeatureSet("i3d", "video", stride_seconds=1.0)
    store.add_feature_set(feature_set)
    store.write(feature_set, "clip", np.ones((3, 4)), duration_seconds=3)
    with subprocess.Popen(
        [sys.executable, "-m", "vidground", "view", "--store", tmp_path, "--port", "0"],
        cwd=REPOSITORY_ROOT,
        stdout=subprocess.PIPE,
        text=True,
        # A background job inherits SIG_IGN.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as server:
        try:
            url = server.stdout.readline().strip()
            assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=[0-9a-f]{48}", url)
            api_url = httpx.URL(url).copy_with(path="/api/store")
            overview = httpx.get(api_url, trust_env=False, timeout=60).json()
            assert [video["id"] for video in overview["videos"]] == ["clip"]
            assert "unavailable_reason" in overview["search"]  # i3d has no text encoder
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0
        finally:
            server.kill()


def test_view_exits_2_without_store(run_cli, tmp_path):
    exit_code, stdout, stderr = run_cli("view", "--store", tmp_path / "typo", "--port", 0)
    assert (exit_code, stdout, "no feature store" in stderr) == (2, "", True)


def test_view_exits_2_for_predictions_without_annotations(run_cli, tmp_path):
    vidground.open_store(tmp_path, create=True)
    exit_code, _, stderr = run_cli("view", "--store", tmp_path, "--predictions", "a.json")
    assert (exit_code, "needs the --annotations" in stderr) == (2, True)
