"""Whisper's text decoder, one token at a time, for a batch that shrinks as sequences finish."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention


class DecoderCache:
    """The encoder's `states` (B, 1500, D), and each layer's self-attention keys and values."""

    def __init__(self, states: Tensor, layer_count: int, head_count: int, max_length: int) -> None:
        batch_size, _, width = states.shape
        shape = batch_size, layer_count, 2, head_count, max_length, width // head_count
        self.states, self.keys_and_values, self.length = states, states.new_empty(shape), 0

    def remove_sequence(self, index: int) -> None:
        """Move the last sequence to `index`, which copies less than closing the gap."""
        if index < len(self.states) - 1:
            self.states[index] = self.states[-1]
            used = self.keys_and_values[..., : self.length, :]
            used[index] = used[-1]
        self.states, self.keys_and_values = self.states[:-1], self.keys_and_values[:-1]


class StepDecoder(nn.Module):
    """Computes the same logits as transformers' `WhisperDecoder`, whose modules it takes."""

    def __init__(self, decoder: Any, output_projection: nn.Linear) -> None:
        super().__init__()
        self.token_embedding, self.position_embedding = (
            decoder.embed_tokens,
            decoder.embed_positions,
        )
        self.layers = nn.ModuleList(map(_DecoderLayer, decoder.layers))
        self.layer_norm, self.output_projection = decoder.layer_norm, output_projection
        self.head_count: int = decoder.config.decoder_attention_heads

    def create_cache(self, states: Tensor, max_length: int) -> DecoderCache:
        """The cache takes ownership of `states`."""
        states = states.to(self.position_embedding.weight)
        return DecoderCache(states, len(self.layers), self.head_count, max_length)

    def forward(self, token_ids: list[int], cache: DecoderCache) -> Tensor:
        """Append one token to each sequence, and return the next token's logits, (B, V)."""
        hidden = self.token_embedding(torch.tensor(token_ids, device=cache.states.device))
        hidden = hidden + self.position_embedding.weight[cache.length]
        cache.length += 1
        layer_caches = cache.keys_and_values[..., : cache.length, :].unbind(1)
        for layer, keys_and_values in zip(self.layers, layer_caches, strict=True):
            hidden = layer(hidden, cache.states, keys_and_values)
        logits: Tensor = self.output_projection(self.layer_norm(hidden))
        return logits.float()


class _DecoderLayer(nn.Module):
    key_weight: Tensor
    value_weight: Tensor
    value_bias: Tensor

    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, self.layer = layer.encoder_attn, layer
        self.head_shape = attention.num_heads, attention.head_dim
        self.register_buffer("key_weight", attention.k_proj.weight.view(*self.head_shape, -1))
        self.register_buffer("value_weight", attention.v_proj.weight.view(*self.head_shape, -1))
        self.register_buffer("value_bias", attention.v_proj.bias.detach())
        del attention.k_proj, attention.v_proj

    def forward(self, hidden: Tensor, states: Tensor, keys_and_values: Tensor) -> Tensor:
        layer = self.layer
        hidden = hidden + self._attend_to_tokens(
            layer.self_attn_layer_norm(hidden), keys_and_values
        )
        hidden = hidden + self._attend_to_states(layer.encoder_attn_layer_norm(hidden), states)
        return hidden + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))

    def _attend_to_tokens(self, hidden: Tensor, keys_and_values: Tensor) -> Tensor:
        attention, (keys, values) = self.layer.self_attn, keys_and_values.unbind(1)
        keys[:, :, -1] = attention.k_proj(hidden).unflatten(1, self.head_shape)
        values[:, :, -1] = attention.v_proj(hidden).unflatten(1, self.head_shape)
        queries = attention.q_proj(hidden).unflatten(1, self.head_shape)[:, :, None]
        return attention.out_proj(scaled_dot_product_attention(queries, keys, values).flatten(1))

    def _attend_to_states(self, hidden: Tensor, states: Tensor) -> Tensor:
        """Project the query and the result instead of the 1500 states: q·(Ws) = (Wᵀq)·s.

        All layers then read the same states, where cached keys and values would be 24 times as
        large for whisper-small. Reading those dominates the time of a step.
        """
        attention = self.layer.encoder_attn
        queries = attention.q_proj(hidden).unflatten(1, self.head_shape).transpose(0, 1)
        queries = (queries @ self.key_weight).transpose(0, 1).contiguous()  # (B, heads, D)
        mean_states = scaled_dot_product_attention(
            queries[:, None], states[:, None], states[:, None], scale=self.head_shape[1] ** -0.5
        )[:, 0]
        values = (mean_states.transpose(0, 1) @ self.value_weight.mT).transpose(0, 1)
        return attention.out_proj(values.flatten(1) + self.value_bias)
