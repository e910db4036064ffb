"""A grounding model: `vidground train --model boundary_model.BoundaryModel ...`."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import vidground


class BoundaryModel(vidground.CustomModel):
    """Classifies which clip holds a moment's start, and which its end."""

    class Settings(vidground.ModelSettings):
        clips: int = 64
        width: int = 128
        standardize: bool = True

    presets: ClassVar = {"small": {"clips": 16, "width": 32}}

    def __init__(self, settings: Settings, video_width: int, text_width: int) -> None:
        super().__init__(settings, video_width, text_width)
        self.video = nn.Linear(video_width, settings.width)
        self.text = nn.Linear(text_width, settings.width)
        self.head = nn.Sequential(
            nn.Conv1d(settings.width, settings.width, 5, padding=2),
            nn.ReLU(),
            nn.Conv1d(settings.width, 2, 5, padding=2),
        )

    def forward(self, batch: vidground.GroundingBatch) -> Tensor:
        """The logits of the start and of the end, (B, 2, clips)."""
        fused = self.video(batch.video_features) * self.text(batch.sentence_features)[:, None]
        return self.head(fused.transpose(1, 2))

    def compute_loss(self, batch: vidground.GroundingBatch) -> Tensor:
        # For the start and the end of each query's first span, the clip with the nearest one.
        distances = (batch.row_spans_seconds - batch.spans_seconds[:, :1]).abs()
        return cross_entropy(self(batch).transpose(1, 2), distances.argmin(1))

    def predict_spans(self, batch: vidground.GroundingBatch) -> tuple[Tensor, Tensor]:
        starts, ends = self(batch).softmax(-1).unbind(1)
        first, last = torch.triu_indices(starts.shape[1], starts.shape[1], device=starts.device)
        rows = batch.row_spans_seconds
        spans_seconds = torch.stack([rows[:, first, 0], rows[:, last, 1]], -1)
        return spans_seconds, starts[:, first] * ends[:, last]
