"""A video encoder: `vidground extract videos --store S -e color_encoder.ColorEncoder:bins=4`."""

from pathlib import Path

import torch
from pydantic import Field
from torch import Tensor, nn

import vidground


class ColorHistogram(nn.Module):
    def __init__(self, bins: int) -> None:
        super().__init__()
        self.bins = bins
        self.scale = nn.Parameter(torch.ones(bins**3))

    def forward(self, windows: Tensor) -> Tensor:
        """uint8 RGB (B, frames, H, W, 3) to (B, bins ** 3)."""
        red, green, blue = (windows.long() * self.bins // 256).flatten(1, 3).unbind(-1)
        indices = (red * self.bins + green) * self.bins + blue
        counts = torch.zeros(len(windows), self.bins**3, device=windows.device)
        counts.scatter_add_(1, indices, counts.new_ones(indices.shape))
        return self.scale * (counts / indices.shape[1]).sqrt()


class ColorEncoder(vidground.VideoEncoder):
    name = "color"
    summary = "An RGB histogram"
    revision = 1  # increment it when the code's output changes

    bins: int = Field(default=4, ge=2, le=16, description="bins per channel")

    def get_feature_width(self) -> int:
        return self.bins**3

    def get_window(self) -> vidground.Window:
        return vidground.Window(frame_count=2, fps=2, stride_seconds=self.stride)

    def get_resize(self) -> vidground.Resize:
        return vidground.Resize(size=(32, 32))

    def build_network(self, files: list[Path]) -> nn.Module:
        network = ColorHistogram(self.bins)
        if files:  # from weights=PATH
            network.load_state_dict(torch.load(files[0], weights_only=True))
        return network
