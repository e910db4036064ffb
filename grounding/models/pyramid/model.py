"""The pyramid model. Its video encoder never sees the sentence, so a video is encoded once."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vidground.grounding.evaluation.metrics import Float64Array
from vidground.grounding.models.base import (
    Batch,
    FeatureInput,
    FeatureProvider,
    GroundingModel,
    LabeledVideo,
    ModelInputs,
    SentenceFeatures,
    VideoFeatures,
)
from vidground.grounding.models.pooling import (
    concatenate_sets,
    get_finest_spans,
    make_uniform_spans,
    normalize_rows,
    pool_rows,
)
from vidground.grounding.models.pyramid.assignment import MAX_REACH, assign_points
from vidground.grounding.models.pyramid.backbone import FeaturePyramid, gather_rows
from vidground.grounding.models.pyramid.layout import Layout, build_layout
from vidground.grounding.models.pyramid.losses import compute_focal_loss, compute_ranking_loss
from vidground.grounding.models.pyramid.settings import IMAGE_TEXT, PAIRED_TEXT, PyramidSettings
from vidground.grounding.models.pyramid.zero_shot import (
    NEIGHBOR_OFFSETS,
    ZeroShotHead,
    compute_neighbor_similarities,
)
from vidground.grounding.models.settings import SENTENCE, VIDEO
from vidground.pipeline.errors import InputError
from vidground.storage.records import Rows

POINTS_PER_MEDIAN_SPAN = 16
POSITION_FREQUENCIES = 16
MASKED_RUN_POINTS = 4
WARP_POINTS = 24  # between two knots of the random time warp
INFERENCE_SCALES = (0.75, 1, 1.33)  # of point_seconds; the points of all three vote
PRIOR_LOGIT = -4.0
CORRECTION_GAIN = 20  # on its parameter, which few steps update
VOTING_CANDIDATES = 256


class Points(NamedTuple):
    embeddings: Tensor  # (P, E): the learned embedding, then any zero-shot one
    biases: Tensor  # (P,)
    spans: Tensor  # (P, 2), in level-0 strides; from `encode_video`, in fractions of the video


class PyramidModel(GroundingModel[PyramidSettings]):
    settings_type = PyramidSettings

    def __init__(self, settings: PyramidSettings, inputs: ModelInputs) -> None:
        super().__init__(settings, inputs)
        assert settings.levels and settings.point_seconds
        self.level_count, self.point_seconds = settings.levels, settings.point_seconds
        width, video_width, text_width = (
            settings.width,
            inputs.widths[VIDEO],
            inputs.widths[SENTENCE],
        )
        without_dropout = settings.model_copy(update={"feature_dropout": 0})
        self.video_input = nn.Sequential(
            FeatureInput(video_width, without_dropout), nn.Linear(video_width, width)
        )
        self.position_input = nn.Linear(POSITION_FREQUENCIES, width)
        self.pyramid = FeaturePyramid(width, self.level_count, settings.attention_levels)
        self.embedding_width = embedding_width = min(settings.max_embedding_width, width)
        self.point_head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, embedding_width + 3))
        self.sentence_encoder = nn.Sequential(
            FeatureInput(text_width, settings),
            nn.Linear(text_width, 2 * width),
            nn.GELU(),
            nn.Linear(2 * width, embedding_width),
        )
        self.zero_shot = None
        if frame_width := inputs.widths.get(IMAGE_TEXT):
            if frame_width != (paired_width := inputs.widths.get(PAIRED_TEXT, text_width)):
                raise InputError(
                    f"The roles {IMAGE_TEXT!r} and {PAIRED_TEXT!r} need one embedding space, but "
                    f"their widths are {frame_width} and {paired_width}."
                )
            self.zero_shot = ZeroShotHead(frame_width)
            similarity_count = 2 * len(NEIGHBOR_OFFSETS)
            self.similarity_input = nn.Sequential(
                FeatureInput(similarity_count, without_dropout), nn.Linear(similarity_count, width)
            )
            self.correction_logit = nn.Parameter(torch.zeros(()))

    @classmethod
    def derive_settings(
        cls, settings: PyramidSettings, videos: Sequence[LabeledVideo], stride_seconds: float
    ) -> PyramidSettings:
        """The finest level resolves a typical span, and the coarsest covers nearly every span."""
        spans = [
            span for video in videos for query in video.queries for span in query.spans_seconds
        ]
        median_seconds, long_seconds = np.quantile(np.diff(spans), [0.5, 0.99]).tolist()
        point_seconds = settings.point_seconds or float(
            f"{max(median_seconds / POINTS_PER_MEDIAN_SPAN, stride_seconds):.3g}"
        )
        coarsest_stride = max(long_seconds / point_seconds / (2 * MAX_REACH), 1)
        levels = settings.levels or min(max(math.ceil(math.log2(coarsest_stride)) + 1, 3), 16)
        return settings.model_copy(update={"point_seconds": point_seconds, "levels": levels})

    def preprocess_video(
        self, sets: Mapping[str, Sequence[Rows]], duration_seconds: float
    ) -> VideoFeatures:
        spans = get_finest_spans(sets[VIDEO])
        if len(spans) > (max_rows := math.ceil(4 * duration_seconds / self.point_seconds)):
            spans = make_uniform_spans(max_rows, duration_seconds)
        rows = {role: concatenate_sets(group, spans) for role, group in sets.items()}
        if self.zero_shot:
            rows[IMAGE_TEXT] = normalize_rows(rows[IMAGE_TEXT])
        return VideoFeatures(duration_seconds, rows)

    def build_examples(self, video: LabeledVideo) -> list[LabeledVideo]:
        return [video]

    def collate_batch(
        self, examples: Sequence[LabeledVideo], provider: FeatureProvider, rng: np.random.Generator
    ) -> Batch:
        videos = [provider.get_video(example.video_id) for example in examples]
        grids = [self._sample_grid(video.duration_seconds, rng) for video in videos]
        batch = self._collate_videos(videos, grids)
        row_count = len(batch[VIDEO])
        is_kept = rng.random(row_count // MASKED_RUN_POINTS + 1) >= self.settings.mask_fraction
        batch["kept_rows"] = torch.from_numpy(is_kept.repeat(MASKED_RUN_POINTS)[:row_count, None])
        # A video loses the same channels throughout, as convolutions average out per-row dropout.
        keep_rate = 1 - self.settings.feature_dropout
        channel_gains = (rng.random((len(videos), batch[VIDEO].shape[1])) < keep_rate) / keep_rate
        batch["channel_gains"] = torch.from_numpy(channel_gains).float()
        texts = list(dict.fromkeys(q.sentence for example in examples for q in example.queries))
        sentence_indices = {text: index for index, text in enumerate(texts)}
        spans, index_pairs = [], []
        for video_index, (example, grid) in enumerate(zip(examples, grids, strict=True)):
            for query in example.queries:
                for span in query.spans_seconds:
                    spans.append(np.interp(span, grid, np.arange(len(grid))))
                    index_pairs.append((video_index, sentence_indices[query.sentence]))
        span_tensor = torch.from_numpy(np.array(spans, np.float32))
        span_videos, span_sentences = torch.tensor(index_pairs).T
        span_indices, point_indices = assign_points(span_tensor, span_videos, batch["layout"])
        is_annotated = torch.zeros(len(texts), len(videos), dtype=torch.bool)
        is_annotated[span_sentences, span_videos] = True
        hashes = torch.tensor([zlib.crc32(example.video_id.encode()) for example in examples])
        return batch | {
            "sentences": _stack_sentences(provider.get_sentences(texts)),
            "is_held_out": hashes / 2**32 < self.settings.held_out_fraction,
            "is_annotated": is_annotated,
            "positive_points": point_indices,
            "positive_sentences": span_sentences[span_indices],
            "positive_spans": span_tensor[span_indices],
        }

    def forward(self, batch: Batch, epoch: int) -> dict[str, Tensor]:
        points, layout = self._encode_points(batch), batch["layout"]
        queries = self._encode_queries(batch["sentences"])
        sentences, indices = batch["positive_sentences"], batch["positive_points"]
        ious = compute_tensor_iou(gather_rows(points.spans, indices), batch["positive_spans"])
        # A point's target is the quality of its own span, so that the best span ranks first.
        point_count = len(points.biases)
        qualities, pair_indices = 0.2 + 0.8 * ious.detach(), sentences * point_count + indices
        targets = qualities.new_zeros(len(queries) * point_count)
        targets = targets.scatter_reduce_(0, pair_indices, qualities, "amax").view(-1, point_count)
        # Other videos' sentences are negatives too, so that scores compare across videos.
        is_annotated = batch["is_annotated"][:, layout.video_indices]
        weights = torch.where(is_annotated, 1, self.settings.negative_weight) / len(indices)
        is_held_out = batch["is_held_out"][layout.video_indices]
        logits = self._compute_training_logits(points, queries, is_held_out)
        ranking_losses = [
            compute_ranking_loss(term, targets > 0, layout.video_indices, len(batch["is_held_out"]))
            for term in logits.values()
        ]
        return {
            **{name: compute_focal_loss(term, targets, weights) for name, term in logits.items()},
            "ranking": self.settings.ranking_weight * torch.stack(ranking_losses).sum(),
            "span": self.settings.span_weight * (1 - ious).mean(),
        }

    def _compute_training_logits(
        self, points: Points, queries: Tensor, is_held_out: Tensor
    ) -> dict[str, Tensor]:
        """Logits (Q, P) by loss term. `is_held_out` is (P,).

        The learned embeddings can memorize a small training set. So the zero-shot logits are
        trained without them, and their weight is fitted on videos that do not train them.
        """
        if not self.zero_shot:
            return {"score": _compute_logits(points, queries)}
        width = self.embedding_width
        correction = (queries[:, :width] @ points.embeddings[:, :width].T).float()
        logits = (queries[:, width:] @ points.embeddings[:, width:].T).float() + points.biases
        weighted = self._get_correction_weight() * correction.detach()
        corrected = logits.detach() + torch.where(is_held_out, weighted, correction)
        return {"zero_shot": logits, "score": corrected}

    def _get_correction_weight(self) -> Tensor:
        return (CORRECTION_GAIN * self.correction_logit).sigmoid()

    def encode_video(self, video: VideoFeatures) -> Points:
        from accelerate.utils import send_to_device  # slow to import

        grids = [self._get_uniform_grid(video.duration_seconds, s) for s in INFERENCE_SCALES]
        batch = send_to_device(self._collate_videos([video] * len(grids), grids), self.device)
        points, lengths = self._encode_points(batch), batch["layout"].video_lengths
        return points._replace(spans=(points.spans / lengths[:, None]).clamp(0, 1))

    def encode_sentences(self, sentences: Sequence[SentenceFeatures]) -> Tensor:
        """Queries (Q, E). A point's score is sigmoid(query @ embedding + bias)."""
        stacked = _stack_sentences(sentences)
        queries = self._encode_queries({role: x.to(self.device) for role, x in stacked.items()})
        if self.zero_shot:
            queries[:, : self.embedding_width] *= self._get_correction_weight()
        return queries

    def propose_spans(
        self, encoded: Points, sentences: Sequence[SentenceFeatures]
    ) -> tuple[Float64Array, Tensor]:
        logits = _compute_logits(encoded, self.encode_sentences(sentences))
        scores, indices = logits.sigmoid().topk(min(VOTING_CANDIDATES, logits.shape[1]))
        spans = encoded.spans[indices]
        # Each span becomes the score-weighted mean of the candidates that overlap it.
        overlaps = compute_tensor_iou(spans[:, :, None], spans[:, None]) >= self.settings.voting_iou
        votes = overlaps * scores[:, None].square().clamp(min=1e-30)
        votes.diagonal(dim1=1, dim2=2).clamp_(min=1e-30)  # an empty span overlaps nothing
        return ((votes / votes.sum(2, keepdim=True)) @ spans).clamp(
            0, 1
        ).double().cpu().numpy(), scores

    def _get_uniform_grid(self, duration_seconds: float, scale: float = 1) -> Float64Array:
        """The edges of the level-0 points, in seconds."""
        point_count = max(1, round(duration_seconds / (self.point_seconds * scale)))
        return np.linspace(0, duration_seconds, point_count + 1)

    def _sample_grid(self, duration_seconds: float, rng: np.random.Generator) -> Float64Array:
        """A grid with a random density that also varies along the video, as an augmentation."""
        scale = 2 ** (self.settings.scale_jitter * rng.uniform(-1, 1))
        point_count = len(self._get_uniform_grid(duration_seconds, scale)) - 1
        knots = self.settings.warp_jitter * rng.uniform(-1, 1, point_count // WARP_POINTS + 2)
        steps = 2 ** np.interp(np.arange(point_count) / WARP_POINTS, np.arange(len(knots)), knots)
        return np.append(0, steps.cumsum()) * (duration_seconds / steps.sum())

    def _collate_videos(
        self, videos: Sequence[VideoFeatures], grids: Sequence[Float64Array]
    ) -> Batch:
        lengths = [len(grid) - 1 for grid in grids]
        rows = {
            role: [
                pool_rows(video.rows[role], np.stack([grid[:-1], grid[1:]], 1))
                for video, grid in zip(videos, grids, strict=True)
            ]
            for role in videos[0].rows
        }
        if self.zero_shot:
            rows["similarities"] = list(map(compute_neighbor_similarities, rows[IMAGE_TEXT]))
        return {name: torch.cat(parts) for name, parts in rows.items()} | {
            "positions": torch.cat([(torch.arange(length) + 0.5) / length for length in lengths]),
            "layout": build_layout(lengths, self.level_count),
        }

    def _encode_points(self, batch: Batch) -> Points:
        layout: Layout = batch["layout"]
        frequencies = torch.arange(1, POSITION_FREQUENCIES + 1, device=self.device)
        position_features = (math.pi * batch["positions"][:, None] * frequencies).cos()
        standardize, project = self.video_input
        x = standardize(batch[VIDEO])
        if "channel_gains" in batch:
            x = x * batch["channel_gains"][layout.video_indices[: len(x)]]
        x = project(x) * batch.get("kept_rows", 1)
        x = x + self.position_input(position_features)
        if self.zero_shot:
            x = x + self.similarity_input(batch["similarities"])
        outputs = self.point_head(self.pyramid(x, layout.levels)).float()
        embeddings, biases, offsets = outputs.split([self.embedding_width, 1, 2], 1)
        before, after = (functional.softplus(offsets + 1.5) * layout.strides[:, None]).T
        spans = torch.stack([layout.centers - before, layout.centers + after], 1)
        if self.zero_shot:
            span_embeddings = self.zero_shot.embed_spans(batch[IMAGE_TEXT], spans.detach(), layout)
            embeddings = torch.cat([embeddings, span_embeddings], 1)
        return Points(embeddings, biases[:, 0] + PRIOR_LOGIT, spans)

    def _encode_queries(self, sentences: Mapping[str, Tensor]) -> Tensor:
        queries: Tensor = self.sentence_encoder(sentences[SENTENCE]) / self.embedding_width**0.5
        if not self.zero_shot:
            return queries
        paired = self.zero_shot.embed_sentences(sentences.get(PAIRED_TEXT, sentences[SENTENCE]))
        return torch.cat([queries, paired], 1)


def _compute_logits(points: Points, queries: Tensor) -> Tensor:
    return (queries @ points.embeddings.T).float() + points.biases


def _stack_sentences(sentences: Sequence[SentenceFeatures]) -> dict[str, Tensor]:
    """Pooled vectors (Q, D) by role."""
    return {
        role: torch.from_numpy(np.stack([sentence.features[role].pooled for sentence in sentences]))
        for role in sentences[0].features
    }


def compute_tensor_iou(first: Tensor, second: Tensor) -> Tensor:
    """The IoU of spans (..., 2), broadcast and differentiable."""
    (start, end), (other_start, other_end) = (
        s.movedim(-1, 0).contiguous() for s in (first, second)
    )
    intersection = torch.minimum(end, other_end) - torch.maximum(start, other_start)
    hull = torch.maximum(end, other_end) - torch.minimum(start, other_start)
    return intersection.clamp(min=0) / hull.clamp(min=1e-9)
