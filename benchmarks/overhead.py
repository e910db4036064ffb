"""The overhead of Prefect and Dask: the same job run by `extract`, by the flow, and on Dask.

one     1 tiny video and a no-op encoder: the fixed cost
many    500 of them: the cost of each video
paused  200 of them, and an encoder that sleeps so that the job takes ten minutes. Nearly all the
        CPU time is then the overhead
real    I3D on 720p videos of 30 s. Choose --videos so that it takes ten minutes
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import ROOT, get_benchmark_video, time_process
from benchmarks.scale import FAKE_ENCODER_CLI, create_tiny_videos
from vidground.extractors.runtime.devices import count_usable_cores

SUBCOMMANDS = {"extract": ["extract"], "flow": ["flow"], "dask": ["flow", "--cluster", "local"]}
VIDEO_COUNTS = {"one": 1, "many": 500, "paused": 200, "real": 100}
PAUSED_JOB_SECONDS = 600


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--jobs", nargs="+", choices=VIDEO_COUNTS, default=["one", "many"])
    parser.add_argument("--ways", nargs="+", choices=SUBCOMMANDS, default=list(SUBCOMMANDS))
    parser.add_argument("--videos", type=int)
    args = parser.parse_args()
    for job in args.jobs:
        with TemporaryDirectory() as directory:
            videos, video_count = Path(directory, "videos"), args.videos or VIDEO_COUNTS[job]
            job_options = _prepare_job(job, videos, video_count)
            for mode in args.ways:
                command = [
                    *FAKE_ENCODER_CLI,
                    *SUBCOMMANDS[mode],
                    videos,
                    "--store",
                    Path(directory, mode),
                    *job_options,
                ]
                times = time_process(command, ROOT)
                print(
                    f"{job:<8}{video_count:>5} videos  {mode:<9}{times.wall_seconds:7.1f} s "
                    f"{times.cpu_seconds:7.1f} CPU s",
                    flush=True,
                )


def _prepare_job(job: str, videos: Path, video_count: int) -> list[str]:
    """Create the job's videos, and return its command-line options."""
    delay_seconds = (
        PAUSED_JOB_SECONDS * count_usable_cores() / video_count if job == "paused" else 0
    )
    os.environ["FAKE_ENCODER_DELAY_SECONDS"] = str(delay_seconds)
    if job != "real":
        create_tiny_videos(videos, video_count)
        return ["-e", "toy", "--batch-size", "1"]
    videos.mkdir()
    for index in range(video_count):
        (videos / f"v{index}.mp4").symlink_to(get_benchmark_video(30))
    return ["-e", "i3d", "--weights", "random"]


if __name__ == "__main__":
    main()
