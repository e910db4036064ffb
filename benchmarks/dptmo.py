"""DPTMO at the paper's size against a dense implementation: `python -m benchmarks.dptmo`.

Features are random, and videos have 10 or 11 sentences of 8 to 22 tokens, as YouMakeup's mostly
do. The two differ only in the maps, so the dense one also scores only the candidate cells.
"""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
import typer
from accelerate.utils import send_to_device

from benchmarks.dense_map import create_dense_model
from vidground.extractors.runtime.allocator import configure_allocator
from vidground.extractors.runtime.devices import select_device
from vidground.extractors.runtime.precision import select_training_dtype
from vidground.grounding.evaluation.metrics import apply_nms, compute_recall
from vidground.grounding.models.base import (
    LabeledVideo,
    ModelInputs,
    SentenceFeatures,
    VideoFeatures,
)
from vidground.grounding.models.pooling import make_uniform_spans
from vidground.grounding.models.settings import SENTENCE, VIDEO, MapSettings
from vidground.grounding.models.temporal_map.model import TemporalMapModel
from vidground.grounding.training.trainer import Trainer, initialize_accelerator
from vidground.pipeline.annotations import Query
from vidground.storage.records import FeatureSet, Rows, TextFeatures

CPU = torch.device("cpu")
LOSS_SCALE = 256  # keeps float16 gradients from vanishing
DURATION_SECONDS = 480.0
VALIDATION_QUERY_COUNT, VALIDATION_VIDEO_COUNT = 3167, 280


class RandomFeatureProvider:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def get_video(self, video_id: str) -> VideoFeatures:
        rows = self.rng.uniform(0, 0.055, (256, 1024)).astype(np.float32)  # about unit length
        return VideoFeatures(
            DURATION_SECONDS, {VIDEO: Rows(rows, make_uniform_spans(256, DURATION_SECONDS))}
        )

    def get_sentences(self, texts: Sequence[str]) -> list[SentenceFeatures]:
        tokens = [
            self.rng.standard_normal((self.rng.integers(8, 23), 768), np.float32) for _ in texts
        ]
        return [
            SentenceFeatures("", {SENTENCE: TextFeatures(rows, rows.mean(0))}) for rows in tokens
        ]


def create_labeled_videos(video_count: int) -> list[LabeledVideo]:
    queries = [Query("", "", "", ((40.0 * k, 40.0 * k + 25),), DURATION_SECONDS) for k in range(11)]
    return [
        LabeledVideo("", DURATION_SECONDS, tuple(queries[: 10 + n % 2])) for n in range(video_count)
    ]


def create_paper_model(device: torch.device, **overrides: Any) -> TemporalMapModel:
    torch.manual_seed(0)
    inputs = ModelInputs({}, {SENTENCE: FeatureSet("random", "text")}, {VIDEO: 1024, SENTENCE: 768})
    return TemporalMapModel(MapSettings(**overrides), inputs).to(device)


def measure_interleaved(functions: Sequence[Callable[[], Any]], repeats: int) -> list[float]:
    """Return each function's median wall seconds over interleaved calls, after one warm-up."""
    seconds: list[list[float]] = [[] for _ in functions]
    for _ in range(repeats + 1):
        for times, function in zip(seconds, functions, strict=True):
            start_seconds = time.perf_counter()
            function()
            times.append(time.perf_counter() - start_seconds)
    return [statistics.median(times[1:]) for times in seconds]


def format_speedup(dense_seconds: float, sparse_seconds: float) -> str:
    speedup = dense_seconds / sparse_seconds
    return f"dense {dense_seconds:.3f} s, sparse {sparse_seconds:.3f} s, {speedup:.1f}x"


def measure_training(device: torch.device, video_count: int, repeats: int) -> str:
    model, provider = create_paper_model(device), RandomFeatureProvider()
    batch = model.collate_batch(create_labeled_videos(video_count), provider, provider.rng)
    accelerator, _ = initialize_accelerator(device, is_distributed=False)
    trainers = [Trainer(variant, accelerator) for variant in (create_dense_model(model), model)]
    dense_seconds, sparse_seconds = measure_interleaved(
        [partial(trainer.step, batch, 1) for trainer in trainers], repeats
    )
    return f"training step, {video_count} videos: {format_speedup(dense_seconds, sparse_seconds)}"


def measure_inference(device: torch.device, repeats: int) -> str:
    model, provider = create_paper_model(device), RandomFeatureProvider()
    video, sentences = provider.get_video(""), provider.get_sentences([""] * 11)
    with torch.no_grad():
        # Calibrate batch norm: with its initial statistics all scores are nearly equal.
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm1d):
                module.momentum = 1
        model.train().propose_spans(model.encode_video(video), sentences)
        variants = [
            create_dense_model(model).optimize_for_inference(),
            model.optimize_for_inference(),
        ]

        def compute_scores(variant: TemporalMapModel) -> np.ndarray:
            return variant.propose_spans(variant.encode_video(video), sentences)[1].cpu().numpy()

        expected, actual = map(compute_scores, variants)
        dense_seconds, sparse_seconds = measure_interleaved(
            [partial(compute_scores, variant) for variant in variants], repeats
        )
    return (
        f"inference, 1 video and 11 sentences: {format_speedup(dense_seconds, sparse_seconds)}; "
        f"scores of up to {expected.max():.2f} differ by at most "
        f"{np.abs(expected - actual).max():.0e}"
    )


def check_mixed_precision(device: torch.device) -> str:
    """Compare a mixed-precision training step on `device` with a float32 step on the CPU."""
    provider, results = RandomFeatureProvider(), []
    batch = create_paper_model(CPU).collate_batch(create_labeled_videos(1), provider, provider.rng)
    for step_device, dtype in ((CPU, torch.float32), (device, select_training_dtype(device))):
        model = create_paper_model(step_device, dropout=0)
        with torch.autocast(step_device.type, dtype, dtype != torch.float32):
            loss = torch.stack(list(model(send_to_device(batch, step_device), 1).values())).sum()
        (LOSS_SCALE * loss).backward()
        gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
        results.append((loss.item(), torch.cat(gradients).cpu().double()))
    (expected, expected_gradients), (actual, actual_gradients) = results
    cosine = float(torch.cosine_similarity(expected_gradients, actual_gradients, dim=0))
    summary = (
        f"{dtype} on {device}: loss {actual:.4f}, expected {expected:.4f}, "
        f"gradient cosine {cosine:.4f}"
    )
    if not (abs(actual / expected - 1) < 0.02 and cosine > 0.95):
        sys.exit(f"WRONG: {summary}")
    return summary


def measure_nms(repeats: int) -> str:
    rng, spans = np.random.default_rng(0), create_paper_model(CPU).spans
    scores = rng.random((VALIDATION_QUERY_COUNT, len(spans)), np.float32)
    true_spans = list(np.sort(rng.random((VALIDATION_QUERY_COUNT, 2))))

    def rank_and_evaluate() -> None:
        scores_by_video = np.array_split(scores, VALIDATION_VIDEO_COUNT)
        compute_recall(
            [r.spans_seconds for rows in scores_by_video for r in apply_nms(spans, rows, 0.4, 5)],
            true_spans,
        )

    seconds = measure_interleaved([rank_and_evaluate], repeats)[0]
    return (
        f"NMS and metrics, {VALIDATION_QUERY_COUNT} queries of {len(spans)} candidates: "
        f"{seconds:.2f} s"
    )


def main(
    parts: Annotated[
        list[str] | None, typer.Argument(help="agreement, inference, nms or training")
    ] = None,
    device: str = "auto",
    videos: Annotated[int, typer.Option(help="batch size; the paper uses 8")] = 4,
    repeats: int = 2,
) -> None:
    configure_allocator()  # for both implementations
    benchmarks = {
        "agreement": lambda: check_mixed_precision(select_device(device)),
        "inference": lambda: measure_inference(select_device(device), repeats),
        "nms": lambda: measure_nms(repeats),
        "training": lambda: measure_training(select_device(device), videos, repeats),
    }
    for part in parts or benchmarks:
        print(benchmarks[part](), flush=True)


if __name__ == "__main__":
    typer.run(main)
