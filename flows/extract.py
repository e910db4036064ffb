"""The Prefect flow `extract`."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from prefect import flow
from prefect.states import Completed, Failed, State

from vidground._core.errors import VidgroundError
from vidground.flows.preparation import PreparedExtraction, prepare_extraction
from vidground.flows.tracking import TrackedEngine, forward_logs, publish_report
from vidground.pipeline.extraction.request import DEFAULT_STORE, ExtractionRequest
from vidground.pipeline.extraction.runner import ExtractionReport, run_plan


@flow(name="extract", persist_result=False)
def extract(
    videos: str | list[str] | None = None,
    store: str = DEFAULT_STORE,
    encoders: str | list[str] | None = None,
    recipe: str | None = ExtractionRequest.recipe,
    annotations: str | list[str] | None = None,
    weights: str | None = ExtractionRequest.weights,
    frame_rate: float | None = ExtractionRequest.frame_rate,
    cluster: str = "auto",
    shard: str | None = None,
    device: str = ExtractionRequest.device,
    workers: int | None = ExtractionRequest.workers,
    decoder: str = ExtractionRequest.decoder,
    precision: str = ExtractionRequest.precision,
    batch_size: int | None = ExtractionRequest.batch_size,
    decoder_timeout: float = ExtractionRequest.decoder_timeout,
    ids: str = ExtractionRequest.ids,
    replace: bool = ExtractionRequest.replace,
) -> State[Any]:
    """Extract the video and sentence features that are missing from the store.

    Without videos or annotations, a small sample dataset is generated and extracted.
    """
    parameters = dict(locals())
    return run_and_publish(lambda: run_extraction(prepare_extraction(**parameters)))


def run_extraction(prepared: PreparedExtraction) -> ExtractionReport:
    """Execute the plan as tasks of the current flow run, and close its engine."""
    with closing(prepared):
        engine = prepared.start_engine()
        tracked_engine = TrackedEngine(engine, prepared.plan) if engine else None
        return run_plan(prepared.request, prepared.plan, engine=tracked_engine)


def run_and_publish(run: Callable[[], ExtractionReport]) -> State[Any]:
    """Call `run` inside a flow run, publish its log and report, and return the final state."""
    with forward_logs():
        try:
            report = run()
        except VidgroundError as error:
            return Failed(message=str(error), data=error)
    summary = publish_report(report)
    return Completed(message=summary, data=report) if report.ok else Failed(message=summary)
