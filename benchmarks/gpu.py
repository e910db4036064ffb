"""Check every encoder and the trainer on a GPU against the CPU, then measure throughput.

It needs no network access, Prefect or Dask. Video encoders have untrained weights. A text encoder
whose weights are not in the cache is checked on a tiny model, and not timed.
"""

import argparse
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import vidground
from benchmarks import dptmo, peer, throughput
from benchmarks.harness import get_benchmark_video
from tests.support.synthetic_dataset import SENTENCES, create_synthetic_dataset
from tests.support.tiny_models import compute_min_cosine, save_model
from vidground.extractors.base import VideoEncoder
from vidground.extractors.registry import create_encoder, get_encoder_types
from vidground.extractors.runtime.devices import count_usable_cores, select_device
from vidground.extractors.runtime.runner import MIN_COSINE, Runner
from vidground.grounding.models.presets import MODELS
from vidground.pipeline.decoding.frames import Geometry
from vidground.pipeline.decoding.timeline import get_sample_times

CPU = torch.device("cpu")
# verb-object runs on the CPU everywhere, unless it is configured to use bert.
# benchmarks.speech covers the speech encoders.
ENCODER_NAMES = [
    name for name in get_encoder_types() if name not in ("verb-object", "whisper", "transcript")
]
MEASUREMENTS = ["trainer", "throughput", "peer"]


def format_check(name: str, precision: str, actual: np.ndarray, expected: np.ndarray) -> str:
    min_cosine = compute_min_cosine(actual, expected)
    suffix = "" if min_cosine >= MIN_COSINE else " WRONG"
    return f"{name}, {precision}: cosine {min_cosine:.5f}{suffix}"


def check_video_encoder(name: str, device: torch.device) -> str:
    """Compare an extraction's first row with the eager network's output on PyAV's RGB frames."""
    encoder, path = create_encoder(name, {"weights": "random"}), get_benchmark_video(2)
    assert isinstance(encoder, VideoEncoder)
    frames = vidground.sample_frames(path, get_sample_times(encoder.get_window(), 0).tolist())
    geometry = Geometry(*frames.shape[1:3])
    window = np.stack([geometry.transform_frame(frame, encoder.get_resize()) for frame in frames])
    with torch.inference_mode():
        expected = encoder.load_network()(torch.from_numpy(window)[None]).flatten(0, -2)[0].numpy()
    with TemporaryDirectory() as directory:
        vidground.extract(
            path,
            store=directory,
            encoders=name,
            weights="random",
            device=str(device),
            workers=1,
            progress=False,
        )
        store = vidground.open_store(directory)
        precision = store.entry(name, path.stem).provenance["precision"]
        return format_check(name, precision, store.read(name, path.stem).features[0], expected)


def check_text_encoder(name: str, device: torch.device) -> str:
    encoder = create_encoder(name, {})
    with TemporaryDirectory() as directory:
        if is_tiny := not encoder.has_local_weights():
            kind = "clip" if name in ("siglip-text", "hf-clip-text") else "bert"
            save_model(kind, Path(directory))
            encoder = create_encoder(name, {"weights": directory})
        runner = Runner(encoder, device)
        actual, expected = (
            np.stack([pooled for _, pooled in text_runner.encode_sentences(SENTENCES)])
            for text_runner in (runner, Runner(encoder, CPU, "float32"))
        )
    line = format_check(name, runner.implementation.precision, actual, expected)
    if is_tiny:
        return f"{line}, on a tiny model"
    start_seconds = time.perf_counter()
    sentence_count = len(runner.encode_sentences(SENTENCES * 80))
    return f"{line}; {sentence_count / (time.perf_counter() - start_seconds):.0f} sentences/s"


def check_trainer(device: torch.device) -> None:
    with TemporaryDirectory() as directory:
        dataset = create_synthetic_dataset(Path(directory))
        for model in MODELS:
            report = dataset.train(model, Path(directory, model), device=str(device))
            print(f"{model}: trained an epoch on synthetic rows, mIoU {report.scores['mIoU']:.1f}")
    print(dptmo.check_mixed_precision(device))
    print(dptmo.measure_inference(device, repeats=5))
    print(dptmo.measure_training(device, video_count=8 if device.type == "cuda" else 1, repeats=5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"encoder names or {MEASUREMENTS}; all by default")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--minutes", type=float, default=240, help="video duration per run")
    parser.add_argument("--peer", type=Path, help="a checkout of video_features")
    args = parser.parse_args()
    device, parts = select_device(args.device), args.parts or [*ENCODER_NAMES, *MEASUREMENTS]
    lines = []
    for name in (part for part in parts if part not in MEASUREMENTS):
        check = (
            check_text_encoder if get_encoder_types()[name].kind == "text" else check_video_encoder
        )
        lines.append(check(name, device))
        print(lines[-1], flush=True)
    if "trainer" in parts:
        check_trainer(device)
    if "throughput" in parts:
        for height in (720, 1080):
            throughput.measure_job("youmakeup", device, args.minutes, height)
        throughput.measure_job("youmakeup", device, args.minutes, video_count=1)
        throughput.measure_job("i3d", device, args.minutes)
    if "peer" in parts and args.peer:
        core_count = count_usable_cores()
        peer.measure_peer(args.peer, [get_benchmark_video(120)], str(device), process_count=1)
        peer.measure_peer(
            args.peer, [get_benchmark_video(120)] * core_count, str(device), core_count
        )
    sys.exit(any("WRONG" in line for line in lines))


if __name__ == "__main__":
    main()
