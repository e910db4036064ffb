"""DPTMO (Li et al., "Dual-Path Temporal Map Optimization"), and MMN, which it extends."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vidground.grounding.evaluation.metrics import Float64Array, compute_iou, pad_spans
from vidground.grounding.models.base import (
    Batch,
    FeatureInput,
    FeatureProvider,
    GroundingModel,
    LabeledVideo,
    ModelInputs,
    SentenceFeatures,
    VideoFeatures,
    pad_sequences,
)
from vidground.grounding.models.pooling import concatenate_sets, make_uniform_spans, normalize_rows
from vidground.grounding.models.settings import SENTENCE, VIDEO, MapSettings
from vidground.grounding.models.temporal_map.layers import CellMap, build_candidate_mask
from vidground.grounding.models.temporal_map.losses import (
    LOGIT_SCALE,
    compute_matching_loss,
    compute_overlap_loss,
)
from vidground.pipeline.errors import InputError
from vidground.pipeline.features.feature_sets import create_encoder_for_set
from vidground.storage.records import Rows

CLIPS_PER_MEDIAN_SPAN = 2.5
CLIP_MULTIPLE = 16
DERIVED_CLIP_RANGE = (32, 128)  # the upper bound is the papers' count
FINETUNING_RATE_FACTOR = 0.1  # of the learning rate

EncodedMap = tuple[Tensor, Tensor]


class SequenceTransformer(nn.Module):
    """Transformer layers along one sequence: a video's time, or a sentence's words."""

    def __init__(self, width: int, layers: int, settings: MapSettings) -> None:
        super().__init__()
        if width % settings.heads:
            raise InputError(f"heads={settings.heads} must divide the features' width, {width}.")
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width,
                settings.heads,
                settings.feedforward_width,
                settings.dropout,
                torch.relu,  # not functional.relu, whose fused path bypasses packed linear layers
                batch_first=True,
            )
            for _ in range(layers)
        )
        self.position_gain = nn.Parameter(torch.tensor(0.1))

    def forward(self, items: Tensor, padding: Tensor | None = None) -> Tensor:
        """(B, L, D) to the same. `padding` (B, L) is true at padded positions."""
        _, length, width = items.shape
        channels = torch.arange(width, device=items.device)
        frequencies = 1e-4 ** (channels // 2 * 2 / width)
        angles = torch.arange(length, device=items.device)[:, None] * frequencies
        positions = torch.where(channels % 2 == 0, angles.sin(), angles.cos())
        # Without the norm, positions would dominate a projection of unit-length features.
        items = functional.layer_norm(items, [width]) + self.position_gain * positions
        for layer in self.layers:
            items = layer(items, src_key_padding_mask=padding)
        return items


class ClipEncoder(nn.Module):
    def __init__(self, width_in: int, settings: MapSettings) -> None:
        super().__init__()
        self.rows_per_clip = settings.rows_per_clip
        self.steps = nn.Sequential(
            FeatureInput(width_in, settings), nn.Linear(width_in, settings.width)
        )
        if settings.video_layers:
            self.steps.append(SequenceTransformer(settings.width, settings.video_layers, settings))
            self.steps.append(nn.Linear(settings.width, settings.width))

    def forward(self, rows: Tensor) -> Tensor:
        """(B, rows, D) to (B, clips, width)."""
        return self.steps(rows).relu().unflatten(1, (-1, self.rows_per_clip)).mean(2)


class SentenceEncoder(nn.Module):
    def __init__(self, width: int, settings: MapSettings) -> None:
        super().__init__()
        self.input = FeatureInput(width, settings)
        layers = settings.text_layers
        self.context = SequenceTransformer(width, layers, settings) if layers else None
        self.norm = nn.LayerNorm(width)

    def forward(self, features: Sequence[tuple[Tensor, Tensor]], device: torch.device) -> Tensor:
        """Each sentence's tokens (L, D) and pooled vector (D,) to (S, D)."""
        tokens, pooled = zip(*features, strict=True)
        if self.context is None:
            return self.norm(self.input(torch.stack(pooled).to(device)))
        words, valid_mask = pad_sequences(
            self.input(torch.cat(tokens).to(device)), list(map(len, tokens))
        )
        words = self.context(words, ~valid_mask).masked_fill(~valid_mask[..., None], 0)
        return self.norm(words.sum(1) / valid_mask.sum(1, keepdim=True))


class ConditionedPath(nn.Module):
    def __init__(self, candidates: Tensor, text_width: int, settings: MapSettings) -> None:
        super().__init__()
        width = settings.conditioned_width
        self.from_clips = nn.Linear(settings.width, width)
        self.from_sentence = nn.Sequential(
            nn.Linear(text_width, settings.joint_width), nn.Linear(settings.joint_width, width)
        )
        kernel, layers = settings.conditioned_kernel, settings.conditioned_layers
        self.map = CellMap(candidates, settings.map, width, kernel, layers)
        self.head = nn.Linear(width, 1)

    def forward(self, clips: Tensor, sentences: Tensor) -> Tensor:
        """One video's clips (N, width) and its sentences (Q, D) to scores (Q, M)."""
        fused = self.from_clips(clips) * self.from_sentence(sentences)[:, None]
        return self.head(self.map(fused))[..., 0].float()


class TemporalMapModel(GroundingModel[MapSettings]):
    settings_type = MapSettings

    def __init__(self, settings: MapSettings, inputs: ModelInputs) -> None:
        super().__init__(settings, inputs)
        assert settings.clips and settings.dense_clips
        self.clip_count = settings.clips
        self.candidates = build_candidate_mask(settings.clips, settings.dense_clips)
        self.spans = (self.candidates.nonzero().numpy() + np.array([0, 1])) / settings.clips
        text_width = inputs.widths[SENTENCE]
        self.clip_encoder = ClipEncoder(inputs.widths[VIDEO], settings)
        self.sentence_encoder = SentenceEncoder(text_width, settings)
        self.map = CellMap(
            self.candidates, settings.map, settings.width, settings.kernel, settings.map_layers
        )
        # Each gives the vector for IoU regression and then the one for mutual matching.
        self.moment_heads = nn.Linear(settings.width, 2 * settings.joint_width)
        self.sentence_heads = nn.Linear(text_width, 2 * settings.joint_width)
        self.conditioned = (
            ConditionedPath(self.candidates, text_width, settings) if settings.dual_path else None
        )
        self.language_model: nn.Module | None = None
        if settings.finetune_from_epoch:
            network = create_encoder_for_set(inputs.text_sets[SENTENCE]).load_network()
            self.language_model, self.cached_text_sets = network.requires_grad_(True), {}

    @classmethod
    def derive_settings(
        cls, settings: MapSettings, videos: Sequence[LabeledVideo], stride_seconds: float
    ) -> MapSettings:
        """Choose enough clips to resolve the median span, but no more than a video has rows."""
        span_fractions = [
            (end - start) / video.duration_seconds
            for video in videos
            for query in video.queries
            for start, end in query.spans_seconds
        ]
        clips = CLIPS_PER_MEDIAN_SPAN / np.median(span_fractions)
        if stride_seconds:
            clips = min(clips, np.median([v.duration_seconds for v in videos]) / stride_seconds)
        clips = np.clip(round(clips / CLIP_MULTIPLE) * CLIP_MULTIPLE, *DERIVED_CLIP_RANGE)
        # In a large map, a short span is limited by the clip length and a long one needs few cells.
        dense_clips = 4 if not settings.clips and clips > DERIVED_CLIP_RANGE[0] else 8
        return settings.model_copy(
            update={
                "clips": settings.clips or int(clips),
                "dense_clips": settings.dense_clips or dense_clips,
            }
        )

    def get_parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        language_parameters = list(self.language_model.parameters()) if self.language_model else []
        learning_rate, excluded = self.settings.learning_rate, set(language_parameters)
        return [
            (
                [parameter for parameter in self.parameters() if parameter not in excluded],
                learning_rate,
            ),
            (language_parameters, learning_rate * FINETUNING_RATE_FACTOR),
        ]

    def preprocess_video(
        self, sets: Mapping[str, Sequence[Rows]], duration_seconds: float
    ) -> VideoFeatures:
        spans = make_uniform_spans(self.clip_count * self.settings.rows_per_clip, duration_seconds)
        return VideoFeatures(
            duration_seconds,
            {VIDEO: concatenate_sets(list(map(normalize_rows, sets[VIDEO])), spans)},
        )

    def build_examples(self, video: LabeledVideo) -> list[LabeledVideo]:
        return [video]

    def collate_batch(
        self, examples: Sequence[LabeledVideo], provider: FeatureProvider, rng: np.random.Generator
    ) -> Batch:
        counts = [len(video.queries) for video in examples]
        video_indices = np.repeat(np.arange(len(examples)), counts)
        queries = [query for video in examples for query in video.queries]
        durations = np.array([video.duration_seconds for video in examples])[video_indices]
        true_spans = (
            pad_spans([query.spans_seconds for query in queries]) / durations[:, None, None]
        )
        pairwise_ious = compute_iou(true_spans[:, None, :, None], true_spans[None, :, None]).max(
            (2, 3)
        )
        same_moment_mask = (video_indices[:, None] == video_indices) & (
            pairwise_ious >= self.settings.negative_iou
        )
        rows = [provider.get_video(video.video_id).rows[VIDEO].features for video in examples]
        return {
            "rows": torch.from_numpy(np.stack(rows)),
            "sentences": provider.get_sentences([query.sentence for query in queries]),
            "counts": counts,
            "video_indices": torch.from_numpy(video_indices),
            "ious": torch.from_numpy(
                compute_iou(true_spans[:, :, None], self.spans).max(1)
            ).float(),
            "same_moment_mask": torch.from_numpy(same_moment_mask),
        }

    def forward(self, batch: Batch, epoch: int) -> dict[str, Tensor]:
        settings, counts, ious = self.settings, batch["counts"], batch["ious"]
        clips = self.clip_encoder(batch["rows"])
        is_frozen = epoch < (settings.finetune_from_epoch or 0)
        sentences = self._encode_sentences(batch["sentences"], is_frozen)
        moments_iou, moments_mm = _split_and_normalize(self.moment_heads(self.map(clips))).unbind(
            -2
        )
        sentences_iou, sentences_mm = _split_and_normalize(self.sentence_heads(sentences)).unbind(
            -2
        )
        losses = {}
        if self.conditioned:
            # One video at a time, so that its sentences are its batch norm's batch.
            scores = list(map(self.conditioned, clips.unbind(), sentences.split(counts)))
            losses["conditioned"] = compute_overlap_loss(torch.cat(scores), ious, settings)
        with torch.autocast(clips.device.type, enabled=False):  # logit scaling amplifies rounding
            pairs = zip(sentences_iou.split(counts), moments_iou.unbind(), strict=True)
            losses["iou"] = compute_overlap_loss(
                torch.cat([q @ m.T for q, m in pairs]), ious, settings
            )
            matching = compute_matching_loss(
                moments_mm,
                sentences_mm,
                ious,
                batch["video_indices"],
                batch["same_moment_mask"],
                settings,
            )
        decay = 0.01 if epoch > (settings.matching_epochs or epoch) else 1
        return losses | {"matching": decay * settings.matching_weight * matching}

    def encode_video(self, video: VideoFeatures) -> EncodedMap:
        """The clips (N, width), and each candidate's two unit vectors (M, 2, joint width)."""
        clips = self.clip_encoder(
            torch.from_numpy(video.rows[VIDEO].features).to(self.device)[None]
        )
        return clips[0], _split_and_normalize(self.moment_heads(self.map(clips)[0]))

    def propose_spans(
        self, encoded: EncodedMap, sentences: Sequence[SentenceFeatures]
    ) -> tuple[Float64Array, Tensor]:
        return self.spans, self.compute_scores(encoded, sentences)["joint"]

    def compute_scores(
        self, encoded: EncodedMap, sentences: Sequence[SentenceFeatures]
    ) -> dict[str, Tensor]:
        """Equations 5 to 9: each path's scores (Q, M), and their product."""
        clips, moments = encoded
        vectors = self._encode_sentences(sentences)
        heads = _split_and_normalize(self.sentence_heads(vectors))
        overlap, matching = torch.einsum("qhd,mhd->hqm", heads, moments)
        matched = (0.5 * matching + 0.5).clamp(min=0) ** self.settings.matching_power
        agnostic = matched * (LOGIT_SCALE * overlap).sigmoid()
        if not self.conditioned:
            return {"agnostic": agnostic, "joint": agnostic}
        conditioned = (LOGIT_SCALE * self.conditioned(clips, vectors)).sigmoid()
        return {"agnostic": agnostic, "conditioned": conditioned, "joint": agnostic * conditioned}

    def _encode_sentences(
        self, sentences: Sequence[SentenceFeatures], is_frozen: bool = True
    ) -> Tensor:
        if self.language_model:
            with torch.set_grad_enabled(not is_frozen):
                features = self.language_model([sentence.text for sentence in sentences])
        else:
            cached = [sentence.features[SENTENCE] for sentence in sentences]
            features = [(torch.from_numpy(f.tokens), torch.from_numpy(f.pooled)) for f in cached]
        return self.sentence_encoder(features, self.device)


def _split_and_normalize(vectors: Tensor) -> Tensor:
    """(..., 2D) to two unit vectors (..., 2, D), in full precision."""
    return functional.normalize(vectors.float().unflatten(-1, (2, -1)), dim=-1)
