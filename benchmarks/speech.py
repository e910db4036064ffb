"""Compare `-e transcript` with transformers' speech recognition pipeline, in time and word errors.

Both get the same model, files and cores. The times include loading the model and decoding the
audio, but not the imports. vidground's also includes embedding the rows and writing the store.
"""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np
import transformers

import vidground
from vidground.extractors.registry import create_encoder
from vidground.extractors.runtime.devices import select_device
from vidground.extractors.sampling import SAMPLE_RATE
from vidground.pipeline.videos.discovery import find_videos

GREEDY = {"generate_kwargs": {"num_beams": 1}}
PIPELINE_OPTIONS: dict[str, dict[str, Any]] = {
    "greedy": GREEDY,
    "chunked": GREEDY | {"batch_size": 8, "chunk_length_s": 30, "ignore_warning": True},
    "default": {},
}


def transcribe_with_vidground(paths: Sequence[Path], model: str) -> list[str]:
    with tempfile.TemporaryDirectory() as directory:
        spec = f"transcript:model={model},subtitles=false"
        report = vidground.extract(paths, store=directory, encoders=spec, progress=False)
        assert report.ok, report.failed
        store = vidground.open_store(directory)
        return [store.read_transcript(path.stem).text for path in paths]


def transcribe_with_pipeline(paths: Sequence[Path], directory: Path, **options: Any) -> list[str]:
    device = select_device()
    dtype = "float16" if device.type == "cuda" else "float32"
    task = "automatic-speech-recognition"
    pipeline = transformers.pipeline(task, str(directory), device=device, dtype=dtype)
    results = pipeline(list(map(read_samples, paths)), return_timestamps=True, **options)
    return [result["text"] for result in results]


def read_samples(path: Path) -> np.ndarray:
    options = f"-vn -ac 1 -ar {SAMPLE_RATE} -f f32le -".split()
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-i", str(path), *options]
    return np.frombuffer(subprocess.check_output(command), np.float32).copy()


def count_word_errors(actual: Sequence[str], expected: Sequence[str]) -> int:
    """The Levenshtein distance."""
    distances = list(range(len(expected) + 1))
    for row_index, word in enumerate(actual, 1):
        diagonal, distances[0] = distances[0], row_index
        for index, expected_word in enumerate(expected, 1):
            best = min(
                diagonal + (word != expected_word), min(distances[index - 1 : index + 1]) + 1
            )
            diagonal, distances[index] = distances[index], best
    return distances[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path, help="a directory with NAME.txt beside each video")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument(
        "--pipelines", nargs="*", choices=PIPELINE_OPTIONS, default=PIPELINE_OPTIONS
    )
    parser.add_argument("--print-text", action="store_true")
    args = parser.parse_args()

    paths = [video.path for video in find_videos([args.videos])]
    encoder = create_encoder("transcript", {"model": args.model})
    encoder.get_weights_digest()  # downloads and hashes the weights once
    directory = encoder.fetch_weight_files()[0].parent
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in ("pipeline", "WhisperModel", "BertModel"):
        getattr(transformers, name)  # they are imported lazily
    normalize = transformers.WhisperTokenizer.from_pretrained(directory).normalize
    references = [normalize(path.with_suffix(".txt").read_text()).split() for path in paths]
    word_count = sum(map(len, references))
    audio_seconds = sum(len(read_samples(path)) for path in paths) / SAMPLE_RATE
    print(f"{args.model}: {len(paths)} videos, {audio_seconds:.0f} s, {word_count} words")

    systems: dict[str, Callable[[], list[str]]] = {
        "vidground": partial(transcribe_with_vidground, paths, args.model)
    }
    for name in args.pipelines:
        options = PIPELINE_OPTIONS[name]
        systems[f"pipeline, {name}"] = partial(
            transcribe_with_pipeline, paths, directory, **options
        )
    for name, transcribe in systems.items():
        start_cpu_seconds, start_seconds = sum(os.times()[:4]), time.perf_counter()
        texts = transcribe()
        wall_seconds = time.perf_counter() - start_seconds
        cpu_seconds = sum(os.times()[:4]) - start_cpu_seconds
        errors = map(count_word_errors, (normalize(text).split() for text in texts), references)
        print(
            f"{name:18} {wall_seconds:6.1f} s, {cpu_seconds:6.1f} CPU s, "
            f"word error rate {sum(errors) / word_count:.1%}",
            *(texts if args.print_text else []),
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
