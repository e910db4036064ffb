"""I3D as a whole process, compared with v-iashin/video_features on the same frames.

Both use untrained weights, which take the same time as trained ones. The checkout is not
modified: a copy of it runs, with the weights at the path that it expects.
"""

import argparse
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import (
    VIDGROUND,
    get_benchmark_video,
    link_copies,
    time_process,
    time_processes,
)

WEIGHTS_PATH = "models/i3d/checkpoints/i3d_rgb.pt"
SAVE_WEIGHTS = f"""
import torch
from models.i3d.i3d_src.i3d_net import I3D
torch.manual_seed(0)
torch.save(I3D(num_classes=400, modality="rgb").state_dict(), "{WEIGHTS_PATH}")
"""
PEER_SETTINGS = "feature_type=i3d streams=rgb stack_size=16 step_size=16 on_extraction=save_numpy"


def measure_peer(checkout: Path, videos: Sequence[Path], device: str, process_count: int) -> float:
    """Return wall seconds. If `process_count` > 1, each process gets a shard and one thread."""
    with TemporaryDirectory() as directory:
        checkout_copy, paths = Path(directory, "peer"), link_copies(videos, Path(directory))
        shutil.copytree(
            checkout, checkout_copy, ignore=shutil.ignore_patterns(".git", "checkpoints")
        )
        (checkout_copy / WEIGHTS_PATH).parent.mkdir()
        time_process([sys.executable, "-c", SAVE_WEIGHTS], checkout_copy)
        command = [sys.executable, "main.py", *PEER_SETTINGS.split(), f"device={device}"]
        shards = (",".join(map(str, paths[i::process_count])) for i in range(process_count))
        environment = os.environ | ({"OMP_NUM_THREADS": "1"} if process_count > 1 else {})
        commands = [[*command, f"video_paths=[{shard}]"] for shard in shards]
        seconds = time_processes(commands, checkout_copy, environment).wall_seconds
    title = f"I3D on {len(videos)} x {videos[0].name}"
    print(f"{title}, video_features in {process_count} processes: {seconds:.1f} s", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="a checkout of video_features")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--videos", type=int, default=1)
    parser.add_argument("--height", type=int, default=720)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--processes", type=int, default=1, help="video_features processes")
    parser.add_argument("--precision", nargs="+", default=["auto", "float32"])
    args = parser.parse_args()
    videos = [get_benchmark_video(args.seconds, args.height)] * args.videos
    peer_seconds = args.peer and measure_peer(args.peer, videos, args.device, args.processes)
    for precision in args.precision:
        with TemporaryDirectory() as directory:
            command = [*VIDGROUND, "extract", *link_copies(videos, Path(directory))]
            command += ["--precision", precision, "--device", args.device, "--weights", "random"]
            command += ["-e", "i3d:fps=32,stride=0.5", "--store", Path(directory, "store")]
            seconds = time_process(command).wall_seconds
        ratio = f", {peer_seconds / seconds:.2f}x" if peer_seconds else ""
        title = f"I3D on {len(videos)} x {videos[0].name}, precision {precision}"
        print(f"{title}: {seconds:.1f} s{ratio}")


if __name__ == "__main__":
    main()
