"""Host CPU time with the networks removed, which is what limits a GPU.

vidground's time includes the probe, the decoder process and its client, up to the point at which
frames are copied to a device. The peer's time is its own I3D loop without the call to the network.
"""

import argparse
import sys
import time
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import psutil

from benchmarks.harness import get_benchmark_video
from benchmarks.throughput import JOBS
from vidground.extractors.base import VideoEncoder
from vidground.pipeline.decoding.backends.base import DecodeRequest
from vidground.pipeline.decoding.timeline import assign_samples
from vidground.pipeline.decoding.worker.client import DecoderProcess
from vidground.pipeline.decoding.worker.messages import FrameBatch
from vidground.pipeline.recipes import select_encoders

FPS = 32


def measure_decoder_process(video: Path, job: str, backend: str) -> float:
    recipe, specs = JOBS[job]
    encoders = select_encoders(specs, recipe)
    windows = tuple(e.get_window() for e in encoders if isinstance(e, VideoEncoder))
    with closing(DecoderProcess(60)) as process:
        child = psutil.Process(process.start().pid)

        def decode_and_get_cpu_seconds(path: Path) -> float:
            probe = process.probe_video(path, None)
            for event in process.decode(DecodeRequest(path, None, probe, backend, windows, True)):
                if isinstance(event, FrameBatch):
                    for window in windows:
                        assign_samples(window, event.times)
            return time.process_time() + sum(child.cpu_times()[:2])

        warm_up_seconds = decode_and_get_cpu_seconds(get_benchmark_video(4))
        return decode_and_get_cpu_seconds(video) - warm_up_seconds


def measure_bare_decoding(video: Path) -> float:
    start_seconds = time.process_time()
    with av.open(str(video)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for _ in container.decode(video=0):
            pass
    return time.process_time() - start_seconds


def measure_peer(video: Path, checkout: Path) -> float:
    sys.path.insert(0, str(checkout))
    import torch
    from models.i3d.extract_i3d import ExtractI3D

    class WithoutNetwork(ExtractI3D):
        def load_model(self) -> dict[str, object]:
            return {}

        def run_on_a_stack(self, rgb_stack: list[torch.Tensor], *_: object) -> object:
            torch.cat(rgb_stack)
            return {"rgb": torch.zeros(1, 1)}

    torch.set_num_threads(1)  # idle threads would spin and inflate its CPU time
    unused_options = [
        "on_extraction",
        "tmp_path",
        "output_path",
        "keep_tmp_files",
        "extraction_fps",
    ]
    settings = dict.fromkeys([*unused_options, "show_pred", "flow_type"])
    sizes = {"stack_size": 16, "step_size": 16}
    extractor = WithoutNetwork(
        SimpleNamespace(feature_type="i3d", device="cpu", streams="rgb", **sizes, **settings)
    )
    start_seconds = time.process_time()
    extractor.extract(str(video))
    return time.process_time() - start_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="a checkout of video_features")
    parser.add_argument("--seconds", type=float, default=30, help="video duration")
    parser.add_argument("--heights", type=int, nargs="+", default=[720, 1080], help="in pixels")
    parser.add_argument("--repeats", type=int, default=3, help="the median is printed")
    args = parser.parse_args()
    for height in args.heights:
        video = get_benchmark_video(args.seconds, height, FPS)
        measurements = {"decoding alone": partial(measure_bare_decoding, video)}
        for job, backend in product(JOBS, ("pyav", "decord")):
            measurements[f"{job} through {backend}"] = partial(
                measure_decoder_process, video, job, backend
            )
        if args.peer:
            measurements["video_features"] = partial(measure_peer, video, args.peer)
        rounds = [[measure() for measure in measurements.values()] for _ in range(args.repeats)]
        cpu_seconds = dict(zip(measurements, np.median(rounds, axis=0), strict=True))
        for name, seconds in cpu_seconds.items():
            print(
                f"{height}p, {name}: {1000 * seconds / args.seconds:.0f} ms per second of video, "
                f"{seconds / cpu_seconds['decoding alone']:.2f} times decoding alone"
            )


if __name__ == "__main__":
    main()
