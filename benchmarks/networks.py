"""I3D, C3D, TSM and ADE20K on one core: eager, optimized, and the core's peak FLOP/s.

A rate counts the eager network's arithmetic, so Winograd's convolutions can exceed the peak.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from vidground.extractors.base import VideoEncoder
from vidground.extractors.optimization.graph_rewrite import optimize_convolutions
from vidground.extractors.registry import get_encoder_types
from vidground.extractors.runtime.allocator import configure_allocator
from vidground.extractors.runtime.precision import select_training_dtype

NETWORKS = ["i3d", "c3d", "tsm", "ade20k"]
CPU = torch.device("cpu")


def measure_min_cpu_seconds(function: Callable[[], object], repeats: int) -> float:
    """Return the minimum CPU seconds of `repeats` calls, after one warm-up call."""
    seconds = []
    for _ in range(repeats + 1):
        start_seconds = time.process_time()
        function()
        seconds.append(time.process_time() - start_seconds)
    return min(seconds[1:])


def count_gigaflop(network: nn.Module, inputs: Tensor) -> float:
    with FlopCounterMode(display=False) as counter:
        network(inputs)
    return counter.get_total_flops() / 1e9


def measure_peak_gigaflops(dtype: torch.dtype) -> float:
    """Return the GFLOP/s of a wide, direct convolution that fits in cache."""
    layer = nn.Sequential(nn.Conv2d(128, 128, 5)).requires_grad_(False)
    inputs = torch.rand(1, 128, 52, 52).to(dtype, memory_format=torch.channels_last)
    gigaflop = count_gigaflop(layer, inputs.float())
    return gigaflop / measure_min_cpu_seconds(
        partial(optimize_convolutions(layer, CPU, dtype), inputs), 30
    )


def create_720p_window(encoder: VideoEncoder) -> Tensor:
    size = encoder.get_resize().crop or encoder.get_resize().get_scaled_size(720, 1280)
    return torch.randint(256, (1, encoder.get_window().frame_count, *size, 3), dtype=torch.uint8)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    torch.set_num_threads(1)
    eager_results = []
    for name in NETWORKS:
        encoder = get_encoder_types()[name](weights="random")
        assert isinstance(encoder, VideoEncoder)
        network, window = encoder.load_network(), create_720p_window(encoder)
        gigaflop, seconds = (
            count_gigaflop(network, window),
            measure_min_cpu_seconds(partial(network, window), repeats),
        )
        eager_results.append((encoder, window, gigaflop, seconds))
        print(f"{name}, eager float32: {gigaflop:.0f} GFLOP in {seconds:.3f} s")

    configure_allocator()  # part of the optimized path, and it cannot be undone
    for dtype in dict.fromkeys([torch.float32, select_training_dtype(CPU)]):
        precision, peak_gigaflops = str(dtype).removeprefix("torch."), measure_peak_gigaflops(dtype)
        print(f"Peak in {precision}: {peak_gigaflops:.0f} GFLOP/s")
        for encoder, window, gigaflop, eager_seconds in eager_results:
            network = encoder.optimize_network(encoder.load_network(), CPU, dtype)
            with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
                seconds = measure_min_cpu_seconds(partial(network, window), repeats)
            print(
                f"{encoder.name}, optimized {precision}: {seconds:.3f} s, "
                f"{eager_seconds / seconds:.2f}x, "
                f"{gigaflop / seconds / peak_gigaflops:.0%} of the peak"
            )


if __name__ == "__main__":
    main()
