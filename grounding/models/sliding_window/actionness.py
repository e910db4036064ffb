"""TURN (Gao et al.): the sentence-independent probability that a window contains a moment."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vidground.grounding.evaluation.metrics import Float64Array, compute_iou
from vidground.grounding.models.base import Batch, FeatureProvider, LabeledVideo, VideoFeatures
from vidground.grounding.models.settings import VIDEO, WindowSettings
from vidground.grounding.models.sliding_window.proposals import WindowIndex, pool_with_context

LEARNING_RATE = 5e-3
UNIT_FRAMES = 16
CONTEXT_UNITS = 4
POSITIVE_COUNT, BACKGROUND_COUNT = 12, 116  # a batch of 128, at about one to ten
OFFSET_WEIGHT = 2


@dataclass(frozen=True)
class WindowLabels:
    video_id: str
    positives: Float64Array  # (P, 4): a window and its ground-truth span
    backgrounds: Float64Array  # (N, 2): windows that overlap no span


def label_windows(video: LabeledVideo, windows: Float64Array) -> WindowLabels:
    spans = np.unique([span for query in video.queries for span in query.spans_seconds], axis=0)
    index = WindowIndex(windows)
    positives = [[*window, *span] for span in spans for window in index.select_positives(span, 0.5)]
    background_mask = np.ones(len(windows), bool)
    for span in spans:
        nearby = index.get_nearby_slice(span)
        background_mask[nearby] &= compute_iou(windows[nearby], span) == 0
    return WindowLabels(video.video_id, np.array(positives), windows[background_mask])


class Actionness(nn.Module):
    """Shares no weights with its parent model, and is trained in the same optimizer steps."""

    def __init__(self, width: int, settings: WindowSettings) -> None:
        super().__init__()
        self.width, self.unit_seconds = width, settings.convert_to_seconds(UNIT_FRAMES)
        self.layers = nn.Sequential(
            nn.Linear(3 * width, settings.hidden_width),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(settings.hidden_width, 4),  # background, action, and two offsets in units
        )

    def pool_features(self, video: VideoFeatures, windows: Float64Array) -> Tensor:
        context = pool_with_context(video.rows[VIDEO], windows, CONTEXT_UNITS * self.unit_seconds)
        return functional.normalize(context.flatten(1), dim=1)

    def sample_batch(
        self, labels: Sequence[WindowLabels], provider: FeatureProvider, rng: np.random.Generator
    ) -> Batch:
        """Sample positive and background windows from the videos of a batch."""
        samples_by_video = defaultdict(list)  # by video: a window, its span, and 1 for action
        for index in rng.integers(len(labels), size=POSITIVE_COUNT).tolist():
            samples_by_video[labels[index].video_id].append(
                [*rng.choice(labels[index].positives), 1]
            )
        with_background = [video for video in labels if len(video.backgrounds)]
        for index in (
            rng.integers(len(with_background), size=BACKGROUND_COUNT).tolist()
            if with_background
            else []
        ):
            samples_by_video[with_background[index].video_id].append(
                [*rng.choice(with_background[index].backgrounds), 0, 0, 0]
            )
        features = [
            self.pool_features(provider.get_video(video_id), np.array(rows)[:, :2])
            for video_id, rows in samples_by_video.items()
        ]
        table = torch.from_numpy(np.concatenate(list(samples_by_video.values()))).float()
        return {
            "features": torch.cat(features),
            "is_action": table[:, 4].long(),
            "offsets": (table[:, 2:4] - table[:, :2]) / self.unit_seconds,
        }

    def compute_loss(self, batch: Batch) -> Tensor:
        logits, offsets = self.layers(batch["features"]).float().split(2, 1)
        is_action = batch["is_action"]
        error = ((offsets - batch["offsets"]).abs().mean(1) * is_action).sum() / is_action.sum()
        return functional.cross_entropy(logits, is_action) + OFFSET_WEIGHT * error

    def forward(self, features: Tensor) -> Tensor:
        """(W, 3D) to the probability of action, (W,)."""
        return self.layers(features)[:, :2].softmax(1)[:, 1]
