"""SnAG's two text encoders. Both prepend one token to a sentence's frozen token features."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from vidground.grounding.models.base import FeatureInput, pad_sequences
from vidground.grounding.models.snag.layers import (
    FeedForward,
    ResidualScale,
    SlicedDropout,
    compute_attention,
    compute_position_encoding,
)
from vidground.grounding.models.snag.settings import SnagSettings

_get_token_positions = lru_cache(128)(compute_position_encoding)


class SelfAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.input, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor, valid_mask: Tensor) -> Tensor:
        query, key, value = self.input(x).chunk(3, 2)
        return self.output(compute_attention(query, key, value, valid_mask[:, None]))


class TextBlock(nn.Module):
    def __init__(self, settings: SnagSettings) -> None:
        super().__init__()
        width = settings.text_width
        self.norm, self.attention = nn.LayerNorm(width), SelfAttention(width)
        self.dropout = SlicedDropout(settings.dropout)
        self.residual = ResidualScale(width, settings.drop_path)
        self.feed_forward = FeedForward(width, settings)

    def forward(self, x: Tensor, valid_mask: Tensor) -> Tensor:
        row_samples = torch.arange(len(x), device=x.device)[:, None]
        attended = self.dropout(self.attention(self.norm(x), valid_mask))
        return self.feed_forward(self.residual(x, attended, row_samples), row_samples)


class TransformerTextEncoder(nn.Module):
    """Concatenated tokens to (S, 1 + L, text_width), after a learned background token."""

    def __init__(self, input_width: int, settings: SnagSettings) -> None:
        super().__init__()
        width, self.max_tokens = settings.text_width, settings.max_tokens
        self.input = nn.Sequential(
            FeatureInput(input_width, settings), nn.Linear(input_width, width)
        )
        self.background = nn.Parameter(nn.init.trunc_normal_(torch.empty(width), std=0.02))
        self.blocks = nn.ModuleList(TextBlock(settings) for _ in range(settings.text_blocks))

    def forward(self, tokens: Tensor, lengths: Sequence[int]) -> Tensor:
        x = self.input(tokens)
        positions = [_get_token_positions(n, x.shape[1], self.max_tokens) for n in lengths]
        x, valid_mask = pad_sequences(x + torch.cat(positions).to(x.device), lengths)
        x = torch.cat([self.background.expand(len(x), 1, -1), x], 1)
        valid_mask = functional.pad(valid_mask, (1, 0), value=True)
        for block in self.blocks:
            x = block(x, valid_mask)
        return x


class PoolingTextEncoder(nn.Module):
    """Concatenated tokens to (S, 1 + L, text_width), after their attention-pooled summary."""

    def __init__(self, input_width: int, settings: SnagSettings) -> None:
        super().__init__()
        self.input = nn.Sequential(
            FeatureInput(input_width, settings), nn.Linear(input_width, settings.text_width)
        )
        self.attention = SelfAttention(settings.text_width)

    def forward(self, tokens: Tensor, lengths: Sequence[int]) -> Tensor:
        x, valid_mask = pad_sequences(self.input(tokens), lengths)
        means = x.sum(1, keepdim=True) / valid_mask.sum(1)[:, None, None]
        valid_mask = functional.pad(valid_mask, (1, 0), value=True)
        return torch.cat([self.attention(torch.cat([means, x], 1), valid_mask)[:, :1], x], 1)


TEXT_ENCODERS = {"transformer": TransformerTextEncoder, "pooling": PoolingTextEncoder}
