"""`evaluate` and `compare` as whole processes, against Moment-DETR's scorer, on generated files.

python -m benchmarks.evaluation [--peer CHECKOUT_OF_MOMENT_DETR] [QUERY_COUNT]...
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.harness import VIDGROUND, time_process
from vidground.cli.console import print_table

DURATION_SECONDS = 150
SPAN_COUNT = 10
SEED_COUNT = 3
# Only highlight detection uses scikit-learn, so the peer is spared its import.
PEER_SCRIPT = """
import json, multiprocessing, sys, types
sys.modules["sklearn.metrics"] = types.SimpleNamespace(precision_recall_curve=None)
multiprocessing.set_start_method("fork")
from standalone_eval.eval import eval_moment_retrieval
eval_moment_retrieval(*([json.loads(line) for line in open(path)] for path in sys.argv[1:]))
"""


def write_files(directory: Path, query_count: int) -> tuple[Path, list[Path]]:
    """Write annotations like QVHighlights', and each seed's predictions. Return their paths."""
    rng = np.random.default_rng(0)
    starts = rng.integers(0, DURATION_SECONDS - 60, (query_count, 1))
    true_spans = np.hstack([starts, starts + rng.integers(2, 60, (query_count, 1))])

    def write_records(name: str, key: str, values: np.ndarray) -> Path:
        records = (
            {"qid": index, "query": f"sentence {index}", "vid": f"video{index // 4}"}
            | {"duration": DURATION_SECONDS, key: value}
            for index, value in enumerate(values.tolist())
        )
        (directory / name).write_text("\n".join(map(json.dumps, records)))
        return directory / name

    prediction_paths = []
    for seed in range(SEED_COUNT):
        spans = np.sort(true_spans[:, None] + rng.normal(0, 8, (query_count, SPAN_COUNT, 2)))
        scores = np.sort(rng.random((query_count, SPAN_COUNT, 1)), axis=1)[:, ::-1]
        windows = np.dstack([spans.clip(0, DURATION_SECONDS), scores]).round(4)
        prediction_paths.append(write_records(f"{seed}.jsonl", "pred_relevant_windows", windows))
    return write_records("val.jsonl", "relevant_windows", true_spans[:, None]), prediction_paths


def run_benchmark(
    query_counts: Annotated[list[int] | None, typer.Argument()] = None, peer: Path | None = None
) -> None:
    rows = []
    for query_count in query_counts or [1550, 15_000]:
        with tempfile.TemporaryDirectory() as directory:
            annotations, paths = write_files(Path(directory), query_count)
            evaluate = [*VIDGROUND, "evaluate", paths[0], "--annotations", annotations]
            breakdown = ["--by", "length", "--by", "video", "--per-query", Path(directory, "q.csv")]
            compare = [*VIDGROUND, "compare", *paths, "--annotations", annotations]
            times = {
                "evaluate": time_process(evaluate),
                "evaluate --by --per-query": time_process([*evaluate, *breakdown]),
                f"compare, {SEED_COUNT} files": time_process(compare),
            }
            if peer:
                command = [sys.executable, "-c", PEER_SCRIPT, paths[0], annotations]
                times["Moment-DETR's scorer"] = time_process(command, cwd=peer)
        rows += [
            [query_count, name, f"{item.wall_seconds:.2f}", f"{item.cpu_seconds:.2f}"]
            for name, item in times.items()
        ]
    print_table(["Queries", "Command", "Wall s", "CPU s"], rows)


if __name__ == "__main__":
    typer.run(run_benchmark)
