"""Fake encoders and synthetic videos, for tests that need no real network.

`python -m tests.support.fake_encoders ARGS` is the command line with these encoders registered.
"""

import os
import time

import av
import numpy as np
import torch
from torch import nn

from vidground.extractors.base import TextEncoder, VideoEncoder
from vidground.extractors.registry import get_encoder_types
from vidground.extractors.sampling import Resize, Window
from vidground.extractors.weights.sources import Checkpoint

FPS = 10


class BrightnessNetwork(nn.Module):
    def __init__(self, gain, repeats):
        super().__init__()
        self.gain, self.repeats = gain, repeats

    def forward(self, windows):
        time.sleep(float(os.environ.get("FAKE_ENCODER_DELAY_SECONDS", 0)))
        return windows.float().mean((2, 3, 4)).repeat(1, self.repeats) * self.gain


class FakeEncoder(VideoEncoder):
    """A row is the brightness of each frame of its window, tiled `repeats` times."""

    name = "toy"
    summary = "brightness"
    default_weights = Checkpoint((), "none")
    supports_half_precision = False
    cpu_batch_size = 4

    frames: int = 2
    side: int = 8
    gain: float = 1.0
    repeats: int = 1

    def get_window(self):
        return Window(self.frames, 2, self.stride)

    def get_resize(self):
        return Resize(short_side=self.side)

    def get_feature_width(self):
        return self.frames * self.repeats

    def build_network(self, files):
        return BrightnessNetwork(self.gain, self.repeats)


class WordLengthNetwork(nn.Module):
    def forward(self, sentences):
        tokens = [torch.tensor([[len(word), 1.0] for word in s.split()]) for s in sentences]
        return [(rows, rows.mean(0)) for rows in tokens]


class FakeTextEncoder(TextEncoder):
    name = "toy-words"
    summary = "word lengths"
    default_weights = Checkpoint((), "none")
    supports_half_precision = False

    def get_feature_width(self):
        return 2

    def build_network(self, files):
        return WordLengthNetwork()


FAKE_ENCODERS = {encoder_type.name: encoder_type for encoder_type in (FakeEncoder, FakeTextEncoder)}


def write_video(path, duration_seconds=3, initial_brightness=20, size=(32, 48)):
    """Write gray frames whose brightness starts at `level` and increases by 2 per frame."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "libx264", rate=FPS, options={"qp": "1", "preset": "ultrafast"}
        )
        stream.codec_context.height, stream.codec_context.width = size
        for index in range(round(duration_seconds * FPS)):
            pixels = np.full((*size, 3), (initial_brightness + 2 * index) % 256, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return path


if __name__ == "__main__":
    from vidground.cli import main

    get_encoder_types().update(FAKE_ENCODERS)
    main()
