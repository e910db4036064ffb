"""Every model's small preset and the fixed span: `python -m benchmarks.learning STORE TRAIN VAL`.

Selecting the checkpoint on VAL biases a small set's scores, so the last epoch is also printed.
"""

import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from vidground.grounding.evaluation.evaluator import evaluate_fixed_span, get_labeled_queries
from vidground.grounding.inference.run_directory import RunDirectory
from vidground.grounding.models.presets import MODELS
from vidground.grounding.training.runner import train

METRICS = ["R1@0.3", "R1@0.5", "R1@0.7", "R5@0.5", "mIoU"]


def main(
    store: str,
    train_file: Path,
    val_file: Path,
    model: Annotated[list[str] | None, typer.Option(help="Default: all.")] = None,
    text_features: str | None = None,
) -> None:
    def print_row(name: str, scores: Mapping[str, object], *extra_cells: str) -> None:
        cells = [f"{scores[metric]:.1f}" if metric in scores else "" for metric in METRICS]
        print("| " + " | ".join([name, *cells, *extra_cells]) + " |", flush=True)

    print("| " + " | ".join(["Model", *METRICS, "R1@0.5, last epoch", "CPU seconds"]) + " |")
    queries = get_labeled_queries(val_file, "validation")
    print_row("Fixed span", evaluate_fixed_span(queries, queries), "", "")
    for name in model or MODELS:
        with tempfile.TemporaryDirectory() as output_directory:
            start_seconds = time.process_time()
            report = train(
                name,
                store=store,
                train=train_file,
                val=val_file,
                out=output_directory,
                preset="small",
                text_features=text_features or (),
            )
            last_epoch_recall = RunDirectory(output_directory).read_history()[-1]["R1@0.5"]
        print_row(
            f"`{name}`",
            report.scores,
            f"{last_epoch_recall:.1f}",
            f"{time.process_time() - start_seconds:.0f}",
        )


if __name__ == "__main__":
    typer.run(main)
