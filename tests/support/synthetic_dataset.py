"""A tiny synthetic dataset: the rows of each moment are its sentence's embedding plus noise."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vidground.grounding.training.runner import train
from vidground.storage.records import FeatureSet, TextFeatures, get_row_count, get_row_spans
from vidground.storage.store import Store, open_store

SENTENCES = [
    "open the door",
    "eat a sandwich",
    "a person laugh",
    "door",
    "sandwich",
    "the person opens and eats",
]
WIDTH = 8
I3D = FeatureSet("i3d", "video", settings={"fps": 16}, stride_seconds=1.0)
COARSE = FeatureSet("coarse", "video", stride_seconds=2.5)
TEXT_SET = FeatureSet("distilbert", "text")
VERB_OBJECT_SET = FeatureSet("verb-object", "text")

_MAP_SETTINGS = {"clips": 12, "dense_clips": 4, "width": 16, "joint_width": 16, "map_layers": 1}
_MAP_SETTINGS |= {
    "conditioned_width": 4,
    "conditioned_layers": 1,
    "feedforward_width": 16,
    "heads": 2,
}
_WINDOW_SETTINGS = {"width": 16, "high_width": 6, "hidden_width": 16, "window_frames": (128,)}
_WINDOW_SETTINGS |= {"batch_size": 12}
TINY_SETTINGS = {
    "pyramid": {"width": 16, "batch_size": 1, "mask_fraction": 0},
    "snag": {"width": 32, "text_width": 16, "text_blocks": 0, "levels": 2, "batch_size": 1}
    | {"dropout": 0, "drop_path": 0, "learning_rate": 0.005},
    "dptmo": _MAP_SETTINGS | {"text_layers": 1},
    "mmn": _MAP_SETTINGS,
    "lgi": {"clips": 24, "width": 16, "batch_size": 8},
    **dict.fromkeys(["mml", "mac", "tall"], _WINDOW_SETTINGS),
}


@dataclass(frozen=True)
class SyntheticDataset:
    store: Store
    train_file: Path
    val_file: Path

    def train(self, model, out, *, settings=None, **options):
        base_settings = TINY_SETTINGS[model] | {
            "epochs": 1,
            "feature_dropout": 0.1,
            "weight_decay": 0.1,
        }
        options = {"store": self.store, "train": self.train_file, "val": self.val_file} | options
        options.setdefault("video_features", "i3d")
        return train(
            model, out=out, preset="small", settings=base_settings | (settings or {}), **options
        )


def create_synthetic_dataset(directory):
    rng = np.random.default_rng(0)
    store = open_store(directory / "store", create=True)
    for feature_set in (I3D, COARSE, TEXT_SET, VERB_OBJECT_SET):
        store.add_feature_set(feature_set)
    embeddings = np.eye(WIDTH, dtype=np.float32)
    for text_set in (TEXT_SET, VERB_OBJECT_SET):
        tokens = {
            text: meaning + rng.normal(0, 0.05, (len(text.split()), WIDTH))
            for text, meaning in zip(SENTENCES, embeddings, strict=False)
        }
        store.write_text(text_set, {s: TextFeatures(x, x.mean(0)) for s, x in tokens.items()})
    for split, video_count in (("train", 12), ("val", 4)):
        videos = {}
        for index in range(video_count):
            duration = float(rng.uniform(30, 36))
            edges = np.linspace(0, duration, 7)
            sentence_order = rng.permutation(len(SENTENCES))
            annotated = np.sort(rng.permutation(6)[:5])  # the sixth is background
            videos[f"{split}{index}"] = {
                "duration": duration,
                "timestamps": [list(edges[k : k + 2]) for k in annotated],
                "sentences": [SENTENCES[sentence_order[k]] for k in annotated],
            }
            for video_set in (I3D, COARSE):
                stride = video_set.stride_seconds
                midpoints = get_row_spans(get_row_count(duration, stride), stride, duration).mean(1)
                rows = embeddings[sentence_order[np.searchsorted(edges, midpoints) - 1]]
                rows = rows + rng.normal(0, 0.05, rows.shape)
                store.write(video_set, f"{split}{index}", rows, duration_seconds=duration)
        (directory / f"{split}.json").write_text(json.dumps(videos))
    return SyntheticDataset(store, directory / "train.json", directory / "val.json")
