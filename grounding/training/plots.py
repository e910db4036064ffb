"""The plot of a run's losses and validation scores."""

import io
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

PLOTTED_METRICS = ("R1@0.3", "R1@0.5", "R1@0.7", "mIoU")


def plot_curves(
    history: Sequence[Mapping[str, float]],
    title: str,
    best_epoch: int,
    baseline_recall: float | None,
) -> bytes:
    """Return a PNG. `baseline_recall` is the fixed span's R1@0.5, or None without validation."""
    figure = Figure(figsize=(10, 3.8))
    all_axes = figure.subplots(
        1,
        1 if baseline_recall is None else 2,
        squeeze=False,
        gridspec_kw={"left": 0.07, "right": 0.98, "bottom": 0.14},
    )[0]
    epochs = [row["epoch"] for row in history]
    loss_keys = [
        key for key in history[0] if key.startswith("loss") and all(key in row for row in history)
    ]
    for axes, keys in zip(all_axes, (loss_keys, PLOTTED_METRICS), strict=False):
        for key in keys:
            axes.plot(epochs, [row[key] for row in history], ".-", label=key.removeprefix("loss_"))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(xlabel="epoch")
        axes.grid(alpha=0.3)
    all_axes[0].set(title=f"{title}: training loss")
    if baseline_recall is not None:
        score_axes = all_axes[1]
        score_axes.axhline(baseline_recall, color="grey", ls="--", label="fixed span, R1@0.5")
        score_axes.axvline(best_epoch, color="grey", ls=":", label="best checkpoint")
        score_axes.set(title="Validation", ylabel="%")
    for axes in all_axes:
        axes.set(ylim=(min(0, axes.dataLim.y0), None))  # a user's loss may be negative
        axes.legend(fontsize="small")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
