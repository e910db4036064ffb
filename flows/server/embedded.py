"""Runs the flow `extract` once from the command line, on a temporary Prefect server."""

import logging
import os
import time
from contextlib import ExitStack, closing
from typing import Any

import httpx

from vidground.flows.preparation import PreparedExtraction, prepare_extraction
from vidground.flows.server.process import start_embedded_server
from vidground.pipeline.errors import InputError
from vidground.pipeline.extraction.runner import ExtractionReport


def run_embedded_flow(**parameters: Any) -> tuple[PreparedExtraction, ExtractionReport]:
    """Call this before Prefect is imported, since it reads the server's address at import time."""
    start_seconds = time.monotonic()
    report: ExtractionReport | None = None
    with ExitStack() as stack:
        prepared = stack.enter_context(closing(prepare_extraction(**parameters)))
        os.environ.update(stack.enter_context(start_embedded_server()))
        prepared.start_engine()  # the networks load while the server starts

        from prefect import flow

        from vidground.flows.extract import run_and_publish, run_extraction

        def run_prepared() -> ExtractionReport:
            nonlocal report  # so that it is returned even if the server fails before publishing
            report = run_extraction(prepared)
            return report

        @flow(name="extract", persist_result=False)
        def extract() -> Any:
            return run_and_publish(run_prepared)

        # The progress bar and the report replace the task logs, and this server has no UI.
        logging.getLogger("prefect.task_runs").disabled = True
        logging.getLogger("prefect.flow_runs").addFilter(lambda r: getattr(r, "send_to_api", True))
        logging.getLogger("prefect._internal").setLevel(logging.ERROR)
        stack.callback(_flush_prefect_workers)
        try:
            state = extract(return_state=True)
        except (httpx.HTTPError, RuntimeError) as error:
            if not any(isinstance(cause, httpx.HTTPError) for cause in (error, error.__cause__)):
                raise
            if report is None:
                raise InputError(
                    "The embedded Prefect server has stopped. Run again, or use `vidground "
                    "extract`, which needs no server."
                ) from error
    if report is None:
        state.result()  # raises the flow's error
    assert report
    report.elapsed_seconds = time.monotonic() - start_seconds
    return prepared, report


def _flush_prefect_workers() -> None:
    """Prefect would otherwise send its last events at exit, after the server has stopped."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=5)
    EventsWorker.drain_all(timeout=5)
