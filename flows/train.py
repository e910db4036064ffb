"""The Prefect flow `train`."""

from typing import Any

from prefect import flow
from prefect.artifacts import create_table_artifact
from prefect.states import Completed, Failed, State

from vidground._core.errors import VidgroundError
from vidground.flows.tracking import forward_logs
from vidground.grounding.training import runner


@flow(name="train", persist_result=False)
def train(
    store: str,
    train: str | list[str],
    out: str,
    model: str | None = None,
    val: str | list[str] | None = None,
    preset: str | None = None,
    settings: dict[str, Any] | None = None,
    video_features: str | list[str] | None = None,
    text_features: str | list[str] | None = None,
    device: str = "auto",
    cache_gigabytes: float = 4,
    init_from: str | None = None,
    early_stopping: int | None = None,
    no_validation: bool = False,
    trackers: str | list[str] | None = None,
) -> State[Any]:
    """Train a grounding model into the directory `out`, or resume the run in it."""
    with forward_logs():
        try:
            report = runner.train(
                model,
                store=store,
                train=train,
                out=out,
                val=val,
                preset=preset,
                settings=settings,
                video_features=video_features or (),
                text_features=text_features or (),
                device=device,
                cache_gigabytes=cache_gigabytes,
                init_from=init_from,
                early_stopping=early_stopping,
                no_validation=no_validation,
                trackers=trackers or (),
            )
        except VidgroundError as error:
            return Failed(message=str(error), data=error)
    summary = f"Kept epoch {report.best_epoch} of {report.epochs}."
    rows = [{"metric": name, "percent": round(score, 2)} for name, score in report.scores.items()]
    if rows:
        create_table_artifact(rows, "scores", f"{summary} Validation queries: {report.queries:,}.")
    if report.missing_videos:
        return Failed(message=f"{summary} Videos not stored: {len(report.missing_videos):,}.")
    return Completed(message=summary, data=report)
