"""A run's accuracy across videos, and as `segment` with and without a known order.

    python -m benchmarks.search_accuracy STORE RUN TRAIN_ANNOTATIONS ANNOTATIONS

Only the videos of ANNOTATIONS are searched. TRAIN_ANNOTATIONS gives the estimated order of steps,
and the labels for segmenting without steps.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from vidground.cli.console import print_stdout, print_table
from vidground.grounding.data.splits import group_by_video
from vidground.grounding.evaluation.metrics import compute_iou, compute_recall
from vidground.grounding.inference.grounder import Grounder, load_run
from vidground.grounding.search.searcher import Search
from vidground.pipeline.annotations import Query, read_annotations

MIN_IOU = 0.5
RECALL_KEYS = ("R1@0.3", "R1@0.5", "R1@0.7", "mIoU")

Videos = Mapping[str, Sequence[Query]]


def is_hit(span: Sequence[float], queries: Sequence[Query], sentence: str) -> bool:
    true_spans = [s for query in queries if query.sentence == sentence for s in query.spans_seconds]
    return bool(true_spans) and compute_iou(span, true_spans).max() >= MIN_IOU


def measure_retrieval(grounder: Grounder, videos: Videos) -> None:
    """Each distinct sentence is one query. Any of its spans in any video is a hit."""
    sentences = list(dict.fromkeys(q.sentence for queries in videos.values() for q in queries))
    results = defaultdict(list)  # by sentence: score, rank in its video, video has it, is a hit
    for video_id, queries in videos.items():
        for sentence, ranking in zip(sentences, grounder.rank(video_id, sentences), strict=True):
            has_sentence = any(query.sentence == sentence for query in queries)
            results[sentence] += [
                (score, rank, has_sentence, has_sentence and is_hit(span, queries, sentence))
                for rank, (span, score) in enumerate(
                    zip(ranking.spans_seconds, ranking.scores, strict=True)
                )
            ]
    values = defaultdict(list)
    for rows in results.values():
        scores, ranks, has_sentence, hits = np.array(sorted(rows, key=lambda row: -row[0])).T
        positives, negatives = (scores[(ranks == 0) & (has_sentence == flag)] for flag in (1, 0))
        values["R1@0.5"].append(hits[0])
        values["R5@0.5"].append(hits[:5].max())
        values["R1@0.5, in a random video"].append(hits[ranks == 0].mean())
        values["R1@0.5, among the videos that have it"].append(hits[has_sentence == 1][0])
        values["The first video has it"].append(has_sentence[0])
        values["A random video has it"].append(has_sentence[ranks == 0].mean())
        values["ROC AUC of a video's best score"] += (
            [(positives[:, None] > negatives).mean()] if len(negatives) else []
        )
    print_stdout(f"{len(sentences)} sentences across {len(videos)} videos")
    print_table(["Measure", "%"], [[key, f"{100 * np.mean(v):.1f}"] for key, v in values.items()])


def measure_alignment(search: Search, videos: Videos, training_queries: Sequence[Query]) -> None:
    positions = defaultdict(list)
    for query in training_queries:
        positions[query.sentence].append(
            min(query.spans_seconds)[0] / (query.duration_seconds or 1)
        )
    orders: dict[str, Callable[[Query], float]] = {
        "Ordered as annotated": lambda query: min(query.spans_seconds)[0],
        "Ordered by mean position in training": lambda query: np.mean(
            positions.get(query.sentence, 0.5)
        ),
    }
    predicted, true_spans = defaultdict(list), defaultdict(list)
    counts = defaultdict(lambda: np.zeros(3))  # hits, segments, true spans
    for video_id, queries in videos.items():
        video = search.video(video_id, within="visual")
        for query in queries:
            [moment] = video.find(query.sentence, 1)
            predicted["Each step alone"].append([(moment.start_seconds, moment.end_seconds)])
            true_spans["Each step alone"].append(query.spans_seconds)
        for name, get_position in orders.items():
            steps = sorted(queries, key=get_position)
            segments = video.segment([step.sentence for step in steps], ordered=True)
            predicted[name] += [[(s.start_seconds, s.end_seconds)] for s in segments]
            true_spans[name] += [step.spans_seconds for step in steps]
        own_labels = sorted(query.sentence for query in queries)
        for name, labels in (
            ("The video's steps", own_labels),
            ("All training sentences", positions),
        ):
            segments = video.segment(labels)
            hits = [is_hit((s.start_seconds, s.end_seconds), queries, s.label) for s in segments]
            counts[name] += sum(hits), len(hits), sum(len(q.spans_seconds) for q in queries)
    recalls = {name: compute_recall(predicted[name], true_spans[name]) for name in predicted}
    print_table(
        ["Steps", *RECALL_KEYS],
        [
            [name, *(f"{recall[key]:.1f}" for key in RECALL_KEYS)]
            for name, recall in recalls.items()
        ],
    )
    print_table(
        ["Unordered labels", "Precision@0.5", "Recall@0.5"],
        [[name, *(f"{100 * c[0] / total:.1f}" for total in c[1:])] for name, c in counts.items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("store", "run", "train_annotations", "annotations"):
        parser.add_argument(name)
    args = parser.parse_args()
    run, videos = load_run(args.run), group_by_video(read_annotations(args.annotations).queries)
    training_queries = read_annotations(args.train_annotations).queries
    measure_alignment(Search(args.store, run=run), videos, training_queries)
    measure_retrieval(run.open(args.store), videos)


if __name__ == "__main__":
    main()
