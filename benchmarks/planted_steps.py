"""Write synthetic features under an annotation file's real sentences and spans.

Each word has a random vector. A step's rows hold the normalized sum of its words' vectors, in
Gaussian noise of the same variance, plus slow drift and an offset for each video. The output
directory gets store.zarr, train.json and val.json, for `benchmarks.learning`.
"""

import json
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import typer
from numpy.typing import NDArray

import vidground

WIDTH = 64
DRIFT_SECONDS = 20
OFFSET_STD = 0.5  # of the drift, and of a video's offset


def embed_sentence(sentence: str) -> NDArray[np.float64]:
    seeds = [zlib.crc32(word.encode()) for word in re.findall(r"\w+", sentence.lower())]
    total = np.sum([np.random.default_rng(seed).normal(size=WIDTH) for seed in seeds or [0]], 0)
    return total / total.std()


def create_rows(queries: Sequence[vidground.Query], rng: np.random.Generator) -> NDArray:
    """One row for each second."""
    times = np.arange(math.ceil(queries[0].duration_seconds)) + 0.5
    knots = rng.normal(0, OFFSET_STD, (WIDTH, len(times) // DRIFT_SECONDS + 2))
    drift = [np.interp(times / DRIFT_SECONDS, np.arange(len(row)), row) for row in knots]
    rows = np.stack(drift, 1) + rng.normal(0, OFFSET_STD, WIDTH)
    rows += rng.normal(size=rows.shape)
    for query in queries:
        for start, end in query.spans_seconds:
            rows[(start <= times) & (times < end)] += embed_sentence(query.sentence)
    return rows.astype(np.float16)


def main(
    annotations: Path, output_directory: Path, train_count: int = 200, val_count: int = 50
) -> None:
    queries_by_video = defaultdict(list)
    for query in vidground.read_annotations(annotations).queries:
        if query.spans_seconds and query.duration_seconds:
            queries_by_video[query.video_id].append(query)
    videos, rng = (
        list(queries_by_video.items())[: train_count + val_count],
        np.random.default_rng(0),
    )
    store = output_directory / "store.zarr"
    with TemporaryDirectory() as directory:
        for video_id, queries in videos:
            np.save(Path(directory, f"{video_id}.npy"), create_rows(queries, rng))
        vidground.import_features(directory, store=store, name="planted", stride_seconds=1)
    splits = {"train.json": videos[:train_count], "val.json": videos[train_count:]}
    for name, split_videos in splits.items():
        document = {
            video_id: {
                "duration": queries[0].duration_seconds,
                "timestamps": [query.spans_seconds[0] for query in queries],
                "sentences": [query.sentence for query in queries],
            }
            for video_id, queries in split_videos
        }
        (output_directory / name).write_text(json.dumps(document), encoding="utf-8")
    paths = [output_directory / name for name in splits]
    vidground.extract([], store=store, encoders="distilbert", annotations=paths)


if __name__ == "__main__":
    typer.run(main)
