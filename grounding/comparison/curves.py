"""The figure of `compare --curves`: recall by IoU threshold, and the runs' training curves."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vidground.grounding.evaluation.outputs import OutputType
from vidground.pipeline.errors import InputError
from vidground.storage.backends.base import PathLike

CURVE_IOU_THRESHOLDS = tuple(percent / 100 for percent in range(5, 100, 5))
_CREATOR = "vidground compare --curves"
_OUTPUT = OutputType(_CREATOR, lambda data: _CREATOR.encode() in data and _is_figure(data))
_FILE_SIGNATURES = {"png": b"\x89PNG", "pdf": b"%PDF", "svg": b"<?xml"}
_HISTORY_LABELS = {"R1@0.5": "Validation R1@0.5 (%)", "loss": "Training loss"}
_LINE_STYLES = ("-", "--", ":", "-.")
_COLOR_COUNT = 10  # in matplotlib's default cycle


@dataclass(frozen=True)
class RowCurves:
    recalls: Sequence[Sequence[float]]  # each source's R1 at CURVE_IOU_THRESHOLDS, in percent
    histories: Sequence[Sequence[Mapping[str, float]]]  # each run's metrics.jsonl


def validate_curves_path(path: PathLike) -> str:
    """Return the file format of `path`, which must be new or an earlier figure."""
    file_format = Path(path).suffix.lower().removeprefix(".")
    if file_format not in _FILE_SIGNATURES:
        raise InputError(f"Cannot write curves to {path}. Use the extension .png, .pdf or .svg.")
    _OUTPUT.validate_path(path)
    return file_format


def write_curves(path: PathLike, curves_by_name: Mapping[str, RowCurves]) -> None:
    # Importing matplotlib takes longer than the rest of a comparison of prediction files.
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    file_format = validate_curves_path(path)
    histories = [history for curves in curves_by_name.values() for history in curves.histories]
    keys = [key for key in _HISTORY_LABELS if any(key in row for h in histories for row in h)]
    figure = Figure(figsize=(4.4 * (1 + len(keys)), 4), layout="constrained")
    recall_axes, *history_axes = figure.subplots(1, 1 + len(keys), squeeze=False)[0]
    lines = []
    for index, curves in enumerate(curves_by_name.values()):
        color = f"C{index % _COLOR_COUNT}"
        style = {
            "color": color,
            "linestyle": _LINE_STYLES[index // _COLOR_COUNT % len(_LINE_STYLES)],
        }
        recalls = np.array(curves.recalls)
        lines += recall_axes.plot(CURVE_IOU_THRESHOLDS, recalls.mean(0), **style)
        recall_axes.fill_between(
            CURVE_IOU_THRESHOLDS, recalls.min(0), recalls.max(0), facecolor=color, alpha=0.2
        )
        for axes, key in zip(history_axes, keys, strict=True):
            for history in curves.histories:
                values = [row.get(key, np.nan) for row in history]
                axes.plot([row["epoch"] for row in history], values, marker=".", alpha=0.8, **style)
    recall_axes.set(xlabel="IoU threshold", ylabel="R1 (%)", xlim=(0, 1), ylim=(0, None))
    for axes, key in zip(history_axes, keys, strict=True):
        axes.set(xlabel="Epoch", ylabel=_HISTORY_LABELS[key])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    legend = figure.legend(
        lines, list(curves_by_name), loc="outside lower center", ncols=2 + len(keys), frameon=False
    )
    for text in legend.get_texts():
        text.set(parse_math=False, usetex=False)
    buffer = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # conferences reject the default Type 3 fonts
        figure.savefig(buffer, format=file_format, dpi=150, metadata={"Creator": _CREATOR})
    _OUTPUT.write_file(path, buffer.getvalue())


def _is_figure(data: bytes) -> bool:
    return data.startswith(tuple(_FILE_SIGNATURES.values()))
