"""Whisper's encoder, from 30 s of samples to states or to rows."""

from typing import Any

import torch
from torch import Tensor, nn

from vidground.extractors.sampling import SAMPLE_RATE

WINDOW_SECONDS = 30
WINDOW_SAMPLES = WINDOW_SECONDS * SAMPLE_RATE
STATE_SECONDS = 0.02  # also the resolution of the timestamp tokens
STATE_SAMPLES = 320
_FFT_SIZE, _HOP_SAMPLES = 400, 160


class StateNetwork(nn.Module):
    """Maps samples (B, 1, WINDOW_SAMPLES) to the last layer's states, (B, 1500, D)."""

    mel_filters: Tensor

    def __init__(self, encoder: Any) -> None:
        from transformers import WhisperFeatureExtractor

        super().__init__()
        self.encoder = encoder
        # Otherwise the residual stream keeps the convolutions' layout, and every layer copies it.
        encoder.layers[0].register_forward_pre_hook(
            lambda _, args: (args[0].contiguous(), *args[1:])
        )
        filters = WhisperFeatureExtractor(feature_size=encoder.config.num_mel_bins).mel_filters
        self.register_buffer("mel_filters", torch.tensor(filters.T, dtype=torch.float32))

    def forward(self, windows: Tensor) -> Tensor:
        with torch.autocast(windows.device.type, enabled=False):
            spectrogram = self._compute_log_mel(windows[:, 0])
        states: Tensor = self.encoder(spectrogram).last_hidden_state
        return states

    def _compute_log_mel(self, samples: Tensor) -> Tensor:
        """WhisperFeatureExtractor's output, computed on the device."""
        window = torch.hann_window(_FFT_SIZE, device=samples.device)
        spectrum = torch.stft(samples, _FFT_SIZE, _HOP_SAMPLES, window=window, return_complex=True)
        power = (spectrum.real.square() + spectrum.imag.square())[..., :-1]
        log_mel = (self.mel_filters @ power).clamp(min=1e-10).log10()
        return (log_mel.maximum(log_mel.amax((1, 2), keepdim=True) - 8) + 4) / 4


class PooledStateNetwork(StateNetwork):
    """Maps samples and their mask, (B, 2, WINDOW_SAMPLES), to rows, (B, row_count, D).

    A row is the mean of the states in its span, weighted by their overlap with that span. The mask
    is 1 up to the video's end, where the last row ends.
    """

    def __init__(self, encoder: Any, row_count: int, stride_seconds: float) -> None:
        super().__init__(encoder)
        self.row_count, self.states_per_row = row_count, stride_seconds / STATE_SECONDS

    def forward(self, windows: Tensor) -> Tensor:
        states = super().forward(windows).float()
        state_starts = torch.arange(states.shape[1], device=states.device)
        row_edges = torch.arange(self.row_count + 1, device=states.device) * self.states_per_row
        video_ends = windows[:, 1].sum(1) / STATE_SAMPLES
        edges = row_edges.minimum(video_ends[:, None])
        weights = (edges[..., None] - state_starts).clamp(0, 1).diff(dim=1)
        with torch.autocast(windows.device.type, enabled=False):
            return nn.functional.normalize(weights, p=1, dim=2) @ states
