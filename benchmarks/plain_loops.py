"""`vidground extract` processes against baseline loops, on the same frames and untrained weights.

A baseline loop reads with OpenCV, resizes the frames that it needs with PIL, and runs the eager
float32 network on every core, one window at a time.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import ROOT, VIDGROUND, get_benchmark_video, time_process

NETWORKS = ["i3d", "c3d", "tsm", "ade20k"]


def run_baseline(name: str, video: str, output_path: str) -> None:
    import cv2
    import numpy as np
    import torch
    from PIL import Image

    from vidground.extractors.base import VideoEncoder
    from vidground.extractors.registry import create_encoder
    from vidground.pipeline.decoding.timeline import FrameTimes, WindowAssembler, assign_samples

    encoder = create_encoder(name, {"weights": "random"})
    assert isinstance(encoder, VideoEncoder)
    network, resize, window = encoder.load_network(), encoder.get_resize(), encoder.get_window()
    assembler = WindowAssembler[np.ndarray](window)
    capture = cv2.VideoCapture(video)
    fps, frame_count = capture.get(cv2.CAP_PROP_FPS), int(capture.get(cv2.CAP_PROP_FRAME_COUNT))

    def resize_frame() -> np.ndarray:
        rgb = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
        height, width = resize.get_scaled_size(*rgb.shape[:2])
        image = Image.fromarray(rgb).resize((width, height), Image.Resampling.BILINEAR)
        crop_height, crop_width = resize.crop or (height, width)
        top, left = (height - crop_height) // 2, (width - crop_width) // 2
        return np.asarray(image.crop((left, top, left + crop_width, top + crop_height)))

    rows = []
    with torch.inference_mode():
        for index in range(frame_count):
            _, bgr = capture.read()
            starts, ends = np.array([[index / fps if index else -np.inf], [(index + 1) / fps]])
            samples = assign_samples(window, FrameTimes(starts, ends, index == frame_count - 1))
            for _, frames in assembler.add_samples(samples, [resize_frame()] if samples else []):
                rows.append(network(torch.from_numpy(np.stack(frames))[None]).flatten().numpy())
    np.save(output_path, np.stack(rows))


def measure_baseline(name: str, video: Path) -> float:
    code = "import sys, benchmarks.plain_loops as loops; loops.run_baseline(*sys.argv[1:])"
    with TemporaryDirectory() as directory:
        command = [sys.executable, "-c", code, name, video, Path(directory, "rows.npy")]
        return time_process(command, cwd=ROOT).wall_seconds


def measure_extraction(names: Sequence[str], video: Path, precision: str) -> float:
    with TemporaryDirectory() as directory:
        command = [*VIDGROUND, "extract", video, "--store", Path(directory, "store")]
        command += ["--weights", "random", "--device", "cpu", "--precision", precision]
        return time_process([*command, *(f"-e{name}" for name in names)]).wall_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--encoders", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--precision", nargs="+", default=["auto"])
    args = parser.parse_args()
    video = get_benchmark_video(args.seconds)
    seconds_by_encoder = {name: measure_baseline(name, video) for name in args.encoders}
    for names in dict.fromkeys(
        [*((name,) for name in seconds_by_encoder), tuple(seconds_by_encoder)]
    ):
        baseline_seconds = sum(seconds_by_encoder[name] for name in names)
        for precision in args.precision:
            seconds = measure_extraction(names, video, precision)
            print(
                f"{' + '.join(names)} on {args.seconds:g} s of 720p, precision {precision}: "
                f"{seconds:.1f} s against {baseline_seconds:.1f} s, "
                f"{baseline_seconds / seconds:.2f}x"
            )


if __name__ == "__main__":
    main()
