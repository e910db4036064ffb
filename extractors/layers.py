"""Input normalization and weight initialization shared by the networks."""

import torch
from torch import Tensor, nn


class Normalize(nn.Module):
    """uint8 (B, ..., 3) to float32 (B, 3, ...), given each channel's statistics in [0, 255]."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, float, float], std: tuple[float, float, float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean), persistent=False)
        self.register_buffer("std", torch.tensor(std), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        width = pixels.shape[-2]  # operate on pixel rows: a loop over 3 channels is not vectorized
        pixel_rows = pixels.flatten(-2).float().sub_(self.mean.repeat(width))
        return pixel_rows.div_(self.std.repeat(width)).view(pixels.shape).movedim(-1, 1)


def build_imagenet_normalize() -> Normalize:
    return Normalize((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))


def initialize_weights(network: nn.Module, gain: float = 2.0) -> None:
    """Uniform weights of variance `gain` / fan-in. With torch's default, activations vanish."""
    for weight in network.parameters():
        if weight.ndim > 1:
            bound = (3 * gain / weight[0].numel()) ** 0.5
            nn.init.uniform_(weight, -bound, bound)
