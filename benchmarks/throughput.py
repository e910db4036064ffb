"""A whole `vidground extract` process against its upper bounds: decoding alone and networks alone.

Rates are multiples of real time. The run includes its start-up, and the limits do not.
"""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.harness import (
    VIDGROUND,
    get_benchmark_video,
    link_copies,
    time_process,
    time_processes,
)
from vidground.extractors.base import VideoEncoder
from vidground.extractors.runtime.devices import count_usable_cores, select_device
from vidground.extractors.runtime.runner import Runner
from vidground.pipeline.recipes import select_encoders

JOBS = {
    "youmakeup": ("youmakeup", ["i3d", "c3d", "ade20k", "tsm"]),
    "i3d": (None, ["i3d:fps=32,stride=0.5"]),  # every frame, as video_features computes it
}
SAMPLE_SECONDS = 40
DECODE_SCRIPT = """
import sys, av
with av.open(sys.argv[1]) as container:
    container.streams.video[0].codec_context.thread_count = 1
    for _ in container.decode(video=0):
        pass
"""


def measure_bare_decoding(height: int) -> tuple[float, float]:
    """Return the rate of one PyAV process per core, and CPU seconds per second of video."""
    core_count = count_usable_cores()
    start_up, total = (
        time_processes(
            [[sys.executable, "-c", DECODE_SCRIPT, get_benchmark_video(seconds, height)]]
            * core_count
        )
        for seconds in (1, SAMPLE_SECONDS + 1)
    )
    video_seconds = core_count * SAMPLE_SECONDS
    rate = video_seconds / (total.wall_seconds - start_up.wall_seconds)
    return rate, (total.cpu_seconds - start_up.cpu_seconds) / video_seconds


def measure_network(encoder: VideoEncoder, device: torch.device, height: int) -> float:
    """Return wall seconds per second of video, with the frames already on `device`."""
    runner, window, resize = Runner(encoder, device), encoder.get_window(), encoder.get_resize()
    size = resize.crop or resize.get_scaled_size(height, round(height * 16 / 9))
    shape = (runner.batch_size, window.frame_count, *size, 3)
    batch = [
        frames.unbind() for frames in torch.randint(256, shape, dtype=torch.uint8, device=device)
    ]
    with ThreadPoolExecutor(2) as pool:
        for batch_count in (4, 10):  # the first round is a warm-up
            start_seconds = time.perf_counter()
            list(pool.map(runner.encode_windows, [batch] * batch_count))
    video_seconds = batch_count * len(batch) * window.row_count * window.stride_seconds
    return (time.perf_counter() - start_seconds) / video_seconds


def measure_job(
    job: str,
    device: torch.device,
    minutes: float,
    height: int = 720,
    video_count: int = 32,
    decoder: str = "auto",
    with_limits: bool = True,
) -> None:
    recipe, specs = JOBS[job]
    title = (
        f"{job}, {video_count} x {minutes / video_count:.3g} min of {height}p, decoder {decoder}"
    )
    with TemporaryDirectory() as directory:
        videos = link_copies(
            [get_benchmark_video(60 * minutes / video_count, height)] * video_count, Path(directory)
        )
        command = [*VIDGROUND, "extract", *videos, "--store", Path(directory, "store")]
        command += ["--weights", "random", "--device", device, "--decoder", decoder]
        command += [*(f"-e{spec}" for spec in specs), *(["--recipe", recipe] if recipe else [])]
        times = time_process(command)
    print(
        f"{title}: {times.wall_seconds:.1f} s, {60 * minutes / times.wall_seconds:.0f}x real time, "
        f"{1000 * times.cpu_seconds / (60 * minutes):.1f} ms of CPU per second of video",
        flush=True,
    )
    if not with_limits:
        return
    decoding_rate, decoding_cpu_seconds = measure_bare_decoding(height)
    encoders = select_encoders(specs, recipe, random_weights=True)
    seconds = {
        e.name: measure_network(e, device, height) for e in encoders if isinstance(e, VideoEncoder)
    }
    network_rate = 1 / sum(seconds.values())
    torch.cuda.empty_cache()
    wall_ratio = times.wall_seconds * min(decoding_rate, network_rate) / (60 * minutes)
    cpu_ratio = times.cpu_seconds / (60 * minutes) / decoding_cpu_seconds
    by_network = ", ".join(f"{name} {1 / value:.0f}x" for name, value in seconds.items())
    print(
        f"  decoding alone {decoding_rate:.0f}x at {1000 * decoding_cpu_seconds:.1f} ms of CPU; "
        f"networks alone {network_rate:.0f}x ({by_network})\n"
        f"  the run takes {wall_ratio:.2f} times the slower, and {cpu_ratio:.2f} times the CPU of "
        "decoding alone",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--minutes", type=float, default=240, help="total video duration")
    parser.add_argument("--height", type=int, default=720)
    parser.add_argument("--videos", type=int, default=32)
    parser.add_argument("--decoder", default="auto")
    parser.add_argument("--run-only", action="store_true", help="do not measure the two limits")
    args = parser.parse_args()
    device = select_device(args.device)
    measure_job(
        args.job, device, args.minutes, args.height, args.videos, args.decoder, not args.run_only
    )


if __name__ == "__main__":
    main()
