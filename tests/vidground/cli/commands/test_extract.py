"""`vidground extract` under signals, concurrent runs and write errors, and its dry run."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import vidground
from tests.support.fake_encoders import write_video
from tests.support.processes import has_exited, list_committed_ids, wait_until
from vidground.storage.integrity import verify_store

REPOSITORY_ROOT = Path(__file__).parents[4]
VIDEO_IDS = [f"v{index}" for index in range(4)]


@pytest.fixture
def start_extract(tmp_path):
    for index, video_id in enumerate(VIDEO_IDS):
        write_video(
            tmp_path / "videos" / f"{video_id}.mp4", duration_seconds=12, initial_brightness=index
        )
    processes = []

    def start(*options, delay_seconds=0.0, encoder="toy:side=64", **popen_options):
        command = [
            sys.executable,
            "-m",
            "tests.support.fake_encoders",
            "extract",
            tmp_path / "videos",
            "--json",
        ]
        command += ["--store", tmp_path / "store", "-e", encoder, "--workers", "1", *options]
        environment = os.environ | {
            "FAKE_ENCODER_DELAY_SECONDS": str(delay_seconds),
            "OMP_NUM_THREADS": "1",
        }
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(
            psutil.Popen(command, cwd=REPOSITORY_ROOT, env=environment, **pipes, **popen_options)
        )
        return processes[-1]

    yield start
    for process in processes:
        if process.poll() is None:
            process.kill()


def wait_for_report(process):
    stdout, stderr = process.communicate(timeout=120)
    assert "Traceback" not in stderr
    return process.returncode, json.loads(stdout)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_killed_run_leaves_no_orphan_and_rerun_resumes(start_extract, tmp_path, signal_number):
    driver = start_extract(delay_seconds=0.2)
    wait_until(lambda: list_committed_ids(tmp_path / "store"))
    (decoder,) = driver.children()
    decoder.suspend()  # even an unresponsive decoder must exit
    driver.send_signal(signal_number)
    driver.wait(60)
    wait_until(lambda: has_exited(decoder))
    committed_ids = list_committed_ids(tmp_path / "store")
    assert 0 < len(committed_ids) < len(VIDEO_IDS)

    exit_code, report = wait_for_report(start_extract())
    assert (exit_code, report["skipped"], sorted(committed_ids + report["extracted"])) == (
        0,
        committed_ids,
        VIDEO_IDS,
    )
    assert verify_store(vidground.open_store(tmp_path / "store")).damaged == {}


@pytest.mark.parametrize(
    ("signal_number", "expected_reason"), [(signal.SIGSEGV, "crashed"), (signal.SIGSTOP, "hung")]
)
def test_decoder_crash_or_hang_fails_only_one_video(
    start_extract, tmp_path, signal_number, expected_reason
):
    # Far more frames than the decoder can buffer, so that it is still busy at the signal.
    for video_id in VIDEO_IDS:
        write_video(tmp_path / "videos" / f"{video_id}.mp4", duration_seconds=120)
    driver = start_extract("--decoder-timeout", "4", delay_seconds=0.02)
    wait_until(lambda: list_committed_ids(tmp_path / "store"))
    driver.children()[0].send_signal(signal_number)
    exit_code, report = wait_for_report(driver)
    ((failed_id, message),) = report["failed"].items()
    assert (exit_code, sorted([failed_id, *list_committed_ids(tmp_path / "store")])) == (
        1,
        VIDEO_IDS,
    )
    assert expected_reason in message
    command = [sys.executable, "-m", "vidground", "status", "--store", tmp_path / "store"]
    assert message in subprocess.check_output(command, cwd=REPOSITORY_ROOT, text=True)


def test_concurrent_runs_fill_one_store(start_extract, tmp_path):
    processes = [start_extract(delay_seconds=0.02) for _ in range(3)]
    assert [wait_for_report(process)[0] for process in processes] == [0, 0, 0]
    store = vidground.open_store(tmp_path / "store")
    first_rows = [store.read("toy", video_id).features[0] for video_id in VIDEO_IDS]
    assert np.array(first_rows) == pytest.approx(np.arange(4)[:, None] + [4, 14], abs=2)
    verification = verify_store(store, litter_age_seconds=0)
    assert (verification.checked_count, verification.damaged, verification.orphaned_files) == (
        4,
        {},
        [],
    )


def test_write_error_aborts_run_without_partial_entry(start_extract, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    write_video(tmp_path / "videos" / "long.mp4", duration_seconds=60)
    exit_code, report = wait_for_report(
        start_extract(encoder="toy:repeats=100", preexec_fn=limit_file_size)
    )
    assert exit_code == 1
    assert "File too large" in report["stopped"]
    verification = verify_store(vidground.open_store(tmp_path / "store"), litter_age_seconds=0)
    assert (
        "long" in list_committed_ids(tmp_path / "store"),
        verification.damaged,
        verification.orphaned_files,
    ) == (False, {}, [])


def test_dry_run_prints_estimate_and_writes_nothing(run_cli, tmp_path, fake_encoders):
    write_video(tmp_path / "videos" / "good.mp4", duration_seconds=3)
    (tmp_path / "videos" / "bad.mp4").write_text("<html>")
    arguments = ["extract", tmp_path / "videos", "--store", tmp_path / "store", "-e", "toy"]
    exit_code, stdout, _ = run_cli(*arguments, "--dry-run")
    assert exit_code == 0
    assert "Remaining:     2 videos (3.0 s), 0 sentences" in stdout
    assert "Unreadable:    bad: " in stdout
    estimate = json.loads(run_cli(*arguments, "--dry-run", "--json")[1])
    assert (estimate["videos_left"], list(estimate["unreadable"])) == (2, ["bad"])
    assert not (tmp_path / "store").exists()
