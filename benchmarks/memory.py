"""Peak memory of a run, decoder included, as a function of video duration."""

import argparse
import time
from contextlib import suppress
from subprocess import DEVNULL
from tempfile import TemporaryDirectory

import psutil

from benchmarks import viewer
from benchmarks.harness import VIDGROUND, get_benchmark_video


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, nargs="+", default=[6, 60])
    parser.add_argument("--encoder", default="i3d:weights=random")
    parser.add_argument("--height", type=int, default=1080)
    parser.add_argument("--decoder", default="auto")
    args = parser.parse_args()
    for minutes in args.minutes:
        video = get_benchmark_video(minutes * 60, args.height, fps=25)
        with TemporaryDirectory() as store:
            command = [*VIDGROUND, "extract", video, "--store", store, "-e", args.encoder]
            command += ["--decoder", args.decoder]
            start_seconds, peak_bytes = time.perf_counter(), 0
            process = psutil.Popen(list(map(str, command)), stdout=DEVNULL, stderr=DEVNULL)
            while process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    rss_bytes = sum(
                        member.memory_info().rss for member in [process, *process.children()]
                    )
                    peak_bytes = max(peak_bytes, rss_bytes)
                time.sleep(0.05)
            if process.returncode:
                raise SystemExit(f"{command} failed")
            seconds = time.perf_counter() - start_seconds
            title = f"{minutes:g} min of {args.height}p"
            print(f"{title}: peak {peak_bytes / 1e6:.0f} MB, {seconds:.0f} s", flush=True)
            viewer.measure_viewer(store)


if __name__ == "__main__":
    main()
