"""The losses of DPTMO and MMN. S sentences, B videos and M candidates."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from vidground.grounding.models.settings import MapSettings

LOGIT_SCALE = 10


def compute_overlap_loss(scores: Tensor, ious: Tensor, settings: MapSettings) -> Tensor:
    """Equations 12, 13 and 17: cross-entropy between scores (S, M) and the scaled IoU."""
    targets = ((ious - settings.min_iou) / (settings.max_iou - settings.min_iou)).clamp(0, 1)
    return functional.binary_cross_entropy_with_logits(LOGIT_SCALE * scores, targets)


def compute_matching_loss(
    moments: Tensor,
    sentences: Tensor,
    ious: Tensor,
    video_indices: Tensor,
    same_moment_mask: Tensor,
    settings: MapSettings,
) -> Tensor:
    """Equations 14 to 16, as a mean in each direction.

    Args:
        moments: unit vectors (B, M, D).
        sentences: unit vectors (S, D).
        ious: of each sentence's true span with its own video's candidates, (S, M).
        video_indices: each sentence's video, (S,).
        same_moment_mask: (S, S), true where two sentences describe the same moment of one video.
    """
    video_count, candidate_count, _ = moments.shape
    moments, sentences = moments.flatten(0, 1), sentences / settings.temperature
    positive_indices = ious.topk(min(settings.positives, candidate_count)).indices
    positives = functional.embedding(
        video_indices[:, None] * candidate_count + positive_indices, moments
    )  # (S, K, D)
    positive_logits = (positives * sentences[:, None]).sum(
        2
    ) - settings.margin / settings.temperature

    other_sentences = (positives @ sentences.T).masked_fill(same_moment_mask[:, None], -math.inf)
    to_sentence = (
        torch.cat([positive_logits[..., None], other_sentences], 2).logsumexp(2) - positive_logits
    )

    # As in the released code, a moment that is at or above negative_iou still adds e^0.
    own_video_mask = functional.one_hot(video_indices, video_count).bool()
    high_iou_mask = (own_video_mask[..., None] & (ious >= settings.negative_iou)[:, None]).flatten(
        1
    )
    other_moments = (sentences @ moments.T).masked_fill(high_iou_mask, 0).logsumexp(1, keepdim=True)
    to_moment = torch.logaddexp(positive_logits, other_moments) - positive_logits
    return to_sentence.mean() + to_moment.mean()
