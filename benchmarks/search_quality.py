"""Zero-shot recall against a baseline, on stored rows and on transformed copies of them.

    python -m benchmarks.search_quality STORE ANNOTATIONS

The copies are simulated. They remove the cues that make concatenated clips easy: hard cuts, spans
of equal length, and unrelated scenes.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from vidground.cli.console import print_table
from vidground.grounding.data.splits import group_by_video
from vidground.grounding.evaluation.metrics import Float64Array, compute_recall
from vidground.grounding.inference.span_proposals import (
    Float32Array,
    normalize_vectors,
    rank_spans,
    smooth_features,
)
from vidground.grounding.inference.zero_shot import ZeroShotRanker
from vidground.pipeline.annotations import read_annotations
from vidground.pipeline.features.image_text import get_paired_text_set
from vidground.pipeline.features.text import TextFeatureProvider
from vidground.storage.store import open_store


@dataclass(frozen=True)
class EvaluationVideo:
    rows: Float32Array  # (T, D) unit vectors
    edges: Float64Array  # (T + 1,) seconds
    sentences: Float32Array  # (Q, 2, D): the text tower's output, and search's query vector
    true_spans: Float64Array  # (Q, 2) seconds


def load_videos(location: str, annotations: str) -> list[EvaluationVideo]:
    store, queries = open_store(location), read_annotations(annotations).queries
    ranker = ZeroShotRanker(store)
    video_set = ranker.feature_set
    texts = [query.sentence for query in queries]
    text_features = TextFeatureProvider(store, get_paired_text_set(video_set)).get_features(texts)
    ranker.prepare_sentences(texts)
    vectors_by_sentence = {
        text: [normalize_vectors(features.pooled), ranker.get_query_vector(text).numpy()]
        for text, features in zip(texts, text_features, strict=True)
    }
    videos = []
    for video_id, members in group_by_video(queries).items():
        rows = store.read(video_set, video_id)
        sentences = np.array([vectors_by_sentence[query.sentence] for query in members])
        true_spans = np.array([query.spans_seconds[0] for query in members])
        videos.append(
            EvaluationVideo(
                normalize_vectors(rows.features),
                np.append(0, rows.spans_seconds[:, 1]),
                sentences,
                true_spans,
            )
        )
    return videos


def cross_fade_rows(videos: list[EvaluationVideo]) -> Iterator[EvaluationVideo]:
    for video in videos:
        padded = np.pad(video.rows, ((1, 1), (0, 0)), "edge")
        yield replace(video, rows=normalize_vectors(padded[:-2] + padded[1:-1] + padded[2:]))


def stretch_spans(videos: list[EvaluationVideo]) -> Iterator[EvaluationVideo]:
    """Stretch each span by a random factor from 1 to 12, interpolating rows linearly."""
    rng = np.random.default_rng(0)
    for video in videos:
        original_times = np.unique(np.append(video.true_spans, video.edges[[0, -1]]))
        stretched_times = np.append(
            0, np.cumsum(np.diff(original_times) * 12 ** rng.random(len(original_times) - 1))
        )
        edges = np.arange(np.ceil(stretched_times[-1]) + 1)
        centers = (video.edges[:-1] + video.edges[1:]) / 2
        positions = np.interp(
            np.interp(edges[:-1] + 0.5, stretched_times, original_times),
            centers,
            range(len(centers)),
        )
        lower_indices, fractions = (
            positions.astype(int),
            (positions % 1)[:, None].astype(np.float32),
        )
        rows = (1 - fractions) * video.rows[lower_indices] + fractions * video.rows[
            np.ceil(positions).astype(int)
        ]
        yield EvaluationVideo(
            normalize_vectors(rows),
            edges,
            video.sentences,
            np.interp(video.true_spans, original_times, stretched_times),
        )


def add_static_background(videos: list[EvaluationVideo]) -> Iterator[EvaluationVideo]:
    """Simulate a fixed camera: two thirds of every row is a constant background, plus noise."""
    rng, pool = np.random.default_rng(0), np.concatenate([video.rows for video in videos])
    for video in cross_fade_rows(videos):
        noise = 0.3 * pool[rng.integers(len(pool), size=len(video.rows))]
        yield replace(video, rows=normalize_vectors(video.rows + 2 * rng.choice(pool) + noise))


def concatenate_videos(videos: list[EvaluationVideo]) -> Iterator[EvaluationVideo]:
    """Concatenate the videos in groups of five."""
    for offset in range(0, len(videos), 5):
        members = videos[offset : offset + 5]
        starts = np.cumsum([0, *(video.edges[-1] for video in members)])
        parts = list(zip(members, starts, strict=False))
        yield EvaluationVideo(
            np.concatenate([video.rows for video in members]),
            np.concatenate([[0], *(video.edges[1:] + start for video, start in parts)]),
            np.concatenate([video.sentences for video in members]),
            np.concatenate([video.true_spans + start for video, start in parts]),
        )


def crop_around_spans(videos: list[EvaluationVideo]) -> Iterator[EvaluationVideo]:
    """Yield a video per span, with a margin of a quarter of the span's length on each side."""
    for video in videos:
        for sentence, (start, end) in zip(video.sentences, video.true_spans, strict=True):
            margin = (end - start) / 4
            start_index = max(0, int(video.edges.searchsorted(start - margin, "right")) - 1)
            stop_index = int(video.edges.searchsorted(end + margin))
            rows, edges = (
                video.rows[start_index:stop_index],
                video.edges[start_index : stop_index + 1],
            )
            yield EvaluationVideo(rows, edges, sentence[None], np.array([[start, end]]))


TRANSFORMS: dict[str, Callable[[list[EvaluationVideo]], Iterator[EvaluationVideo]]] = {
    "as stored": iter,
    "cross-faded": cross_fade_rows,
    "stretched": stretch_spans,
    "static background": add_static_background,
    "concatenated": concatenate_videos,
    "cropped": crop_around_spans,
}


def predict_spans(video: EvaluationVideo) -> list[Float64Array]:
    rows, spans = smooth_features(video.rows), np.stack([video.edges[:-1], video.edges[1:]], axis=1)
    return [rank_spans(rows, row, spans, 5).spans_seconds for row in video.sentences[:, 1] @ rows.T]


def predict_baseline_spans(video: EvaluationVideo) -> list[Float64Array]:
    """Return the span that maximizes the sum of median-centered cosines over sqrt(length)."""
    starts, stops = np.triu_indices(len(video.edges), 1)
    spans = []
    for cosines in video.sentences[:, 0] @ video.rows.T:
        cumulative_sums = np.append(0, np.cumsum(cosines - np.median(cosines), dtype=np.float64))
        best_index = (
            (cumulative_sums[stops] - cumulative_sums[starts]) / np.sqrt(stops - starts)
        ).argmax()
        spans.append(video.edges[[starts[best_index], stops[best_index]]])
    return spans


def evaluate_predictor(
    videos: list[EvaluationVideo], predictor: Callable[[EvaluationVideo], list[Float64Array]]
) -> dict[str, float]:
    predicted = [spans for video in videos for spans in predictor(video)]
    return compute_recall(predicted, [span for video in videos for span in video.true_spans])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("annotations")
    args = parser.parse_args()
    videos, table = load_videos(args.store, args.annotations), []
    for name, transform in TRANSFORMS.items():
        transformed = list(transform(videos))
        scores = [
            evaluate_predictor(transformed, predictor)
            for predictor in (predict_spans, predict_baseline_spans)
        ]
        table.append([name, *(f"{s[key]:.1f}" for s in scores for key in ("R1@0.5", "R1@0.7"))])
    print_table(["Rows", "R1@0.5", "R1@0.7", "Baseline R1@0.5", "Baseline R1@0.7"], table)


if __name__ == "__main__":
    main()
