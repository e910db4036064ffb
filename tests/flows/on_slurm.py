"""`make test-slurm`: array jobs and Dask workers on a real single-node SLURM."""

import re
import subprocess

import psutil
import pytest

import vidground
from tests.support.fake_encoders import write_video
from tests.support.processes import get_listening_hosts, list_committed_ids, wait_until
from tests.support.slurm_node import start_slurm_node
from vidground.extractors.digests import get_cache_directory
from vidground.storage.summary import get_status

VIDEO_IDS = [f"v{index}" for index in range(8)]
MINIMAL_RESOURCES = ["--gpus", 0, "--cores", 1, "--memory", "2G"]
# Jobs run the installed command. This registers the fake encoders, without delay after a requeue.
SITECUSTOMIZE = """
import os, sys
if "vidground" in sys.orig_argv:
    import tests.support.cli
    if os.environ.get("SLURM_RESTART_COUNT"):
        os.environ["FAKE_ENCODER_DELAY_SECONDS"] = "0"
"""


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with start_slurm_node() as environment, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", environment["SLURM_CONF"])
        daemons = [p for p in psutil.Process().children() if p.name().startswith("slurm")]
        assert all(host.startswith("127.") for host in get_listening_hosts(daemons))
        yield


@pytest.fixture
def start_command(start_module, tmp_path):
    for video_id in VIDEO_IDS:
        write_video(tmp_path / "my videos" / f"{video_id}.mp4", duration_seconds=4)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(SITECUSTOMIZE)

    def start(name, *options, delay_seconds=0):
        inputs = ["my videos", "-e", "toy", "--store", "it's.zarr"]
        site = str(tmp_path / "site")
        return start_module(
            "vidground", name, *inputs, *options, delay_seconds=delay_seconds, PYTHONPATH=site
        )

    return start


def list_queued_jobs():
    return subprocess.check_output(["squeue", "--noheader", "--format=%i"], text=True).split()


def read_logs(tmp_path):
    return "".join(path.read_text() for path in tmp_path.glob("slurm-logs/*"))


def assert_complete(tmp_path):
    store = vidground.open_store(tmp_path / "it's.zarr")
    assert (store.video_ids("toy"), get_status(store).failures) == (VIDEO_IDS, [])


def test_array_job_splits_videos_between_shards(start_command, tmp_path):
    submitter = start_command("sbatch", "--shards", 2, *MINIMAL_RESOURCES, "--submit")
    assert submitter.wait(120) == 0, submitter.stderr_path.read_text()
    wait_until(lambda: not list_queued_jobs())
    assert re.findall(r"Extracted (\d+)", read_logs(tmp_path)) == ["4", "4"]
    assert_complete(tmp_path)


def test_job_stops_and_requeues_before_time_limit(start_command, tmp_path):
    options = ["--time", "00:02:00", "--batch-size", 1, "--submit"]
    assert (
        start_command("sbatch", "--shards", 1, *MINIMAL_RESOURCES, *options, delay_seconds=3).wait(
            120
        )
        == 0
    )
    wait_until(lambda: not list_queued_jobs(), 400)
    assert re.search(r"Stopping\..*Extracted \d.* \d done before", read_logs(tmp_path), re.DOTALL)
    assert_complete(tmp_path)


def test_preempted_job_resumes(start_command, tmp_path):
    assert (
        start_command(
            "sbatch", "--shards", 1, *MINIMAL_RESOURCES, "--submit", delay_seconds=2
        ).wait(120)
        == 0
    )
    wait_until(lambda: list_committed_ids(tmp_path / "it's.zarr"))
    subprocess.run(["scontrol", "requeue", *list_queued_jobs()], check=True)
    wait_until(lambda: not list_queued_jobs(), 400)
    assert re.search(r"Stopping\..*Extracted \d.* \d done before", read_logs(tmp_path), re.DOTALL)
    assert "Failed" not in read_logs(tmp_path)
    assert_complete(tmp_path)


CLUSTER_SPEC = "slurm:jobs=2,gpus=0,cores=1,memory=2G,time=00:10:00,interface=lo"


def test_flow_completes_after_one_worker_job_is_canceled(start_command, tmp_path):
    driver = start_command("flow", "--cluster", CLUSTER_SPEC, delay_seconds=3)
    wait_until(lambda: list_committed_ids(tmp_path / "it's.zarr"))
    subprocess.run(["scancel", list_queued_jobs()[0]], check=True)
    assert driver.wait(300) == 0, driver.stderr_path.read_text()
    assert_complete(tmp_path)
    wait_until(lambda: not list_queued_jobs())
    assert list((get_cache_directory() / "dask").iterdir()) == []  # the run's keys


def test_flow_fails_after_all_worker_jobs_exit(start_command, tmp_path):
    driver = start_command(
        "flow", "--cluster", CLUSTER_SPEC.replace("jobs=2", "jobs=1"), delay_seconds=3
    )
    wait_until(lambda: list_committed_ids(tmp_path / "it's.zarr"))
    subprocess.run(["scancel", *list_queued_jobs()], check=True)
    assert driver.wait(300) == 1
    assert "SLURM jobs have all ended" in driver.stderr_path.read_text()
    assert "Traceback" not in driver.stderr_path.read_text()


def test_sbatch_rejection_is_reported_as_user_error(start_command):
    driver = start_command("flow", "--cluster", f"{CLUSTER_SPEC},partition=nowhere")
    assert driver.wait(120) == 2
    stderr = driver.stderr_path.read_text()
    assert "Error: SLURM rejected the request: sbatch: error: invalid partition" in stderr
