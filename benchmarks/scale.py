"""How planning, reruns, `status`, memory and the number of files grow with the number of videos.

The videos are one second long and the encoder is a no-op, so only per-video overhead is timed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import viewer
from benchmarks.harness import ROOT, VIDGROUND

FAKE_ENCODER_CLI = [sys.executable, "-m", "tests.support.cli"]
_WRITE_VIDEO_SCRIPT = """
import pathlib, sys
from tests.support.fake_encoders import write_video
write_video(pathlib.Path(sys.argv[1]), 1)
"""
_PLAN_SCRIPT = """
import sys, tests.support.cli
from vidground.pipeline.extraction.planning import ExtractionRequest, plan_extraction
plan_extraction(ExtractionRequest.parse(videos=sys.argv[1], store=sys.argv[2], encoders="toy"))
"""


def create_tiny_videos(directory: Path, video_count: int) -> Path:
    if not directory.exists():
        # In a subprocess: this imports torch, and children inherit their parent's peak RSS.
        first_video = directory / "v0.mp4"
        subprocess.run(
            [sys.executable, "-c", _WRITE_VIDEO_SCRIPT, first_video], cwd=ROOT, check=True
        )
        for index in range(1, video_count):
            shutil.copyfile(first_video, directory / f"v{index}.mp4")
    return directory


def measure_command(title: str, *command: object) -> None:
    start_seconds = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    print(
        f"  {title:<16}{time.perf_counter() - start_seconds:7.1f} s "
        f"{usage.ru_utime + usage.ru_stime:7.1f} CPU s {usage.ru_maxrss / 1024:6.0f} MB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--keep", type=Path, help="a directory in which stores are kept and reused")
    args = parser.parse_args()
    with ExitStack() as stack:
        directory = (args.keep or Path(stack.enter_context(TemporaryDirectory()))).absolute()
        for video_count in args.videos:
            print(f"{video_count:,} videos")
            videos, store = (
                create_tiny_videos(directory / str(video_count), video_count),
                directory / f"{video_count}.zarr",
            )
            extract_command = [*FAKE_ENCODER_CLI, "extract", videos, "--store", store, "-e", "toy"]
            measure_command(
                "planning", sys.executable, "-c", _PLAN_SCRIPT, videos, directory / "absent"
            )
            if not store.exists():
                measure_command("first run", *extract_command)
            measure_command("rerun", *extract_command)
            measure_command("status", *VIDGROUND, "status", "--store", store)
            viewer.measure_viewer(store)
            paths = list(store.rglob("*"))
            file_count = sum(path.is_file() for path in paths)
            print(f"  {file_count:,} files in {len(paths) - file_count:,} directories")


if __name__ == "__main__":
    main()
