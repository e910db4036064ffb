"""The pyramid's use of an image-text set: similarities among frames, and to the sentence."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vidground.grounding.models.pyramid.layout import Layout

NEIGHBOR_OFFSETS = (1, 2, 3, 4, 6, 8, 12, 16)  # in level-0 points
INITIAL_SCALE = 20.0  # from a cosine to a logit


def compute_neighbor_similarities(frames: Tensor) -> Tensor:
    """Cosines (T, 2 * offsets) of a video's rows (T, D) with earlier and later ones, or else 0.

    They show where a moment ends whatever it contains, so they generalize from few videos.
    """
    frames = functional.normalize(frames)
    similarities = frames.new_zeros(len(frames), len(NEIGHBOR_OFFSETS), 2)
    for index, offset in enumerate(NEIGHBOR_OFFSETS):
        cosines = torch.linalg.vecdot(frames[offset:], frames[:-offset])
        similarities[offset:, index, 0] = similarities[:-offset, index, 1] = cosines
    return similarities.flatten(1)


class Centering(nn.Module):
    """Unit vectors (N, D) minus a learned multiple of their mean in training, renormalized."""

    total: Tensor
    count: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros(width))
        self.register_buffer("count", torch.zeros(()))
        self.logit = nn.Parameter(torch.zeros(()))

    def forward(self, vectors: Tensor) -> Tensor:
        vectors = functional.normalize(vectors)
        if self.training:
            self.total += vectors.sum(0)
            self.count += len(vectors)
        mean = self.total / self.count.clamp(min=1)
        return functional.normalize(vectors - (4 * self.logit).sigmoid() * mean)


class ZeroShotHead(nn.Module):
    """Embeddings whose dot product is a scaled cosine of a sentence and a span's mean frame."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.frame_centering, self.sentence_centering = Centering(width), Centering(width)
        self.log_scale = nn.Parameter(torch.zeros(()))

    def embed_spans(self, frames: Tensor, spans: Tensor, layout: Layout) -> Tensor:
        """`frames` (T, D) are the level-0 points of all videos. `spans` (P, 2) are in strides."""
        last_indices = layout.video_lengths - 1
        starts = spans[:, 0].round().clamp(min=0).minimum(last_indices)
        stops = spans[:, 1].round().minimum(layout.video_lengths).maximum(starts + 1)
        offsets = torch.searchsorted(layout.video_indices[: len(frames)], layout.video_indices)
        sums = functional.pad(frames.cumsum(0), (0, 0, 1, 0))
        embeddings: Tensor = self.frame_centering(
            sums[offsets + stops.long()] - sums[offsets + starts.long()]
        )
        return embeddings

    def embed_sentences(self, sentences: Tensor) -> Tensor:
        queries: Tensor = self.sentence_centering(sentences)
        return INITIAL_SCALE * self.log_scale.exp() * queries
