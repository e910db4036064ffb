"""A Prefect server with the deployments of prefect.yaml, and a worker that runs them."""

import logging
import os
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from vidground.flows import WORKER_PID_VARIABLE
from vidground.flows.server.client_settings import DOTENV_PATH, publish_client_settings
from vidground.flows.server.process import (
    SHUTDOWN_TIMEOUT_SECONDS,
    start_child,
    start_server,
    terminate_process,
)
from vidground.pipeline.errors import InputError

log = logging.getLogger("vidground.serving")

WORK_POOL = "vidground"

_PREFECT_PROGRAM = "import runpy; runpy.run_module('prefect', run_name='__main__')"
_WORKER_PROGRAM = (
    f"import os; os.environ[{WORKER_PID_VARIABLE!r}] = str(os.getpid()); {_PREFECT_PROGRAM}"
)


def serve_deployments(port: int) -> None:
    """Run until interrupted. The run history is stored in ./.prefect."""
    if not Path("prefect.yaml").is_file():
        raise InputError("There is no prefect.yaml here. Run this in a checkout of vidground.")
    home = Path(".prefect").absolute()
    try:
        home.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {home}: {error.strerror}.") from error
    settings = {
        "PREFECT_HOME": str(home),
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),  # else it writes to site-packages
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "PREFECT_SERVER_LOGS_STREAM_PUBLISHING_ENABLED": "true",  # these let --watch show the log
        "PREFECT_SERVER_LOGS_STREAM_OUT_ENABLED": "true",
        "PREFECT_LOGGING_TO_API_BATCH_INTERVAL": "0.5",
        "PYTHONSAFEPATH": "1",  # Prefect runs a script from a directory that has a storage.py
        "PREFECT_WORKER_QUERY_SECONDS": "2",
    }
    user_password = os.environ.get("PREFECT_SERVER_API_AUTH_STRING")
    with ExitStack() as stack:
        server, environment = stack.enter_context(
            start_server(port, settings, password=user_password)
        )
        names = ["PREFECT_API_URL", *([] if user_password else ["PREFECT_API_AUTH_STRING"])]
        stack.enter_context(publish_client_settings({name: environment[name] for name in names}))
        log.info("Starting Prefect...")
        _run_prefect_command(
            environment, "work-pool", "create", WORK_POOL, "--type", "process", "--overwrite"
        )
        _run_prefect_command(environment, "--no-prompt", "deploy", "--all")
        # One run at a time, since each uses all cores and GPUs.
        arguments = ["worker", "start", "--pool", WORK_POOL, "--type", "process", "--limit", "1"]
        worker = start_child(_WORKER_PROGRAM, arguments, environment)
        try:
            log.info("Prefect is at %s. Ctrl-C stops it.", environment["PREFECT_API_URL"][:-4])
            if not user_password:
                log.info("The UI's password is PREFECT_API_AUTH_STRING in %s.", DOTENV_PATH)
            log.info("In another terminal here: prefect deployment run extract/sample --watch")
            while server.poll() is None and worker.poll() is None:
                time.sleep(0.5)
            name, exited = (
                ("server", server) if server.returncode is not None else ("worker", worker)
            )
        finally:
            _terminate_flow_runs(worker.pid)
            terminate_process(worker, 0)
    raise InputError(
        f"The Prefect {name} exited with code {exited.returncode}. See its log output above."
    )


def _terminate_flow_runs(worker_pid: int) -> None:
    """Call this before stopping the server, so that it records the runs' final states."""
    with suppress(psutil.NoSuchProcess):
        flow_runs = psutil.Process(worker_pid).children()
        for flow_run in flow_runs:
            flow_run.terminate()
        psutil.wait_procs(flow_runs, SHUTDOWN_TIMEOUT_SECONDS)


def _run_prefect_command(environment: dict[str, str], *arguments: str) -> None:
    child = start_child(
        _PREFECT_PROGRAM, arguments, environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    output, _ = child.communicate()
    if child.returncode:
        raise InputError(f"`prefect {' '.join(arguments)}` failed:\n{os.fsdecode(output)}")
