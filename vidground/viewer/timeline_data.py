"""Converts stored rows to the data that the timeline draws."""

import io
from collections import defaultdict
from heapq import nlargest
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.image import imsave
from numpy.typing import NDArray

if TYPE_CHECKING:
    from vidground.grounding.search.moments import ScoreCurve
    from vidground.pipeline.features.classification import TopClasses

MAX_COLUMNS = 4096  # a longer video has several rows per column
HEATMAP_DIMENSIONS = 64
MAX_CLASS_TRACKS = 5
CURVE_NAMES = {"cosine": "Similarity", "score": "Model score"}


def downsample_rows(rows: NDArray[Any]) -> NDArray[np.float64]:
    """Average (T, ...) into at most MAX_COLUMNS bins of equal size."""
    edges = np.linspace(0, len(rows), min(len(rows), MAX_COLUMNS) + 1).round().astype(int)
    return (np.add.reduceat(rows, edges[:-1], dtype=np.float64).T / np.diff(edges)).T


def render_heatmap(features: NDArray[np.float32]) -> bytes:
    """Return a PNG of the highest-variance dimensions of (T, D), normalized, sorted by argmax."""
    values = downsample_rows(features)
    values = values[:, np.argsort(-values.std(axis=0), kind="stable")[:HEATMAP_DIMENSIONS]]
    values = (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-12)
    ordered = values[:, np.argsort(values.argmax(axis=0), kind="stable")]
    buffer = io.BytesIO()
    imsave(buffer, ordered.T, vmin=-2, vmax=2, cmap="viridis", format="png")
    return buffer.getvalue()


def build_class_tracks(top: "TopClasses") -> list[dict[str, Any]]:
    """Return the probability over time of the classes with the highest total probability."""
    labels = np.array(top.labels)
    totals: dict[str, float] = defaultdict(float)
    for label, probability in zip(labels.flat, top.probabilities.flat, strict=True):
        totals[str(label)] += float(probability)
    return [
        {
            "label": label,
            "values": downsample_and_round((top.probabilities * (labels == label)).sum(axis=1)),
        }
        for label in nlargest(MAX_CLASS_TRACKS, totals, totals.__getitem__)
    ]


def list_top_classes(top: "TopClasses") -> list[list[tuple[str, float]]]:
    """Return, for each column, the top classes of its middle row."""
    rows = downsample_rows(np.arange(len(top.labels))).round().astype(int)
    percents = (100 * top.probabilities).round().tolist()
    return [list(zip(top.labels[row], percents[row], strict=True)) for row in rows]


def serialize_curve(curve: "ScoreCurve") -> dict[str, Any]:
    return {
        "name": CURVE_NAMES[curve.name],
        "values": downsample_and_round(curve.values),
        "end_seconds": len(curve.values) * curve.step_seconds,
    }


def downsample_and_round(values: NDArray[Any]) -> list[float]:
    """Round to significant digits, since a model's scores may all be close to zero."""
    return [float(f"{value:.4g}") for value in downsample_rows(values)]
