"""A weightless image-text model of colors, and stores of videos made of solid-color scenes."""

import av
import numpy as np
import torch
from torch import nn

from vidground.extractors.base import TextEncoder, VideoEncoder
from vidground.extractors.classifiers import Classifier
from vidground.extractors.registry import get_encoder_types
from vidground.extractors.sampling import Resize, Window
from vidground.extractors.weights.sources import Checkpoint
from vidground.pipeline.features.feature_sets import create_feature_set
from vidground.pipeline.videos.discovery import VideoFile
from vidground.storage.store import open_store

FPS = 5
COLORS = {
    "red": (250, 5, 5),
    "green": (5, 250, 5),
    "blue": (5, 5, 250),
    "white": (250, 250, 250),
    "orange": (250, 120, 5),
}


def convert_rgb_to_features(rgb):
    return np.asarray(rgb, np.float32) / 127.5 - 1


class MeanColor(nn.Module):
    def forward(self, windows):
        return windows.float().mean((1, 2, 3)) / 127.5 - 1


class ColorWordEmbedding(nn.Module):
    def forward(self, sentences):
        words = [[COLORS.get(word, [127.5] * 3) for word in s.split()] for s in sentences]
        tokens = [torch.from_numpy(convert_rgb_to_features(rows)) for rows in words]
        return [(rows, rows.sum(0)) for rows in tokens]


class WeightlessMixin:
    default_weights = Checkpoint((), "none")
    supports_half_precision = False

    def get_feature_width(self):
        return 3


class ColorEncoder(WeightlessMixin, VideoEncoder):
    name = "colour"
    summary = "mean color"

    def get_window(self):
        return Window(1, 1, self.stride)

    def get_resize(self):
        return Resize()

    def get_paired_encoders(self):
        return [ColorTextEncoder(weights=self.weights)]

    def load_classifier(self):
        return Classifier.from_logits(["reddish", "greenish", "bluish"], lambda rows: 4 * rows)

    def build_network(self, files):
        return MeanColor()


class ColorTextEncoder(WeightlessMixin, TextEncoder):
    name = "colour-text"
    summary = "color names"

    def build_network(self, files):
        return ColorWordEmbedding()


def register_encoders(monkeypatch):
    for encoder in (ColorEncoder, ColorTextEncoder):
        monkeypatch.setitem(get_encoder_types(), encoder.name, encoder)


def generate_frames(scenes):
    for color, seconds in scenes:
        yield from [np.full((32, 48, 3), COLORS[color], np.uint8)] * (seconds * FPS)


def write_video(path, scenes):
    """`scenes` are (color, seconds)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=FPS)
        stream.codec_context.height, stream.codec_context.width = 32, 48
        for pixels in generate_frames(scenes):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return path


def add_video(location, video_id, scenes, path=None, frame_rate=None, encoder=None):
    """Write the features that extraction would. Without `path`, the video has no file."""
    store, feature_set = (
        open_store(location, create=True),
        create_feature_set(encoder or ColorEncoder()),
    )
    store.add_feature_set(feature_set)
    digest = None
    if path:
        record = VideoFile(video_id, path, 0, frame_rate).create_record(None)
        store.write_video_record(record)
        digest = record.digest
    rows = convert_rgb_to_features(
        [COLORS[color] for color, seconds in scenes for _ in range(seconds)]
    )
    store.write(feature_set, video_id, rows, duration_seconds=len(rows), source_digest=digest)
    return store


def build_annotations(videos):
    """Convert {video id: scenes} to ActivityNet's annotation format."""
    records = {}
    for video_id, scenes in videos.items():
        edges = np.cumsum([0] + [seconds for _, seconds in scenes]).tolist()
        records[video_id] = {
            "duration": edges[-1],
            "timestamps": [edges[n : n + 2] for n in range(len(scenes))],
            "sentences": [f"something {color}" for color, _ in scenes],
        }
    return records


def train_run(location, labels, out, model="dptmo"):
    """Train for one epoch, which gives a valid run with arbitrary predictions."""
    from vidground.grounding.training.runner import train

    features = {"video_features": "colour", "text_features": "colour"}
    options = {"preset": "small", "settings": {"epochs": 1}, **features}
    return train(model, store=location, train=labels, val=labels, out=out, **options).run
