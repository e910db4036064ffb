from itertools import pairwise

import numpy as np
import pytest

from vidground.extractors.registry import parse_encoder
from vidground.pipeline.decoding.timeline import FrameTimes
from vidground.pipeline.extraction.repeated_frames import RepeatedFrameCounter
from vidground.pipeline.features.feature_sets import create_feature_set


@pytest.mark.parametrize("frame_rate", [2, 10, 15, 23.976, 24, 25, 29.97, 60])
@pytest.mark.parametrize("seed", range(3))
def test_video_is_reported_only_if_slower_than_fps(frame_rate, seed):
    rng = np.random.default_rng(seed)
    encoders = [parse_encoder(f"{name}:weights=random,fps=25") for name in ("i3d-flow", "i3d")]
    counter = RepeatedFrameCounter({create_feature_set(e): e for e in encoders})
    frame_count = round(rng.uniform(20, 40) * frame_rate)
    edges = np.round(np.arange(frame_count + 1) / frame_rate, 3)
    edges[0] = -np.inf
    edges[-1] += rng.uniform(0, 5)  # held until the audio ends
    for start, stop in pairwise([0, rng.integers(1, frame_count), frame_count]):
        counter.add_frames(
            FrameTimes(edges[start:stop], edges[start + 1 : stop + 1], stop == frame_count)
        )
    if frame_rate >= 25:
        assert not counter.list_warnings()
    else:
        (warning,) = counter.list_warnings()
        assert "i3d-flow" in warning and warning.endswith(f"about {frame_rate:.0f}.")
