"""SnAG. A video is encoded once, and its pyramid is then fused with each sentence."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vidground.grounding.evaluation.metrics import Float64Array
from vidground.grounding.models.base import (
    Batch,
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
)
from vidground.grounding.models.pyramid.backbone import gather_rows
from vidground.grounding.models.settings import SENTENCE, VIDEO
from vidground.grounding.models.snag.fusion import (
    Fusion,
    Head,
    PointSequence,
    build_point_sequence,
)
from vidground.grounding.models.snag.query_groups import CropQuery, build_query_group
from vidground.grounding.models.snag.sampling import (
    Sample,
    get_crop_length_range,
    group_spans,
    sample_crop,
)
from vidground.grounding.models.snag.settings import SnagSettings
from vidground.grounding.models.snag.text_encoder import TEXT_ENCODERS
from vidground.grounding.models.snag.video_encoder import VideoEncoder, pack_videos
from vidground.storage.records import Rows, get_row_count, get_row_spans

DEFAULT_ROWS_PER_SPAN = 16  # for features without a stride
LABEL_SMOOTHING = 0.1
NORMALIZER_MOMENTUM = 0.9
MIN_SPAN_LENGTH = 0.1  # in level-0 strides
MAX_FUSED_ROWS = 32_768  # bounds the (Q, N, 4 * width) temporaries of prediction


class EncodedVideo(NamedTuple):
    features: Tensor  # (1, N, width)
    sequence: PointSequence
    centers: Tensor  # (P,), in fractions of the video
    strides: Tensor  # (P,), in fractions of the video


def compute_focal_loss(logits: Tensor, is_positive: Tensor) -> Tensor:
    targets = torch.where(is_positive, 1 - LABEL_SMOOTHING, LABEL_SMOOTHING)
    errors = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return 0.5 * errors * torch.lerp(targets, 1 - targets, logits.sigmoid()).square()


def compute_span_loss(offsets: Tensor, targets: Tensor, use_distance: bool) -> Tensor:
    """The IoU or DIoU loss (K,) of distances (K, 2) from a point to its span's two ends."""
    hulls = torch.maximum(offsets, targets).sum(1)
    losses = 1 - torch.minimum(offsets, targets).sum(1) / hulls
    center_distances = (offsets - targets).diff()[:, 0] / 2
    return losses + (center_distances / hulls).square() if use_distance else losses


class SnagModel(GroundingModel[SnagSettings]):
    settings_type = SnagSettings
    normalizer: Tensor  # of the loss: a moving average of a batch's positive count

    def __init__(self, settings: SnagSettings, inputs: ModelInputs) -> None:
        super().__init__(settings, inputs)
        self.video_encoder = VideoEncoder(inputs.widths[VIDEO], settings)
        self.text_encoder = TEXT_ENCODERS[settings.text_encoder](inputs.widths[SENTENCE], settings)
        self.fusion = Fusion(settings)
        self.score_head, self.offset_head = Head(settings.width, 1), Head(settings.width, 2)
        self.offset_scales = nn.Parameter(torch.ones(settings.levels))
        self.register_buffer("normalizer", torch.tensor(float(settings.initial_normalizer)))
        for name, parameter in self.named_parameters():
            if name.endswith(".bias"):
                nn.init.zeros_(parameter)

    @classmethod
    def derive_settings(
        cls, settings: SnagSettings, videos: Sequence[LabeledVideo], stride_seconds: float
    ) -> SnagSettings:
        if settings.resize or settings.row_seconds:
            return settings
        row_seconds = stride_seconds
        if settings.rows_per_span or not stride_seconds:
            spans = [s for video in videos for query in video.queries for s in query.spans_seconds]
            row_seconds = float(np.median(np.diff(spans))) / (
                settings.rows_per_span or DEFAULT_ROWS_PER_SPAN
            )
            if stride_seconds:
                row_seconds = max(round(row_seconds / stride_seconds), 1) * stride_seconds
        return settings.model_copy(update={"row_seconds": row_seconds})

    def get_parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        text_parameters, rate = list(self.text_encoder.parameters()), self.settings.learning_rate
        excluded = set(text_parameters)
        return [
            ([parameter for parameter in self.parameters() if parameter not in excluded], rate),
            (text_parameters, rate * self.settings.text_learning_rate_factor),
        ]

    def get_undecayed_parameters(self) -> set[nn.Parameter]:
        return {parameter for parameter in self.parameters() if parameter.ndim == 1}

    def preprocess_video(
        self, sets: Mapping[str, Sequence[Rows]], duration_seconds: float
    ) -> VideoFeatures:
        row_count, row_seconds = self._get_row_grid(duration_seconds)
        if not self.settings.resize:
            spans = get_row_spans(row_count, row_seconds, duration_seconds)
            return VideoFeatures(duration_seconds, {VIDEO: concatenate_sets(sets[VIDEO], spans)})
        rows = concatenate_sets(sets[VIDEO], get_finest_spans(sets[VIDEO]))
        x, ratio = (
            torch.from_numpy(rows.features).T[None],
            math.ceil(len(rows.features) / row_count),
        )
        x = functional.avg_pool1d(
            functional.interpolate(x, ratio * row_count, mode="linear"), ratio
        )
        spans = make_uniform_spans(row_count, duration_seconds)
        return VideoFeatures(duration_seconds, {VIDEO: Rows(x[0].T.contiguous().numpy(), spans)})

    def build_examples(self, video: LabeledVideo) -> list[Sample]:
        row_count, row_seconds = self._get_row_grid(video.duration_seconds)
        min_rows, _ = get_crop_length_range(row_count, self.settings)
        window_seconds = math.inf if min_rows == row_count else min_rows * row_seconds
        return group_spans(video, window_seconds, self.settings)

    def collate_batch(
        self, examples: Sequence[Sample], provider: FeatureProvider, rng: np.random.Generator
    ) -> Batch:
        crops, labels = zip(*(self._crop_sample(s, provider, rng) for s in examples), strict=True)
        videos = pack_videos(crops, self.settings)
        texts = list(dict.fromkeys(text for label in labels for text, _ in label))
        tokens, lengths = _concatenate_tokens(
            provider.get_sentences(texts), self.settings.max_tokens
        )
        queries = [
            [CropQuery(video_index, texts.index(text), spans) for text, spans in label]
            for video_index, label in enumerate(labels)
        ]
        if self.settings.resize:
            queries = [[query for group in queries for query in group]]
        return {
            "videos": videos,
            "tokens": tokens,
            "token_counts": lengths,
            "groups": [
                build_query_group(group, videos.layout, self.settings, rng) for group in queries
            ],
        }

    def forward(self, batch: Batch, epoch: int) -> dict[str, Tensor]:
        points = self.video_encoder(batch["videos"])
        text = self.text_encoder(batch["tokens"], batch["token_counts"])
        score_losses, span_losses = [], []
        for group in batch["groups"]:
            sequence, positives = group.sequence, (group.positive_queries, group.positive_rows)
            sentences = torch.tensor(group.sentences, device=self.device)
            x = self.fusion(
                gather_rows(points, sequence.points),
                sequence,
                gather_rows(text.flatten(1), sentences).unflatten(1, text.shape[1:]),
                [batch["token_counts"][index] + 1 for index in group.sentences],
            )
            logits = self.score_head(x, sequence.valid_mask)[..., 0]
            is_positive = torch.zeros_like(logits, dtype=torch.bool)
            is_positive[positives] = True
            score_losses.append((compute_focal_loss(logits, is_positive) * group.weights).sum())
            outputs = self.offset_head.compute_at(x, sequence.valid_mask, *positives)
            offsets = self._scale_offsets(outputs, sequence.levels[positives])
            span_losses.append(
                compute_span_loss(
                    offsets, group.positive_offsets, self.settings.span_loss == "diou"
                )
            )
        span_loss, normalizer = torch.cat(span_losses), self.normalizer.clone()
        if self.training:
            self.normalizer.add_(max(len(span_loss), 1) - normalizer, alpha=1 - NORMALIZER_MOMENTUM)
        return {
            "score": torch.stack(score_losses).sum() / normalizer,
            "span": self.settings.span_weight * span_loss.sum() / normalizer,
        }

    def encode_video(self, video: VideoFeatures) -> EncodedVideo:
        from accelerate.utils import send_to_device  # slow to import

        videos = pack_videos([torch.from_numpy(video.rows[VIDEO].features)], self.settings)
        videos, sequence = send_to_device(
            (videos, build_point_sequence(videos.layout, 0)), self.device
        )
        row_fraction = self._get_row_grid(video.duration_seconds)[1] / video.duration_seconds
        stride = self.settings.embedding_stride
        return EncodedVideo(
            gather_rows(self.video_encoder(videos), sequence.points),
            sequence,
            (videos.layout.centers.double() * stride + 0.5) * row_fraction,
            videos.layout.strides.double() * stride * row_fraction,
        )

    def propose_spans(
        self, encoded: EncodedVideo, sentences: Sequence[SentenceFeatures]
    ) -> tuple[Float64Array, Tensor]:
        chunk_size = max(MAX_FUSED_ROWS // encoded.features.shape[1], 1)
        chunks = [
            self._propose_chunk(encoded, sentences[start : start + chunk_size])
            for start in range(0, len(sentences), chunk_size)
        ]
        spans, scores = map(torch.cat, zip(*chunks, strict=True))
        return spans.cpu().numpy(), scores

    def _propose_chunk(
        self, encoded: EncodedVideo, sentences: Sequence[SentenceFeatures]
    ) -> tuple[Tensor, Tensor]:
        sequence, (tokens, lengths) = encoded.sequence, _concatenate_tokens(sentences)
        text = self.text_encoder(tokens.to(self.device), lengths)
        x = self.fusion(encoded.features, sequence, text, [length + 1 for length in lengths])
        is_point = sequence.valid_mask[0, :, 0] > 0
        logits = self.score_head(x, sequence.valid_mask)[:, is_point, 0]
        offsets = self._scale_offsets(self.offset_head(x, sequence.valid_mask), sequence.levels)
        before, after = offsets[:, is_point].unbind(2)
        centers, strides = encoded.centers, encoded.strides
        spans = torch.stack([centers - before * strides, centers + after * strides], 2).clamp(0, 1)
        scores, indices = logits.sigmoid().topk(min(self.settings.candidates, logits.shape[1]))
        spans = spans.take_along_dim(indices[..., None], 1)
        return spans, scores * (spans.diff()[..., 0] > MIN_SPAN_LENGTH * strides[0])

    def _scale_offsets(self, outputs: Tensor, levels: Tensor) -> Tensor:
        return (outputs * gather_rows(self.offset_scales[:, None], levels)).relu()

    def _get_row_grid(self, duration_seconds: float) -> tuple[int, float]:
        """The count of a video's input rows, and their stride in seconds."""
        settings = self.settings
        if settings.resize:
            row_count = settings.length * settings.embedding_stride
            return row_count, duration_seconds / row_count
        assert settings.row_seconds
        return get_row_count(duration_seconds, settings.row_seconds), settings.row_seconds

    def _crop_sample(
        self, sample: Sample, provider: FeatureProvider, rng: np.random.Generator
    ) -> tuple[Tensor, list[tuple[str, Float64Array]]]:
        """Return a crop's rows, and each query's sentence and spans in level-0 strides."""
        video = provider.get_video(sample.video_id)
        row_count, row_seconds = self._get_row_grid(video.duration_seconds)
        indices = rng.permutation(len(sample.queries))[: self.settings.queries_per_sample]
        midpoints = sample.spans_seconds[indices].mean(1) / row_seconds
        crop = sample_crop(row_count, midpoints, self.settings, rng)
        labels = []
        for query in dict.fromkeys(sample.queries[index] for index in indices):
            spans = np.array(query.spans_seconds) / row_seconds
            spans = spans[(crop.start <= spans.mean(1)) & (spans.mean(1) <= crop.stop)]
            spans = spans.clip(crop.start, crop.stop) - crop.start - 0.5  # 0 is a row's center
            labels.append((query.sentence, spans / self.settings.embedding_stride))
        return torch.from_numpy(video.rows[VIDEO].features[crop]), labels


def _concatenate_tokens(
    sentences: Sequence[SentenceFeatures], max_tokens: int | None = None
) -> tuple[Tensor, list[int]]:
    tokens = [sentence.features[SENTENCE].tokens[:max_tokens] for sentence in sentences]
    return torch.from_numpy(np.concatenate(tokens)), list(map(len, tokens))
