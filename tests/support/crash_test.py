"""Concurrent writers fill one store while they are killed at random and a reader validates it."""

import os
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

from tests.support.fake_encoders import write_video
from tests.support.processes import has_exited, wait_until
from vidground.storage.errors import NotStoredError
from vidground.storage.integrity import verify_store
from vidground.storage.store import open_store

REPOSITORY_ROOT = Path(__file__).parents[2]
ENCODER = "toy:repeats=64"
WRITE_DELAY_SECONDS = 0.15
BATCH_DELAY_SECONDS = 0.5
COMMAND_PATTERNS = {
    "driver": "tests.support.cli",
    "decoder": "decoding.worker.main",
    "worker": "spawn_main",
}


@dataclass
class TrialStatistics:
    kill_counts: Counter = field(default_factory=Counter)
    read_count: int = 0  # of entries, while the writers ran


class Writer:
    """A command that is restarted until it exits with code 0."""

    def __init__(self, arguments, directory):
        directory.mkdir(parents=True)
        self.arguments, self.directory, self.marker_path = arguments, directory, directory / "mark"
        self.start()

    def start(self):
        self.marker_path.unlink(missing_ok=True)
        environment = os.environ | {
            "OMP_NUM_THREADS": "1",
            "TMPDIR": str(self.directory),
            "FAKE_ENCODER_DELAY_SECONDS": str(BATCH_DELAY_SECONDS),
            "WRITE_DELAY_SECONDS": str(WRITE_DELAY_SECONDS),
            "WRITE_MARKER_PATH": str(self.marker_path),
        }
        command = [sys.executable, "-m", "tests.support.cli", *map(str, self.arguments)]
        with (self.directory / "log").open("a") as log:
            self.process = psutil.Popen(
                command, cwd=REPOSITORY_ROOT, env=environment, stdout=log, stderr=log
            )

    def poll_and_restart(self):
        exit_code = self.process.poll()
        assert exit_code in (None, 0, 1, -9), (self.directory / "log").read_text()
        if exit_code:
            self.start()
        return exit_code == 0

    def kill(self, role):
        """Return whether a process was killed: `role` must exist, and be in a commit."""
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            if time.time() - self.marker_path.stat().st_mtime > WRITE_DELAY_SECONDS:
                return False
            for process in [self.process, *self.process.children(recursive=True)]:
                if COMMAND_PATTERNS[role] in " ".join(process.cmdline()):
                    orphans = process.children(recursive=True)
                    process.kill()
                    self.marker_path.unlink()
                    wait_until(lambda orphans=orphans: all(map(has_exited, orphans)), 60)
                    return True
        return False


def write_videos(directory, video_count):
    for index in range(video_count):
        write_video(
            directory / f"v{index:04}.mp4", duration_seconds=3 + index % 2, initial_brightness=index
        )


def run_trial(
    videos, reference_store, location, scratch_directory, max_kills, writer_count, with_dask, seed
):
    """Assert that the store at `location` ends equal to `reference_store`, a Store of `videos`.

    Each pair of writers has the same shard, so they race for the same entries. Killing stops
    after `max_kills`, or when all writers have finished.
    """
    rng, statistics, stop_event = random.Random(seed), TrialStatistics(), threading.Event()
    expected = {
        video_id: reference_store.read("toy", video_id)
        for video_id in reference_store.video_ids("toy")
    }
    commands = [["extract"] for _ in range(writer_count)]
    if with_dask:
        commands[0] = ["flow", "--cluster", "local"]
    common_arguments = [videos, "--store", location, "-e", ENCODER, "--workers", 1, "--shard"]
    running = [
        Writer(
            [*command, *common_arguments, f"{index // 2}/{(writer_count + 1) // 2}"],
            scratch_directory / str(index),
        )
        for index, command in enumerate(commands)
    ]
    roles = [role for role in COMMAND_PATTERNS if with_dask or role != "worker"]
    role = rng.choice(roles)
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read_until_stopped, stop_event, location, expected, statistics)
        try:
            while unfinished := [writer for writer in running if not writer.poll_and_restart()]:
                if reader.done():
                    reader.result()
                time.sleep(rng.uniform(0.02, 0.3))
                if role == "worker" and running[0] not in unfinished:
                    role = rng.choice(roles)
                if statistics.kill_counts.total() < max_kills and rng.choice(unfinished).kill(role):
                    statistics.kill_counts[role] += 1
                    role = rng.choice(roles)
        finally:
            stop_event.set()
            for writer in running:
                with suppress(psutil.NoSuchProcess):
                    writer.process.kill()
        reader.result()

    store = open_store(location)
    assert verify_store(store, repair=True, litter_age_seconds=0).damaged == {}
    assert list_keys(store) == list_keys(reference_store)
    for video_id, rows in expected.items():
        assert_rows_equal(store.read("toy", video_id), rows)
    for writer in running:
        assert "Traceback" not in (log := (writer.directory / "log").read_text()), log
    return statistics


def read_until_stopped(stop_event, location, expected, statistics):
    """Read each entry as soon as it appears, and one random earlier entry per iteration."""
    store, read_ids, rng = None, set(), random.Random(0)
    while not stop_event.wait(0.1):
        with suppress(NotStoredError):  # the store or the feature set does not exist yet
            store = store or open_store(location)
            feature_set = store.get_feature_set("toy")
            listed_ids = set(store.backend.list_directories(feature_set.id))
            for video_id in [
                *(listed_ids - read_ids),
                *rng.sample(sorted(read_ids), min(len(read_ids), 1)),
            ]:
                try:
                    assert_rows_equal(store.read(feature_set, video_id), expected[video_id])
                except NotStoredError:
                    assert video_id not in read_ids
                else:
                    read_ids.add(video_id)
                    statistics.read_count += 1


def assert_rows_equal(actual, expected):
    assert np.array_equal(actual.features, expected.features)
    assert np.array_equal(actual.spans_seconds, expected.spans_seconds)


def list_keys(store):
    return sorted(item.key for item in store.backend.walk(""))
