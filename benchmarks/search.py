"""Query latency over 420 hours of simulated rows.

    python -m benchmarks.search [--store DIR] [--transcripts]
    python -m benchmarks.search [--store DIR] --run RUN [--source STORE]

The store takes 2.3 GB. It is temporary unless --store is given; that store is populated only once.
Its rows are simulated siglip rows or, with --source, cropped copies of that store's videos in the
sets that RUN reads. Every timed sentence is new, so its time includes the real text encoder.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from vidground.cli.console import print_stdout, print_table
from vidground.extractors.registry import parse_encoder
from vidground.grounding.inference.grounder import Run, load_run
from vidground.grounding.inference.span_proposals import normalize_vectors
from vidground.grounding.search.searcher import Search
from vidground.pipeline.features.feature_sets import create_feature_set
from vidground.pipeline.videos.sample_dataset import SENTENCES
from vidground.storage.records import FeatureSet, get_row_count
from vidground.storage.store import Store, open_store
from vidground.storage.transcripts import Cue, Transcript

CUE_SECONDS = 4
SECONDS_BY_VIDEO = {f"video{n:04}": 540 for n in range(2760)} | {"1 hour": 3600, "5 hours": 18000}


def write_simulated_features(store: Store) -> None:
    """Write scenes of about 20 rows, each the sum of a common vector, a scene vector and noise."""
    encoder = parse_encoder("siglip")
    feature_set, rng = create_feature_set(encoder), np.random.default_rng(0)
    store.add_feature_set(feature_set)
    vector_pool = rng.standard_normal((50_000, encoder.get_feature_width()), dtype=np.float32)
    for video_id, row_count in SECONDS_BY_VIDEO.items():
        if not store.has_entry(feature_set, video_id, None):
            scenes = rng.integers(len(vector_pool) - row_count) + np.cumsum(
                rng.random(row_count) < 1 / 20
            )
            features = (
                vector_pool[0]
                + vector_pool[scenes]
                + 0.4 * vector_pool[rng.integers(len(vector_pool), size=row_count)]
            )
            store.write(feature_set, video_id, features, duration_seconds=row_count)


def write_simulated_transcripts(store: Store) -> None:
    """Write a cue of ten random words and a random embedding every CUE_SECONDS."""
    feature_set, rng = create_feature_set(parse_encoder("transcript")), np.random.default_rng(0)
    store.add_feature_set(feature_set)
    vector_pool = normalize_vectors(rng.standard_normal((50_000, 384), dtype=np.float32))
    words = np.array(" ".join(SENTENCES.values()).split())
    for video_id, row_count in SECONDS_BY_VIDEO.items():
        if not store.has_entry(feature_set, video_id, None):
            cues = tuple(
                Cue(index * CUE_SECONDS, (index + 1) * CUE_SECONDS, " ".join(cue_words))
                for index, cue_words in enumerate(rng.choice(words, (row_count // CUE_SECONDS, 10)))
            )
            rows = vector_pool[rng.integers(len(vector_pool), size=len(cues))].repeat(
                CUE_SECONDS, 0
            )
            transcript = Transcript(cues, "sidecar")
            store.write(
                feature_set, video_id, rows, duration_seconds=row_count, transcript=transcript
            )


def write_cropped_copies(store: Store, source: Store, sets: Sequence[FeatureSet]) -> None:
    """Fill SECONDS_BY_VIDEO from the concatenated videos of `source`, each from a random offset."""
    video_ids = source.video_ids(sets[0])
    for feature_set in sets:
        store.add_feature_set(feature_set)
        if len(store.video_ids(feature_set)) == len(SECONDS_BY_VIDEO):
            continue
        rows = np.concatenate([source.read(feature_set, id_).features for id_ in video_ids])
        stride_seconds = source.entry(feature_set, video_ids[0]).stride_seconds
        rng = np.random.default_rng(0)
        for video_id, seconds in SECONDS_BY_VIDEO.items():
            indices = int(rng.random() * len(rows)) + np.arange(
                get_row_count(seconds, stride_seconds)
            )
            times = {"duration_seconds": seconds, "stride_seconds": stride_seconds}
            store.write(feature_set, video_id, rows.take(indices, 0, mode="wrap"), **times)


def time_call(function: Callable[[], object]) -> tuple[float, float]:
    """Return the wall and CPU seconds."""
    start_seconds, start_cpu_seconds = time.perf_counter(), time.process_time()
    function()
    return time.perf_counter() - start_seconds, time.process_time() - start_cpu_seconds


def format_times(times: tuple[float, float]) -> str:
    return "{:.2f} ({:.2f} CPU)".format(*times)


def measure_search(store: Store, run: Run | None) -> None:
    sentences = (run and run.training_sentences[::40][:9]) or list(SENTENCES.values())
    search = Search(store.location, run=run)
    print_stdout(
        f"Loading: {format_times(time_call(partial(search.find, 'a dog', 'video0000')))} s"
    )
    loaded_bytes = psutil.Process().memory_info().rss
    print_stdout(f"Updating the index: {format_times(time_call(partial(search.find, 'a dog')))} s")
    search = None  # a new Search has nothing of the index in memory
    search, table = Search(store.location, run=run), []
    search.find("a dog", "video0000")
    scopes = {"9 minutes": "video0001", "1 hour": "1 hour", "5 hours": "5 hours", "420 hours": None}
    for scope, video in scopes.items():
        first, *later = (
            time_call(partial(search.find, sentence + "." * (len(table) + 1), video))
            for sentence in sentences
        )
        table.append([scope, *map(format_times, (first, statistics.median_low(later), max(later)))])
    print_table(["Scope", "First (s)", "Later, median (s)", "Slowest (s)"], table)
    memory_bytes = psutil.Process().memory_info().rss
    print_stdout(
        f"Memory: {loaded_bytes / 1e9:.2f} GB loaded, {memory_bytes / 1e9:.2f} GB at the end"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store")
    parser.add_argument("--run")
    parser.add_argument("--source")
    parser.add_argument("--transcripts", action="store_true")
    args = parser.parse_args()
    run = load_run(args.run) if args.run else None
    with TemporaryDirectory() as directory:
        store = open_store(args.store or directory, create=True)
        if run and args.source:
            write_cropped_copies(store, open_store(args.source), run.video_sets)
        else:
            write_simulated_features(store)
        if args.transcripts:
            write_simulated_transcripts(store)
        measure_search(store, run)


if __name__ == "__main__":
    main()
