"""`GroundingDataset` beside the loader of line/lighthouse, on the same features.

`python -m benchmarks.loader LIGHTHOUSE_CHECKOUT` uses random features with the shapes of
Lighthouse's QVHighlights and Charades-STA. `--store` and `--annotations` use real ones instead.
Lighthouse reads uncompressed float32 .npz files from the page cache, without labels or position
features. It also L2-normalizes each row, which cannot be turned off.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import typer
from torch.utils.data import DataLoader

from vidground import Annotations, GroundingDataset, Query, collate_batch, read_annotations
from vidground.storage.records import FeatureSet, TextFeatures
from vidground.storage.store import Store, open_store

BATCH_SIZE = 32
STRIDE_SECONDS = 2
VIDEO_WIDTHS = {"slowfast": 2304, "clip": 512}
TEXT_WIDTH = 512


@dataclass(frozen=True)
class Workload:
    video_count: int
    query_count: int
    row_count: int


WORKLOADS = {"QVHighlights": Workload(192, 192, 75), "Charades-STA": Workload(192, 448, 15)}


def write_random_features(store: Store, workload: Workload) -> Annotations:
    rng, seconds = np.random.default_rng(0), workload.row_count * STRIDE_SECONDS
    for name, width in VIDEO_WIDTHS.items():
        store.add_feature_set(video_set := FeatureSet(name, "video", stride_seconds=STRIDE_SECONDS))
        rows = rng.standard_normal((workload.row_count, width), np.float32)
        for index in range(workload.video_count):
            store.write(video_set, f"v{index}", rows, duration_seconds=seconds)
    queries = [
        Query(str(index), f"v{index % workload.video_count}", f"q{index}", ((2, 10),), seconds)
        for index in range(workload.query_count)
    ]
    tokens = {q.sentence: rng.standard_normal((rng.integers(8, 20), TEXT_WIDTH)) for q in queries}
    store.add_feature_set(text_set := FeatureSet("text", "text"))
    store.write_text(text_set, {text: TextFeatures(x, x[-1]) for text, x in tokens.items()})
    return Annotations(tuple(queries))


def write_lighthouse_files(dataset: GroundingDataset, store: Store, directory: Path) -> None:
    for feature_set in dataset.video_sets:
        (directory / feature_set.id).mkdir()
        for video_id in {query.video_id for query in dataset.queries}:
            features = store.read(feature_set, video_id).features
            np.savez(directory / feature_set.id / f"{video_id}.npz", features=features)
    lines = []
    for index, query in enumerate(dataset.queries):
        np.savez(directory / f"qid{index}.npz", last_hidden_state=dataset[index].token_features)
        lines.append(json.dumps({"qid": index, "query": query.sentence, "vid": query.video_id}))
    (directory / "queries.jsonl").write_text("\n".join(lines))


def read_clocks() -> np.ndarray:
    """Wall-clock seconds, and the CPU seconds of this process and its finished workers."""
    times = os.times()
    cpu_seconds = time.process_time() + times.children_user + times.children_system
    return np.array([time.perf_counter(), cpu_seconds])


def time_loader(
    create_dataset: Callable[[], Any], collate: Callable[..., Any], workers: int, epochs: int
) -> np.ndarray:
    """Milliseconds per item, (2, 2): for construction and for an epoch, by each clock."""
    start = read_clocks()
    dataset = create_dataset()
    constructed = read_clocks()
    context = "fork" if workers else None  # the CPU time of a fork server's children is not counted
    options = {"collate_fn": collate, "num_workers": workers, "multiprocessing_context": context}
    for _ in range(epochs):
        for _ in DataLoader(dataset, BATCH_SIZE, shuffle=True, **options):
            pass
    seconds = np.stack([constructed - start, (read_clocks() - constructed) / epochs])
    return 1000 * seconds / len(dataset)


def compare_loaders(name: str, store: Store, annotations: Annotations, epochs: int) -> None:
    from training.dataset import StartEndDataset, start_end_collate

    video_sets = [s for s in store.feature_sets() if s.kind == "video"]
    create_dataset = partial(GroundingDataset, store, annotations, video_sets)
    dataset = create_dataset()
    start_seconds = time.process_time()
    for index in range(len(dataset)):
        dataset[index]
    item_milliseconds = 1000 * (time.process_time() - start_seconds) / len(dataset)
    print(f"\n{name}: {len(dataset)} queries, {item_milliseconds:.3f} ms to get a cached item")
    print("| Loader | Workers | Setup, ms/item | Epoch, ms/item | The same in CPU time |")
    with TemporaryDirectory() as directory:
        write_lighthouse_files(dataset, store, Path(directory))
        create_peer = partial(
            StartEndDataset,
            *("charades", None, f"{directory}/queries.jsonl"),
            *([f"{directory}/{s.id}" for s in video_sets], None, directory),
            max_q_l=-1,
            max_v_l=-1,
            load_labels=False,
        )
        loaders = {
            "Lighthouse": (create_peer, start_end_collate),
            "vidground": (create_dataset, collate_batch),
            "vidground, no cache": (partial(create_dataset, cache_gigabytes=0), collate_batch),
        }
        for workers in (0, 2):
            for label, loader in loaders.items():
                setup, epoch = time_loader(*loader, workers, epochs)
                print(
                    f"| {label} | {workers} | {setup[0]:.2f} | {epoch[0]:.2f} "
                    f"| {setup[1]:.2f}, {epoch[1]:.2f} |"
                )


def main(
    lighthouse: Path,
    store: str | None = None,
    annotations: Path | None = None,
    max_queries: int = 320,
    epochs: int = 2,
) -> None:
    sys.path.append(str(lighthouse))
    if store and annotations:
        all_annotations = read_annotations(annotations)
        selected = replace(all_annotations, queries=all_annotations.queries[:max_queries])
        compare_loaders(store, open_store(store), selected, epochs)
        return
    for name, workload in WORKLOADS.items():
        with TemporaryDirectory() as directory:
            random_store = open_store(directory, create=True)
            compare_loaders(
                name, random_store, write_random_features(random_store, workload), epochs
            )


if __name__ == "__main__":
    typer.run(main)
