"""The pyramid's losses on logits (Q, P), of every sentence at every point of a batch."""

import torch
from torch import Tensor
from torch.nn import functional


def compute_focal_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The quality focal loss, which calibrates each score on its own."""
    errors = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (weights * (logits.sigmoid() - targets).square() * errors).sum()


def compute_ranking_loss(
    logits: Tensor, is_positive: Tensor, video_indices: Tensor, video_count: int
) -> Tensor:
    """The positives' mean negative log-likelihood, under a softmax over each video's points."""

    def sum_by_video(values: Tensor) -> Tensor:
        return values.new_zeros(len(values), video_count).index_add(1, video_indices, values)

    logits, positives = logits - logits.detach().amax(1, keepdim=True), is_positive.float()
    log_sums = sum_by_video(logits.exp()).clamp(min=torch.finfo().tiny).log()
    total = (sum_by_video(positives) * log_sums).sum() - (positives * logits).sum()
    return total / positives.sum()
