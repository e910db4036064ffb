"""Starting or joining a Dask cluster. A cluster started here accepts only this run's TLS key."""

import logging
import os
import secrets
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import singledispatch
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory

import dask
import distributed
import torch
from distributed import Client, Nanny, Security, SpecCluster

from vidground.extractors.digests import get_cache_directory
from vidground.extractors.runtime.devices import count_usable_cores
from vidground.flows.cluster import slurm
from vidground.flows.cluster.specs import (
    ANY_GPU_DEVICES,
    ClusterSpec,
    LocalClusterSpec,
    SchedulerClusterSpec,
    SlurmClusterSpec,
)
from vidground.pipeline.errors import InputError

log = logging.getLogger("vidground.clusters")

LOOPBACK = "127.0.0.1"
NO_WORKER_TIMEOUT_SECONDS = 120
CONNECT_TIMEOUT_SECONDS = 10

_DASK_CONFIG = {
    # Otherwise a worker that takes 15 s to restart after a crash is removed permanently.
    "distributed.deploy.lost-worker-timeout": "1h",
    "distributed.scheduler.work-stealing": False,  # the driver assigns each video
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
}
# Dask's HTTP routes have no authentication, and a SLURM job does not inherit _DASK_CONFIG.
_DISABLE_WORKER_HTTP_ROUTES = "export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'"
_TLS_ROLES = ("client", "scheduler", "worker")
_NO_DASHBOARD = {"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"}


@dataclass(frozen=True)
class Cluster:
    """`get_abort_reason` takes the seconds elapsed without a worker. It returns why no worker can
    join, or None if one still may."""

    client: Client
    get_abort_reason: Callable[[float], str | None]


@contextmanager
def open_cluster(cluster_spec: ClusterSpec, device: str, max_workers: int) -> Iterator[Cluster]:
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(_DASK_CONFIG))
        logging.getLogger("distributed").setLevel(logging.ERROR)
        yield _create_cluster(cluster_spec, stack, device, max_workers)


@singledispatch
def _create_cluster(
    cluster_spec: ClusterSpec, stack: ExitStack, device: str, max_workers: int
) -> Cluster:
    raise NotImplementedError(cluster_spec)


@_create_cluster.register
def _(
    cluster_spec: SchedulerClusterSpec, stack: ExitStack, device: str, max_workers: int
) -> Cluster:
    try:
        client = stack.enter_context(
            Client(cluster_spec.address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot connect to a Dask scheduler at {cluster_spec.address}. Start one, or check "
            "the address."
        ) from error
    try:
        client.run_on_scheduler(version, "vidground")
        client.run(version, "vidground")
    except PackageNotFoundError as error:
        raise InputError(
            f"vidground is not installed on the Dask cluster at {cluster_spec.address}. Start its "
            "scheduler and workers from an environment that has it."
        ) from error
    return Cluster(client, _get_timeout_reason)


@_create_cluster.register
def _(cluster_spec: LocalClusterSpec, stack: ExitStack, device: str, max_workers: int) -> Cluster:
    network_options = {"host": LOOPBACK, "protocol": "tls", "security": Security.temporary()}
    # With a memory limit, Dask treats the networks as a leak and pauses the worker permanently.
    worker_options = (
        network_options | _NO_DASHBOARD | {"memory_limit": 0, "silence_logs": logging.CRITICAL}
    )
    workers = build_local_worker_options(cluster_spec, device, max_workers)
    cluster = SpecCluster(
        workers={
            index: {"cls": Nanny, "options": worker_options | overrides}
            for index, overrides in enumerate(workers)
        },
        scheduler={"cls": distributed.Scheduler, "options": network_options | _NO_DASHBOARD},
        security=network_options["security"],
        silence_logs=logging.ERROR,
    )
    stack.enter_context(cluster)
    return Cluster(stack.enter_context(Client(cluster, set_as_default=False)), _get_timeout_reason)


def build_local_worker_options(
    cluster_spec: LocalClusterSpec, device: str, max_workers: int
) -> list[dict[str, object]]:
    """Return each worker's thread count and the one GPU that is visible to it."""
    gpu_count = torch.cuda.device_count() if device in ANY_GPU_DEVICES else 0
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_ids = (visible_devices.split(",") if visible_devices else list(map(str, range(gpu_count))))[
        :gpu_count
    ]
    worker_count = min(cluster_spec.workers or len(gpu_ids) or 1, max_workers)
    return [
        {
            "nthreads": max(1, count_usable_cores() // worker_count),
            "env": {"CUDA_VISIBLE_DEVICES": gpu_ids[index % len(gpu_ids)]} if gpu_ids else {},
        }
        for index in range(worker_count)
    ]


@_create_cluster.register
def _(cluster_spec: SlurmClusterSpec, stack: ExitStack, device: str, max_workers: int) -> Cluster:
    sigint_handler = signal.getsignal(signal.SIGINT)
    from dask_jobqueue import SLURMCluster

    if signal.getsignal(signal.SIGINT) != sigint_handler:  # that import makes Ctrl-C exit with 0
        signal.signal(signal.SIGINT, sigint_handler)
    job_name, site_config = f"vidground-{secrets.token_hex(4)}", dask.config.get("jobqueue.slurm")
    # The nodes read their weights from the cache directory, so they can read the keys there too.
    security = _create_tls_keys(
        Path(site_config["shared-temp-directory"] or get_cache_directory() / "dask"), stack
    )
    arguments = ["--memory-limit", "0", "--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
    user_options = site_config["job-extra-directives"]
    overridden_directives = [
        f"{name}=" for name in ("--mem", "--cpus-per-task") if slurm.has_option(user_options, name)
    ]
    try:
        cluster = SLURMCluster(
            job_name=job_name,
            processes=1,
            cores=cluster_spec.cores,
            memory=cluster_spec.memory,
            job_mem=cluster_spec.memory.rstrip("iB"),
            walltime=cluster_spec.time,
            queue=cluster_spec.partition,
            account=cluster_spec.account,
            interface=cluster_spec.interface,
            python=f"{shlex.quote(sys.executable)} -P",
            log_directory=str(slurm.create_log_directory()),
            job_extra_directives=slurm.merge_options(
                slurm.build_gpu_options(cluster_spec.gpus), user_options
            ),
            job_directives_skip=[*site_config["job-directives-skip"], *overridden_directives],
            job_script_prologue=[*site_config["job-script-prologue"], _DISABLE_WORKER_HTTP_ROUTES],
            worker_extra_args=[*site_config["worker-extra-args"], *arguments],
            scheduler_options=_NO_DASHBOARD | site_config["scheduler-options"],
            security=security,
        )
    except RuntimeError as error:  # such as an unknown network interface
        raise InputError(f"Cannot start a Dask scheduler here: {error.__cause__}") from error
    stack.enter_context(cluster)
    slurm.submit_script(cluster.job_script(), "--test-only")  # Dask would only log a rejection
    cluster.scale(jobs=(job_count := min(cluster_spec.jobs, max_workers)))
    log.info("Waiting for the first of %d SLURM jobs named %s.", job_count, job_name)

    def get_abort_reason(seconds_without_workers: float) -> str | None:
        if slurm.has_queued_jobs(job_name):
            return None
        log_directory = slurm.create_log_directory()
        return f"The workers' SLURM jobs have all ended. Their logs are in {log_directory}."

    return Cluster(stack.enter_context(Client(cluster, set_as_default=False)), get_abort_reason)


def _create_tls_keys(parent: Path, stack: ExitStack) -> Security:
    """Create a TLS key in a directory that only this user can read, deleted when `stack` exits."""
    try:
        parent.expanduser().mkdir(parents=True, exist_ok=True)
        directory = Path(stack.enter_context(TemporaryDirectory(dir=parent.expanduser())))
        tls_config = Security.temporary().get_tls_config_for_role("worker")
        paths: dict[str, str] = {}
        for part in ("cert", "key"):
            (directory / part).write_text(tls_config[part])
            paths |= {f"tls_{role}_{part}": str(directory / part) for role in _TLS_ROLES}
    except OSError as error:
        raise InputError(f"Cannot write the TLS key in {parent}: {error.strerror}.") from error
    return Security(require_encryption=True, tls_ca_file=str(directory / "cert"), **paths)


def _get_timeout_reason(seconds_without_workers: float) -> str | None:
    if seconds_without_workers < NO_WORKER_TIMEOUT_SECONDS:
        return None
    return f"The Dask cluster had no running worker for {NO_WORKER_TIMEOUT_SECONDS} s. Start one."
