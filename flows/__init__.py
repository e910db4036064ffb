"""Orchestration: Prefect flows and deployments, Dask clusters and SLURM."""

import os

from vidground.pipeline.process_lifetime import die_with_parent

# Prefect reads these at import time, so they are set before any module here can import it.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")
os.environ.setdefault("PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS", "false")
os.environ.setdefault("PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT", "false")

# A flow run started by the worker of `vidground serve` exits with that worker, even on SIGKILL.
WORKER_PID_VARIABLE = "VIDGROUND_SERVED_BY"
if os.environ.get(WORKER_PID_VARIABLE) == str(os.getppid()):
    die_with_parent(os.getppid())
