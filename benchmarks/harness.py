"""Input videos and process timing for the benchmarks."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import imageio_ffmpeg

from vidground.extractors.digests import get_cache_directory

ROOT = Path(__file__).parents[1]
VIDGROUND = [sys.executable, "-m", "vidground"]
LOOP_SECONDS = 10


def get_benchmark_video(seconds: float, height: int = 720, fps: int = 32) -> Path:
    """Return a cached H.264 video at about YouTube's bit rate: a looped, noisy pan over a photo.

    Set VIDGROUND_BENCH_VIDEO to a video's path to loop its first ten seconds instead.
    """
    source_path = os.environ.get("VIDGROUND_BENCH_VIDEO")
    source_name = Path(source_path).stem if source_path else "pan"
    directory = get_cache_directory() / "benchmarks" / source_name
    directory.mkdir(parents=True, exist_ok=True)
    loop_path = directory / f"{height}p{fps}_loop.mp4"
    path = directory / f"{height}p{fps}_{seconds:g}s.mp4"
    if not loop_path.exists():
        scale_filter = f"scale={round(height * 8 / 9) * 2}:{height},setsar=1"
        input_arguments: list[object] = ["-i", source_path, "-vf", f"fps={fps},{scale_filter}"]
        if not source_path:
            # Otherwise the JPEG's full range and color tags would propagate to the video.
            rgb_filter = "format=rgb24,setparams=range=unspecified:colorspace=unknown"
            pan_filter = f"{rgb_filter},crop=480:270:t*10:t*8,{scale_filter},noise=alls=8:allf=t"
            photograph = ROOT / "pipeline" / "videos" / "photographs" / "coffee.jpg"
            input_arguments = ["-loop", 1, "-framerate", fps, "-i", photograph, "-vf", pan_filter]
        bit_rate = round(2_500_000 * (height / 720) ** 1.5)
        codec_arguments = f"-c:v libx264 -preset veryfast -b:v {bit_rate} -pix_fmt yuv420p".split()
        run_ffmpeg(loop_path, *input_arguments, "-t", LOOP_SECONDS, "-an", *codec_arguments)
    if not path.exists():
        run_ffmpeg(
            path,
            "-stream_loop",
            -1,
            "-i",
            loop_path,
            "-frames:v",
            round(seconds * fps),
            "-c",
            "copy",
        )
    return path


def run_ffmpeg(output_path: Path, *arguments: object) -> None:
    temporary_path = output_path.with_stem("partial")
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-y", *arguments, temporary_path]
    subprocess.run(list(map(str, command)), check=True)
    temporary_path.replace(output_path)


@dataclass(frozen=True)
class ProcessTimes:
    wall_seconds: float
    cpu_seconds: float  # of the process and its children


def link_copies(videos: Sequence[Path], directory: Path) -> list[Path]:
    """Create symbolic links to `videos` in `directory`, with distinct video ids."""
    links = [directory / f"{index}{video.suffix}" for index, video in enumerate(videos)]
    for link, video in zip(links, videos, strict=True):
        link.symlink_to(video)
    return links


def time_process(command: Sequence[object], cwd: Path | None = None) -> ProcessTimes:
    return time_processes([command], cwd)


def time_processes(
    commands: Sequence[Sequence[object]],
    cwd: Path | None = None,
    environment: Mapping[str, str] | None = None,
) -> ProcessTimes:
    """Run whole processes concurrently. A process's output is printed only if it fails."""
    run = partial(subprocess.run, cwd=cwd, env=environment, capture_output=True, text=True)
    times_before, start_seconds = os.times(), time.perf_counter()
    with ThreadPoolExecutor(len(commands)) as pool:
        results = list(pool.map(run, (list(map(str, command)) for command in commands)))
    wall_seconds, times_after = time.perf_counter() - start_seconds, os.times()
    for result in results:
        if result.returncode:
            sys.exit(f"{result.args} failed:\n{result.stdout}{result.stderr}")
    return ProcessTimes(wall_seconds, sum(times_after[2:4]) - sum(times_before[2:4]))
