"""Every model's test scores on CaptainCook4D (Peddi et al., 2024; Apache-2.0).

    python -m benchmarks.captaincook ANNOTATIONS FEATURES OUTPUT [--model NAME]... [--seed N]...

ANNOTATIONS is a checkout of CaptainCook4D/annotations. FEATURES has the recordings' SlowFast
logits at one row per second, as `ID_360p.mp4_1s_1s.npz`: it is `data/video/slowfast` at commit
aca16fe of perso00k/aml-2025-mistake-detection. Nothing is downloaded, so the text encoder's weights
must be cached already. Repeating the command resumes it.
"""

import csv
import json
import logging
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer

import vidground

SPLITS = ("train", "val", "test")
METRICS = ("R1@0.3", "R1@0.5", "R1@0.7", "R5@0.5", "mIoU")
VIDEO_SET = "slowfast-logits"
FEATURE_SUFFIX = "_360p.mp4_1s_1s.npz"


def import_video_features(
    feature_directory: Path, video_ids: Sequence[str], store: Path
) -> dict[str, float]:
    """Import the published files through links named by video id. Return each video's seconds."""
    link_directory = store.parent / "features"
    link_directory.mkdir(parents=True, exist_ok=True)
    for video_id in video_ids:
        link = link_directory / f"{video_id}.npz"
        source = (feature_directory / f"{video_id}{FEATURE_SUFFIX}").resolve(strict=True)
        link.unlink(missing_ok=True)
        link.symlink_to(source)
    report = vidground.import_features(
        link_directory, store=store, name=VIDEO_SET, stride_seconds=1, dtype="float16"
    )
    if report.failed:
        raise vidground.InputError(f"Cannot import {feature_directory}: {report.failed}")
    opened_store = vidground.open_store(store)
    entries = opened_store.list_entries(opened_store.get_feature_set(VIDEO_SET))
    return {video_id: entries[video_id].duration_seconds for video_id in video_ids}


def write_queries(
    recordings: Mapping[str, Any], durations_seconds: Mapping[str, float], path: Path
) -> None:
    """Write a query for each performed step. A step that is repeated has several spans."""
    query_ids: dict[tuple[str, str], int] = {}
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["query_id", "video", "start", "end", "sentence", "video_duration"])
        for video_id, duration in durations_seconds.items():
            for step in recordings[video_id]["steps"]:
                start, end = round(step["start_time"], 3), round(step["end_time"], 3)
                if 0 <= start < min(end, duration):  # a skipped step has -1 for both
                    sentence = step["description"].split("-", 1)[-1].strip()  # after "Verb-"
                    query_id = query_ids.setdefault((video_id, sentence), len(query_ids))
                    writer.writerow([query_id, video_id, start, end, sentence, f"{duration:g}"])


def convert_dataset(
    annotation_directory: Path, feature_directory: Path, store: Path
) -> dict[str, Path]:
    """Fill `store` with video features, and return each split's annotation file beside it."""
    recordings, video_ids = (
        json.loads((annotation_directory / name).read_bytes())
        for name in (
            "annotation_json/step_annotations.json",
            "data_splits/recordings_data_split_combined.json",
        )
    )
    durations = import_video_features(
        feature_directory, [video_id for split in SPLITS for video_id in video_ids[split]], store
    )
    paths = {split: store.parent / f"{split}.csv" for split in SPLITS}
    for split, path in paths.items():
        write_queries(recordings, {key: durations[key] for key in video_ids[split]}, path)
    return paths


@contextmanager
def accumulate_cpu_seconds(path: Path) -> Iterator[None]:
    """Add the block's CPU time to the number in `path`. A killed process leaves NaN: unknown."""
    offset_seconds = (float(path.read_text()) if path.exists() else 0) - time.process_time()
    path.parent.mkdir(exist_ok=True)
    path.write_text("nan")
    try:
        yield
    finally:
        path.write_text(str(offset_seconds + time.process_time()))


def print_row(name: str, values: Sequence[float]) -> None:
    cells = ["" if math.isnan(value) else f"{value:.1f}" for value in values]
    print("| " + " | ".join([name, *cells]) + " |", flush=True)


def main(
    annotation_directory: Path,
    feature_directory: Path,
    output_directory: Path,
    model: Annotated[list[str] | None, typer.Option(help="Default: all.")] = None,
    seed: Annotated[list[int] | None, typer.Option(help="Default: 1. Rows are means.")] = None,
    preset: str = "small",
    text_features: str = "distilbert",
    device: str = "cpu",
) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    from vidground.grounding.evaluation.evaluator import evaluate_fixed_span
    from vidground.grounding.models.presets import MODELS

    store = output_directory / "cook.zarr"
    splits = convert_dataset(annotation_directory, feature_directory, store)
    vidground.extract(
        store=store, encoders=text_features, annotations=splits.values(), device=device
    )

    def measure_run(model_name: str, run_seed: int) -> list[float]:
        name = f"{model_name}-{preset}-{run_seed}"
        run = output_directory / "runs" / name
        predictions, timing = run / "test.jsonl", output_directory / "cpu_seconds" / name
        if not predictions.exists():
            if not run.exists():
                timing.unlink(missing_ok=True)
            with accumulate_cpu_seconds(timing):
                vidground.train(
                    model_name,
                    store=store,
                    train=splits["train"],
                    val=splits["val"],
                    out=run,
                    preset=preset,
                    settings={"seed": run_seed},
                    text_features=text_features,
                    device=device,
                )
            vidground.predict(splits["test"], store=store, run=run, out=predictions, device=device)
        scores: Mapping[str, Any] = vidground.evaluate(predictions, splits["test"])
        return [*(scores[metric] for metric in METRICS), float(timing.read_text()) / 60]

    print("| " + " | ".join(["Model", *METRICS, "Training, CPU minutes"]) + " |")
    print("|---" * (len(METRICS) + 2) + "|")
    fixed_span: Mapping[str, Any] = evaluate_fixed_span(
        *(vidground.read_annotations(splits[split]).queries for split in ("test", "train"))
    )
    print_row("Fixed span", [*(fixed_span.get(metric, math.nan) for metric in METRICS), math.nan])
    for model_name in model or MODELS:
        rows = [measure_run(model_name, run_seed) for run_seed in seed or [1]]
        print_row(f"`{model_name}`", list(map(fmean, zip(*rows, strict=True))))


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("vidground").setLevel(logging.INFO)
    try:
        typer.run(main)
    except (vidground.VidgroundError, OSError) as error:
        raise SystemExit(str(error)) from None
