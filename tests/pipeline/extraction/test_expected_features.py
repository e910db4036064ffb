"""Trained I3D weights on real videos. Set VIDGROUND_TEST_I3D to the checkpoint that made them."""

import os

import numpy as np
import pytest

import vidground
from vidground.pipeline.extraction import engine, video_encoding


@pytest.mark.parametrize(
    ("decoder", "forces_yuv"), [("auto", False), ("pyav", False), ("auto", True)]
)
def test_i3d_gives_the_expected_rows(shared_data, tmp_path, monkeypatch, decoder, forces_yuv):
    for module in (engine, video_encoding) if forces_yuv else ():  # a GPU's frame path
        monkeypatch.setattr(module, "prefers_yuv", lambda _: True)
    if not (weights := os.environ.get("VIDGROUND_TEST_I3D")):
        pytest.skip("VIDGROUND_TEST_I3D does not name a trained checkpoint")
    expected = np.load(shared_data / "expected" / "i3d_test_checkpoint.npz")
    videos = [path for path in (shared_data / "videos").iterdir() if path.stem in expected]
    vidground.extract(videos, store=tmp_path, encoders=f"i3d:weights={weights}", decoder=decoder)
    store = vidground.open_store(tmp_path)
    for video_id, expected_rows in expected.items():
        actual_rows, expected_rows = (
            store.read("i3d", video_id).features,
            expected_rows.astype(np.float32),
        )
        norms = np.linalg.norm(actual_rows, axis=1) * np.linalg.norm(expected_rows, axis=1)
        assert ((actual_rows * expected_rows).sum(axis=1) / norms).min() > 0.999
