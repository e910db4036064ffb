"""Silero's voice activity detector, whose weights are part of the silero-vad package."""

from importlib.metadata import distribution
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

FRAME_SAMPLES = 512
_CONTEXT_SAMPLES = 64

# The previous call's last samples, and the LSTM's state.
type DetectorState = tuple[Tensor, tuple[Tensor, Tensor] | None]


def get_detector_weights_path() -> Path:
    """The package is not imported, since that sets torch's thread count to 1."""
    filename = "silero_vad/data/silero_vad_16k.safetensors"
    return Path(str(distribution("silero-vad").locate_file(filename)))


class VoiceActivityDetector(nn.Module):
    """Runs all frames of a call as one batch, where the package's model takes one at a time."""

    def __init__(self) -> None:
        super().__init__()
        with torch.device("meta"):
            self.stft_conv = nn.Conv1d(1, 258, 256, stride=128, bias=False)
            self.conv1 = nn.Conv1d(129, 128, 3, padding=1)
            self.conv2 = nn.Conv1d(128, 64, 3, stride=2, padding=1)
            self.conv3 = nn.Conv1d(64, 64, 3, stride=2, padding=1)
            self.conv4 = nn.Conv1d(64, 128, 3, padding=1)
            self.lstm_cell = nn.LSTM(128, 128)
            self.final_conv = nn.Conv1d(128, 1, 1)
        state_dict = {
            f"{key}_l0" if key.startswith("lstm") else key: tensor
            for key, tensor in load_file(get_detector_weights_path()).items()
        }
        self.load_state_dict(state_dict, assign=True)

    @torch.inference_mode()
    def forward(self, samples: Tensor, state: DetectorState | None) -> tuple[Tensor, DetectorState]:
        """Map 16 kHz `samples` (N * FRAME_SAMPLES,) to each frame's speech probability, (N,)."""
        context, lstm_state = state or (torch.zeros(_CONTEXT_SAMPLES), None)
        frame_size = _CONTEXT_SAMPLES + FRAME_SAMPLES
        frames = torch.cat([context, samples]).unfold(0, frame_size, FRAME_SAMPLES)
        frames = nn.functional.pad(frames[:, None], (0, _CONTEXT_SAMPLES), "reflect")
        real, imaginary = self.stft_conv(frames).chunk(2, dim=1)
        hidden = (real.square() + imaginary.square()).sqrt()
        for convolution in (self.conv1, self.conv2, self.conv3, self.conv4):
            hidden = convolution(hidden).relu()
        hidden, lstm_state = self.lstm_cell(hidden[..., 0], lstm_state)
        probabilities = self.final_conv(hidden.relu().T).sigmoid()[0]
        return probabilities, (samples[-_CONTEXT_SAMPLES:].clone(), lstm_state)
