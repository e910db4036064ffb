"""The short form of `python -m benchmarks.kills`."""

import shutil
from contextlib import ExitStack

import pytest

import vidground
from tests.support import s3_server
from tests.support.crash_test import ENCODER, run_trial, write_videos

requires_s3_server = pytest.mark.skipif(not shutil.which("weed"), reason=s3_server.SKIP_REASON)


@pytest.mark.parametrize("on_s3", [False, pytest.param(True, marks=requires_s3_server)])
def test_store_matches_reference_after_random_kills(tmp_path, fake_encoders, monkeypatch, on_s3):
    videos, location = tmp_path / "videos", tmp_path / "store"
    write_videos(videos, 12)
    vidground.extract(
        videos, store=tmp_path / "reference", encoders=ENCODER, workers=1, progress=False
    )
    with ExitStack() as stack:
        if on_s3:
            for name, value in stack.enter_context(
                s3_server.run_s3_server(tmp_path / "s3")
            ).items():
                monkeypatch.setenv(name, value)
            location = f"s3://{s3_server.BUCKET}/store"
        reference_store = vidground.open_store(tmp_path / "reference")
        statistics = run_trial(
            videos, reference_store, location, tmp_path / "writers", 2, 2, False, seed=1
        )
    assert statistics.kill_counts.total() > 0
    assert statistics.read_count > 0
