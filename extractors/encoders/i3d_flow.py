"""I3D's optical-flow stream, on flow from torchvision's RAFT. It was trained on TV-L1 flow."""

from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from vidground.extractors.base import Fps, VideoEncoder
from vidground.extractors.classifiers import Classifier
from vidground.extractors.encoders.i3d import (
    FRAMES_PER_STEP,
    IMAGE_SIZE,
    PIERGIAJ_URL,
    I3d,
    I3dNetwork,
)
from vidground.extractors.layers import Normalize, initialize_weights
from vidground.extractors.optimization.graph_rewrite import optimize_convolutions
from vidground.extractors.sampling import Resize, Window
from vidground.extractors.weights.checkpoints import load_state_dict_strict, read_state_dict
from vidground.extractors.weights.sources import Checkpoint, Download

MARGIN_PIXELS = 16  # of context for RAFT, on each side of I3D's input crop
MAX_FLOW_PIXELS = 20
PAIRS_PER_BATCH = {"cpu": 2, "cuda": 64}


class Flow(nn.Module):
    """RAFT from each frame to the next.

    Unlike torchvision's own forward pass, it encodes each frame once, upsamples only the last
    update, and keeps no state in the module, which threads share.
    """

    def __init__(self, raft: Any, updates: int) -> None:
        super().__init__()
        self.raft, self.updates = raft, updates
        self.hidden_width = raft.update_block.hidden_state_size

    def forward(self, frames: Tensor) -> Tensor:
        """(T + 1, 3, H, W) in [-1, 1] to (T, 2, H, W) in pixels, horizontal first."""
        batch_size = PAIRS_PER_BATCH[frames.device.type]
        feature_maps = torch.cat(
            [self.raft.feature_encoder(batch) for batch in frames.split(batch_size)]
        )
        batches = (
            tensor.split(batch_size)
            for tensor in (frames[:-1], feature_maps[:-1], feature_maps[1:])
        )
        return torch.cat([self._estimate_flow(*batch) for batch in zip(*batches, strict=True)])

    def _estimate_flow(self, frames: Tensor, source_maps: Tensor, target_maps: Tensor) -> Tensor:
        from torchvision.models.optical_flow import raft

        correlation = raft.CorrBlock()
        correlation.build_pyramid(source_maps.contiguous(), target_maps.contiguous())
        encoded = self.raft.context_encoder(frames)
        hidden = encoded[:, : self.hidden_width].tanh()
        context = encoded[:, self.hidden_width :].relu()
        grid = raft.make_coords_grid(len(frames), *source_maps.shape[2:]).to(frames.device)
        flow = torch.zeros_like(grid)
        for _ in range(self.updates):
            correlation_features = correlation.index_pyramid(grid + flow)
            hidden, flow_delta = self.raft.update_block(hidden, context, correlation_features, flow)
            flow = flow + flow_delta
        mask = self.raft.mask_predictor(hidden)
        upsampled: Tensor = raft.upsample_flow(flow.contiguous(), mask.contiguous())
        return upsampled


class FlowNetwork(nn.Module):
    def __init__(self, flow: Flow, i3d: I3dNetwork) -> None:
        super().__init__()
        self.normalize = Normalize((127.5,) * 3, (127.5,) * 3)
        self.flow, self.i3d = flow, i3d

    def forward(self, windows: Tensor) -> Tensor:
        """uint8 (B, T + 1, 256, 256, 3) to (B, 1, 1024)."""
        flows = torch.stack([self.flow(self.normalize(window)) for window in windows])
        cropped = flows[..., MARGIN_PIXELS:-MARGIN_PIXELS, MARGIN_PIXELS:-MARGIN_PIXELS]
        return self.i3d.compute_features((cropped / MAX_FLOW_PIXELS).clamp(-1, 1).transpose(1, 2))


class FlowStream(I3d):
    """The I3D without RAFT, which provides the optimization and the classifier."""

    def build_network(self, files: list[Path]) -> I3dNetwork:
        return I3dNetwork(files[0] if files else None, channels=2)


class I3dFlow(VideoEncoder):
    name = "i3d-flow"
    summary = "Inception I3D on RAFT optical flow, Kinetics-400; 1024-d"
    width = 1024
    default_weights = Checkpoint(
        (
            Download(
                PIERGIAJ_URL + "flow_imagenet.pt",
                git_blob="ef0e7c282a102f76b14b52643574b80acba4e475",
            ),
            Download(
                "https://download.pytorch.org/models/raft_large_C_T_SKHT_V2-ff5fadd5.pth",
                sha256="ff5fadd5",
            ),
        ),
        "Apache-2.0 (I3D), BSD-3-Clause (RAFT)",
    )
    supports_half_precision = False  # bfloat16 cannot tell fractions of a pixel across a frame
    requires_distinct_frames = True  # the flow between a frame and its repetition is zero
    gpu_batch_size = 4

    fps: Fps = 25
    frames: int = Field(
        default=24, gt=FRAMES_PER_STEP, le=255, description="flow fields in a window"
    )
    updates: int = Field(default=12, ge=1, le=64, description="RAFT's refinements of each field")

    def get_window(self) -> Window:
        return Window(self.frames + 1, self.fps, self.stride)

    def get_resize(self) -> Resize:
        side = IMAGE_SIZE + 2 * MARGIN_PIXELS
        return Resize(short_side=side, crop=(side, side))

    def build_network(self, files: list[Path]) -> nn.Module:
        from torchvision.models.optical_flow import raft_large

        raft = raft_large()
        if files:
            load_state_dict_strict(raft, read_state_dict(files[1]), files[1])
        else:
            initialize_weights(raft, gain=1.0)
        return FlowNetwork(
            Flow(raft, self.updates), FlowStream.model_validate({}).build_network(files)
        )

    def optimize_network(self, network: Any, device: torch.device, dtype: torch.dtype) -> nn.Module:
        raft = network.flow.raft
        for name in ("feature_encoder", "context_encoder", "update_block", "mask_predictor"):
            setattr(raft, name, optimize_convolutions(getattr(raft, name), device, dtype))
        network.i3d = FlowStream.model_validate({}).optimize_network(network.i3d, device, dtype)
        return nn.Module.to(network, device)

    def load_classifier(self) -> Classifier | None:
        files = self.fetch_weight_files()
        weights = str(files[0]) if files else self.weights
        return FlowStream.model_validate({"weights": weights}).load_classifier()
