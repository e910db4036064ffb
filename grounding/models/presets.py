"""The built-in models. Each is a network, with presets of its settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vidground.grounding.models.base import GroundingModel
from vidground.grounding.models.lgi import LocalGlobalModel
from vidground.grounding.models.pyramid.model import PyramidModel
from vidground.grounding.models.sliding_window.model import WindowModel
from vidground.grounding.models.snag.model import SnagModel
from vidground.grounding.models.temporal_map.model import TemporalMapModel

SettingOverrides = Mapping[str, Any]


@dataclass(frozen=True)
class ModelSpec:
    """`paper_settings` override the network's defaults, and a preset overrides both."""

    network: type[GroundingModel[Any]]
    paper_settings: SettingOverrides
    presets: Mapping[str, SettingOverrides]


_SMALL_PYRAMID = {
    "epochs": 40,
    "learning_rate": 3e-3,
    "weight_decay": 0.1,
    "feature_dropout": 0.2,
    "width": 128,
    "max_embedding_width": 64,
}
# With a few hundred sentences, weight decay is essential against overfitting.
_SMALL = {"standardize": True, "feature_dropout": 0.3}
_SMALL_MAP = _SMALL | {
    "epochs": 20,
    "milestones": (15,),
    "batch_size": 4,
    "learning_rate": 3e-3,
    "weight_decay": 2,
    "clips": None,
    "dense_clips": None,
    "width": 128,
    "joint_width": 128,
    "kernel": 3,
    "map_layers": 2,
    "matching_weight": 0.3,
    "temperature": 0.15,
}
_SMALL_DPTMO = _SMALL_MAP | {
    "video_layers": 1,
    "text_layers": 0,
    "heads": 4,
    "feedforward_width": 128,
    "conditioned_width": 32,
    "conditioned_layers": 2,
}
_SMALL_LGI = _SMALL | {
    "epochs": 10,
    "milestones": (7,),
    "batch_size": 32,
    "learning_rate": 4e-3,
    "weight_decay": 1,
    "clips": 32,
    "width": 64,
    "dropout": 0.1,
    "words": "cached",
    "max_words": 25,
    "lstm_layers": 1,
    "phrases": 2,
    "kernel": 3,
    "attention_blocks": 1,
    "output": "peak",
    "rotate": True,
}
_SMALL_WINDOWS = _SMALL | {
    "epochs": 10,
    "milestones": (7,),
    "batch_size": 32,
    "learning_rate": 1e-2,
    "weight_decay": 0.5,
    "feature_dropout": 0.5,
    "frames_per_second": None,
    "window_frames": None,
    "training_window_frames": None,
    "context_frames": 16,
    "width": 128,
    "high_width": 64,
    "hidden_width": 128,
    "projection_std": 0.02,
    "offset_weight": 1e-4,
}

_MMN = {
    "video_layers": 0,
    "text_layers": 0,
    "map": "max",
    "dual_path": False,
    "kernel": 5,
    "map_layers": 8,
    "joint_width": 256,
    "temperature": 0.1,
    "matching_weight": 0.1,
    "learning_rate": 3e-3,
    "epochs": 40,
}
_MMN_SHORT_VIDEOS = {
    "min_iou": 0.5,
    "max_iou": 1.0,
    "positives": 1,
    "batch_size": 48,
    "epochs": 18,
    "finetune_from_epoch": 5,
    "nms_iou": 0.5,
    "matching_power": 0.5,
}
_MMN_PRESETS: dict[str, SettingOverrides] = {
    "small": _SMALL_MAP,
    "charades-sta": _MMN_SHORT_VIDEOS
    | {"clips": 16, "margin": 0.4, "matching_weight": 0.05, "matching_epochs": 7}
    | {"learning_rate": 1e-4, "milestones": (8, 13)},
    "activitynet": _MMN_SHORT_VIDEOS
    | {"clips": 64, "rows_per_clip": 4, "kernel": 9, "map_layers": 4, "margin": 0.3}
    | {"matching_epochs": 6, "learning_rate": 8e-4, "milestones": (7, 15)},
    "tacos": {"matching_epochs": 100, "learning_rate": 1.5e-3, "batch_size": 4, "epochs": 250}
    | {"milestones": (130, 190), "finetune_from_epoch": 41},
}
_LGI_ACTIVITYNET = {
    "max_words": 25,
    "phrases": 5,
    "attention_blocks": 1,
    "heads": 1,
    "output": "sigmoid",
    "distinctness": 0.2,
    "epochs": 300,
}
# Their 20,000 steps are this many epochs of Charades-STA's 49,442 pairs.
_MAC = {"objects": False, "tsm": False, "learning_rate": 5e-3, "batch_size": 28, "epochs": 11}
_TALL = _MAC | {"high_level": False, "actionness": False, "batch_size": 56, "epochs": 23}

# SnAG's defaults are its TACoS settings. Every published run warms up for 5 epochs.
_SNAG_CHARADES = {
    "resize": True,
    "length": 256,
    "stem_blocks": 1,
    "levels": 6,
    "window": 5,
    "max_reach": 8,
    "max_tokens": 16,
    "batch_size": 8,
    "initial_normalizer": 400,
    "epochs": 16,
    "warmup_fraction": 5 / 16,
    "learning_rate": 5e-4,
}
_SNAG_EGO4D = {
    "max_tokens": 24,
    "modulation": "adaln",
    "min_crop_fraction": 1,
    "batch_size": 1,
    "queries_per_sample": 2,
    "initial_normalizer": 10,
    "span_loss": "iou",
    "learning_rate": 1e-4,
}
_SNAG_PRESETS: dict[str, SettingOverrides] = {
    "small": {"width": 128, "rows_per_span": 16, "length": 512, "levels": 7, "window": 9}
    | {"text_blocks": 2, "queries_per_sample": 8, "warmup_fraction": 3 / 15, "ema_decay": 0.99}
    | {"points_per_level": 32},
    "tacos": {},
    "charades-sta": _SNAG_CHARADES | {"weight_decay": 5e-4},
    "charades-sta-c3d": _SNAG_CHARADES,
    "activitynet": {"resize": True, "length": 256, "width": 128, "levels": 7, "window": 5}
    | {"modulation": "adaln", "batch_size": 16, "queries_per_sample": 2, "group_queries": False}
    | {"initial_normalizer": 160, "span_weight": 2}
    | {"learning_rate": 2e-3, "text_learning_rate_factor": 0.1},
    "ego4d-slowfast": _SNAG_EGO4D
    | {"width": 512, "text_blocks": 1, "epochs": 10, "warmup_fraction": 5 / 10},
    "ego4d-egovlp": _SNAG_EGO4D
    | {"width": 384, "text_encoder": "pooling", "text_width": 384}
    | {"epochs": 7, "warmup_fraction": 5 / 7},
    "mad": {"width": 512, "embedding_stride": 2, "length": 4096, "levels": 9, "window": 17}
    | {"position_encoding": False, "text_encoder": "pooling", "text_width": 512, "max_tokens": 75}
    | {"modulation": "adaln", "batch_size": 2, "queries_per_sample": 16, "initial_normalizer": 250}
    | {"epochs": 8, "warmup_fraction": 5 / 8, "learning_rate": 1e-4, "candidates": 200},
}

MODELS = {
    "pyramid": ModelSpec(PyramidModel, {}, {"small": _SMALL_PYRAMID}),
    "snag": ModelSpec(SnagModel, {}, _SNAG_PRESETS),
    "dptmo": ModelSpec(TemporalMapModel, {}, {"small": _SMALL_DPTMO}),
    "mmn": ModelSpec(TemporalMapModel, _MMN, _MMN_PRESETS),
    "lgi": ModelSpec(LocalGlobalModel, {}, {"small": _SMALL_LGI, "activitynet": _LGI_ACTIVITYNET}),
    "mml": ModelSpec(WindowModel, {}, {"small": _SMALL_WINDOWS}),
    "mac": ModelSpec(WindowModel, _MAC, {"small": _SMALL_WINDOWS}),
    "tall": ModelSpec(WindowModel, _TALL, {"small": _SMALL_WINDOWS}),
}
