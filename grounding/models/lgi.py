"""LGI (Mun et al., "Local-Global Video-Text Interactions"), which regresses one span."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from vidground.grounding.evaluation.metrics import Float64Array, compute_iou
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
from vidground.grounding.models.pooling import (
    concatenate_sets,
    get_finest_spans,
    make_uniform_spans,
    pool_rows,
)
from vidground.grounding.models.settings import SENTENCE, VIDEO, LgiSettings
from vidground.storage.records import Rows

UNKNOWN_WORD_INDEX = 0
OUTPUT_ACTIVATIONS = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "peak": nn.Identity}
PEAK_OFFSET_SCALE = 0.2  # fraction of the video per unit of regression output

Example = tuple[str, str, tuple[float, float]]  # video id, sentence, span in seconds


def tokenize_words(sentence: str) -> list[str]:
    return re.findall(r"\w+", sentence.lower())


def _build_scorer(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width // 2), nn.Tanh(), nn.Linear(width // 2, 1, False))


def _apply_masked_softmax(scores: Tensor, valid_mask: Tensor) -> Tensor:
    """Convert scores (B, L, 1) to weights (B, L), which are zero outside `valid_mask`."""
    return scores[..., 0].float().masked_fill(~valid_mask, -math.inf).softmax(1)


class PhraseEncoder(nn.Module):
    """A BiLSTM, and sequential attention that extracts phrases from its hidden states."""

    def __init__(self, word_width: int, settings: LgiSettings) -> None:
        super().__init__()
        width, layers = settings.width, settings.lstm_layers
        dropout = settings.dropout if layers > 1 else 0
        self.lstm = nn.LSTM(
            word_width, width // 2, layers, batch_first=True, dropout=dropout, bidirectional=True
        )
        self.steps = nn.ModuleList(nn.Linear(width, width) for _ in range(settings.phrases))
        self.guide = nn.Linear(2 * width, width)
        self.from_guide = nn.Linear(width, width // 2)
        self.from_word = nn.Linear(width, width // 2)
        self.score = nn.Linear(width // 2, 1, bias=False)

    def forward(self, words: Tensor, valid_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Words (B, L, D) to phrases (B, K, width) and their weights on the words (B, K, L)."""
        packed = pack_padded_sequence(words, valid_mask.sum(1).cpu(), True, enforce_sorted=False)
        output, (final, _) = self.lstm(packed)
        states = pad_packed_sequence(output, batch_first=True)[0]
        sentence, keys = torch.cat([final[-2], final[-1]], 1), self.from_word(states)
        phrases, weights = [torch.zeros_like(sentence)], []
        for step in self.steps:
            guide = self.guide(torch.cat([step(sentence), phrases[-1]], 1)).relu()
            weights.append(
                _apply_masked_softmax(
                    self.score((self.from_guide(guide)[:, None] + keys).tanh()), valid_mask
                )
            )
            phrases.append((weights[-1][..., None] * states).sum(1))
        return torch.stack(phrases[1:], 1), torch.stack(weights, 1)


class LocalStream(nn.Module):
    """One phrase fused with every clip, then a residual block over neighbouring clips."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.from_clips, self.from_phrase, self.fuse = (nn.Linear(width, width) for _ in range(3))
        self.block = nn.Sequential(
            nn.Conv1d(width, width, kernel, padding=kernel // 2, bias=False),
            nn.BatchNorm1d(width),
            nn.ReLU(),
            nn.Conv1d(width, width, kernel, padding=kernel // 2, bias=False),
            nn.BatchNorm1d(width),
        )

    def forward(self, clips: Tensor, phrase: Tensor) -> Tensor:
        fused = self.from_clips(clips).relu() * self.from_phrase(phrase).relu()[:, None]
        fused = self.fuse(fused).relu()
        return (fused + self.block(fused.mT).mT).relu()


class GlobalBlock(nn.Module):
    """Residual self-attention, with no output projection, norm or feed-forward layer."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.project = heads, nn.Linear(width, 3 * width)

    def forward(self, clips: Tensor, valid_mask: Tensor) -> Tensor:
        parts = self.project(clips).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        queries, keys, values = parts
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, valid_mask[:, None, None]
        )
        return clips + attended.transpose(1, 2).flatten(2)


class LocalGlobalModel(GroundingModel[LgiSettings]):
    settings_type = LgiSettings

    def __init__(self, settings: LgiSettings, inputs: ModelInputs) -> None:
        super().__init__(settings, inputs)
        width, video_width = settings.width, inputs.widths[VIDEO]
        self.word_indices = {word: index for index, word in enumerate(inputs.vocabulary, 1)}
        word_width = inputs.widths.get(SENTENCE, settings.word_width)
        self.word_input = (
            FeatureInput(word_width, settings)
            if settings.words == "cached"
            else nn.Embedding(
                len(self.word_indices) + 1, word_width, padding_idx=UNKNOWN_WORD_INDEX
            )
        )
        self.phrase_encoder = PhraseEncoder(word_width, settings)
        self.clip_input = nn.Sequential(
            FeatureInput(video_width, settings), nn.Linear(video_width, width), nn.ReLU()
        )
        self.positions = nn.Parameter(torch.randn(settings.clips, width))
        self.dropout = nn.Dropout(settings.dropout)
        self.streams = nn.ModuleList(
            LocalStream(width, settings.kernel) for _ in range(settings.phrases)
        )
        self.phrase_score, self.time_score = _build_scorer(width), _build_scorer(width)
        self.blocks = nn.ModuleList(
            GlobalBlock(width, settings.heads) for _ in range(settings.attention_blocks)
        )
        bounds = nn.Linear(width, 2)
        # A bound that starts below zero would get no gradient through the ReLU, ever.
        bounds.bias.data = torch.tensor([0.25, 0.75])
        self.regress = nn.Sequential(
            nn.Linear(width, width),
            nn.Linear(width, width),
            nn.ReLU(),
            bounds,
            OUTPUT_ACTIVATIONS[settings.output](),
        )

    @classmethod
    def build_vocabulary(cls, settings: LgiSettings, sentences: Sequence[str]) -> list[str]:
        learned = sentences if settings.words == "learned" else []
        return sorted(
            {word for text in learned for word in tokenize_words(text)[: settings.max_words]}
        )

    def preprocess_video(
        self, sets: Mapping[str, Sequence[Rows]], duration_seconds: float
    ) -> VideoFeatures:
        return VideoFeatures(
            duration_seconds, {VIDEO: concatenate_sets(sets[VIDEO], get_finest_spans(sets[VIDEO]))}
        )

    def build_examples(self, video: LabeledVideo) -> list[Example]:
        return [
            (video.video_id, query.sentence, span)
            for query in video.queries
            for span in query.spans_seconds
        ]

    def collate_batch(
        self, examples: Sequence[Example], provider: FeatureProvider, rng: np.random.Generator
    ) -> Batch:
        video_ids, texts, spans_seconds = zip(*examples, strict=True)
        videos = list(map(provider.get_video, video_ids))
        clips = [self._sample_rows(video, rng.random()) for video in videos]
        spans = np.array(spans_seconds) / [[video.duration_seconds] for video in videos]
        if self.settings.rotate:
            for index, (rows, span) in enumerate(zip(clips, spans, strict=True)):
                min_shift, max_shift = np.trunc((np.array([0, 1]) - span) * len(rows))
                shift = int(rng.integers(min_shift, max_shift, endpoint=True))
                clips[index], spans[index] = rows.roll(shift, 0), span + shift / len(rows)
        span_mask = np.zeros((len(examples), self.settings.clips), np.float32)
        for row, span, count in zip(span_mask, spans, map(len, clips), strict=True):
            row[:count] = compute_iou(make_uniform_spans(count, 1), span) > 0
        return {
            "clips": torch.cat(clips),
            "counts": list(map(len, clips)),
            "sentences": provider.get_sentences(texts),
            "spans": torch.from_numpy(spans).float(),
            "span_mask": torch.from_numpy(span_mask),
        }

    def forward(self, batch: Batch, epoch: int) -> dict[str, Tensor]:
        spans, time_weights, word_weights = self.regress_spans(
            batch["clips"], batch["counts"], batch["sentences"]
        )
        span_mask = batch["span_mask"]
        attention_loss = -(span_mask * (time_weights + 1e-8).log()).sum(1) / span_mask.sum(1).clamp(
            min=1
        )
        target_gram = self.settings.distinctness * torch.eye(
            self.settings.phrases, device=self.device
        )
        return {
            "span": 2 * functional.smooth_l1_loss(spans, batch["spans"]),
            "attention": attention_loss.mean(),
            "distinctness": (word_weights @ word_weights.mT - target_gram)
            .square()
            .sum((1, 2))
            .mean(),
        }

    def encode_video(self, video: VideoFeatures) -> Tensor:
        return self._sample_rows(video, 0.5).to(self.device)

    def propose_spans(
        self, encoded: Tensor, sentences: Sequence[SentenceFeatures]
    ) -> tuple[Float64Array, Tensor]:
        """Return one span per sentence. LGI has no score, so the maximum time weight is used."""
        count = len(sentences)
        spans, weights, _ = self.regress_spans(
            encoded.repeat(count, 1), [len(encoded)] * count, sentences
        )
        ordered = np.sort(spans.clamp(0, 1).double().cpu().numpy())
        return ordered[:, None], weights.amax(1, keepdim=True)

    def regress_spans(
        self, rows: Tensor, counts: Sequence[int], sentences: Sequence[SentenceFeatures]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return spans (B, 2), time weights (B, clips) and word weights (B, K, L).

        `rows` concatenates the sampled rows of B videos, whose lengths are `counts`.
        """
        words = list(map(self._get_word_inputs, sentences))
        embedded = self.word_input(torch.cat(words).to(self.device))
        phrases, word_weights = self.phrase_encoder(*pad_sequences(embedded, list(map(len, words))))

        # Pad to the full length, so that the output does not depend on the rest of the batch.
        clips, valid_mask = pad_sequences(
            self.dropout(self.clip_input(rows)), counts, self.settings.clips
        )
        clips = (clips + self.dropout(self.positions.relu().expand_as(clips))) * valid_mask[
            ..., None
        ]
        phrase_weights = self.phrase_score(phrases).softmax(1)
        clips = torch.stack(
            [
                phrase_weights[:, index, None] * stream(clips, phrases[:, index])
                for index, stream in enumerate(self.streams)
            ]
        ).sum(0)
        for block in self.blocks:
            clips = block(clips, valid_mask)
        time_weights = _apply_masked_softmax(self.time_score(clips), valid_mask)
        spans = self.regress((time_weights[..., None] * clips).sum(1)).float()
        if self.settings.output == "peak":
            peaks = (time_weights.argmax(1) + 0.5) / valid_mask.sum(1)
            spans = peaks[:, None] + PEAK_OFFSET_SCALE * (spans - 0.5)
        return spans, time_weights, word_weights

    def _sample_rows(self, video: VideoFeatures, phase: float) -> Tensor:
        """Return all rows of a short video, or else the row at `phase` of each uniform segment."""
        rows = video.rows[VIDEO]
        if len(rows.features) <= self.settings.clips:
            return torch.from_numpy(rows.features)
        times = (np.arange(self.settings.clips) + phase) / self.settings.clips
        return pool_rows(rows, np.stack([times, times], 1) * video.duration_seconds)

    def _get_word_inputs(self, sentence: SentenceFeatures) -> Tensor:
        if self.settings.words == "cached":
            return torch.from_numpy(sentence.features[SENTENCE].tokens[: self.settings.max_words])
        words = tokenize_words(sentence.text)[: self.settings.max_words] or [""]
        return torch.tensor([self.word_indices.get(word, UNKNOWN_WORD_INDEX) for word in words])
