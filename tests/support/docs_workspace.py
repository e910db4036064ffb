"""The files that the docs' examples name, and stubs that make the examples fast and offline.

The built-in encoders keep their settings and windows, but have no weights and a trivial network.
Models keep their validation, but train with the small preset for one epoch.
"""

import json
import pickle
import shutil
import zlib
from importlib import import_module

import h5py
import numpy as np
import torch
from torch import nn

import vidground
from tests.support.fake_encoders import write_video
from tests.support.speech import AmplitudeGenerator, AmplitudeNetwork
from vidground.extractors.classifiers import Classifier
from vidground.extractors.registry import get_encoder_types
from vidground.extractors.sampling import Resize
from vidground.grounding.models.registry import resolve_settings

FEATURE_WIDTH = 12  # a multiple of the color channels and of the small preset's attention heads
DURATION_SECONDS = 13
VIDEO_IDS = ["home", "space", "outdoors"]
SENTENCES = ["a cup of coffee", "a tabby cat with green eyes"]
STORED_ENCODERS = ["i3d", "siglip", "bert", "distilbert"]
ANNOTATION_PATHS = [
    "annotations/dev_step.json",
    "annotations/steps.json",
    "charades_sta_test.txt",
    "charades_sta_train.txt",
    "dev_step.json",
    "MTVG_test.json",
    "sample/annotations.json",
    "steps.json",
    "test.json",
    "train.json",
    "val.json",
]


class MeanColorNetwork(nn.Module):
    def __init__(self, row_count):
        super().__init__()
        self.row_count = row_count

    def forward(self, windows):
        colors = windows.float().mean((1, 2, 3)) / 255
        return colors[:, None].repeat(1, self.row_count, FEATURE_WIDTH // 3)


class WordHashNetwork(nn.Module):
    def forward(self, sentences):
        hashes = [torch.tensor([zlib.crc32(w.encode()) for w in s.split()]) for s in sentences]
        tokens = [values[:, None] % torch.arange(2, 2 + FEATURE_WIDTH) / 10 for values in hashes]
        return [(rows, rows.mean(0)) for rows in tokens]


COMMON_STUBS = {
    "supports_half_precision": False,
    "has_local_weights": lambda self: True,
    "fetch_weight_files": lambda self: [],
    "get_weights_digest": lambda self: self.weights or "stub",
    "get_feature_width": lambda self: FEATURE_WIDTH,
    "optimize_network": lambda self, network, device, dtype: network.to(device),
}
STUBS_BY_KIND = {
    "text": {
        "build_network": lambda self, files: WordHashNetwork(),
        "find_truncated_sentences": lambda self, sentences: [],
    },
    "video": {
        "build_network": lambda self, files: MeanColorNetwork(self.get_window().row_count),
        "get_resize": lambda self: Resize(short_side=8),
        "load_classifier": lambda self: Classifier.from_logits(
            list("rgb"), lambda rows: rows[:, :3]
        ),
    },
}
STUBS_BY_NAME = {  # the workspace's videos have no audio
    "whisper": {"build_network": lambda self, files: AmplitudeNetwork()},
    "transcript": {
        "build_network": lambda self, files: AmplitudeNetwork(),
        "load_generator": lambda self, device, dtype: AmplitudeGenerator(),
        "get_weights_digest": lambda self: "stub+stub",
    },
}


def resolve_fast_settings(model, preset="paper", overrides=None):
    resolve_settings(model, preset, overrides)  # validate the example's own values
    return resolve_settings(model, "small", {**(overrides or {}), "epochs": 1})


def install_stubs(monkeypatch):
    for encoder_type in get_encoder_types().values():
        stubs = STUBS_BY_NAME.get(encoder_type.name) or STUBS_BY_KIND[encoder_type.kind]
        for name, stub in (COMMON_STUBS | stubs).items():
            monkeypatch.setattr(encoder_type, name, stub)
    runner, sweep = (
        import_module(f"vidground.grounding.training.{n}") for n in ("runner", "sweep")
    )
    monkeypatch.setattr(runner, "resolve_settings", resolve_fast_settings)
    monkeypatch.setattr(sweep, "MML_AXES", {"concept_dropout": (0, 0.1)})


def create_workspace(directory):
    """Write the videos, annotations, a store and the run `runs/dptmo`. Requires the stubs."""
    for index, video_id in enumerate([*VIDEO_IDS, "a"]):
        write_video(directory / "videos" / f"{video_id}.mp4", DURATION_SECONDS, 20 * index)
    write_video(directory / "tutorial.mp4", DURATION_SECONDS, 100)
    subtitles = "1\n00:00:02,000 --> 00:00:05,000\nGrind the coffee beans.\n"
    (directory / "videos" / "home.srt").write_text(subtitles)
    shutil.copytree(directory / "videos", directory / "Charades_v1")

    record = {"duration": DURATION_SECONDS, "timestamps": [[0, 5], [5, 12]], "sentences": SENTENCES}
    for path in (directory / name for name in ANNOTATION_PATHS):
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(dict.fromkeys(VIDEO_IDS, record)))
    with h5py.File(directory / "makeup_i3d_rgb_stride_1s.hdf5", "w") as file:
        for video_id in VIDEO_IDS:
            file[f"{video_id}/i3d_rgb_features"] = np.ones((DURATION_SECONDS, FEATURE_WIDTH))

    vectors = [np.ones((1, FEATURE_WIDTH))]
    records = [{"sentence": sentence, "sent_skip_thought_vec": vectors} for sentence in SENTENCES]
    (directory / "ref_info").mkdir()
    for split in ("train", "test"):
        path = directory / "ref_info" / f"charades_sta_{split}_semantic_sentence_VP_sub_obj.pkl"
        path.write_bytes(pickle.dumps({"home": {"home_0_125": records}}))

    store, annotations = directory / "features.zarr", directory / "train.json"
    report = vidground.extract(
        directory / "videos", store=store, encoders=STORED_ENCODERS, annotations=annotations
    )
    assert report.ok, report
    shutil.copytree(store, directory / "youmakeup.zarr")  # the README creates it with make
    vidground.train("dptmo", store=store, train=annotations, out=directory / "runs" / "dptmo")
