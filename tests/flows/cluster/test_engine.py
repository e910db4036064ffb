"""A Dask cluster joined by address. Its workers are threads, so tests can patch them."""

import json
import os
from contextlib import closing
from importlib.metadata import version

import dask
import pytest
import torch
from distributed import LocalCluster

import vidground
from tests.support.fake_encoders import FakeEncoder, FakeTextEncoder, write_video
from tests.support.processes import wait_until
from tests.support.s3_server import find_free_ports
from vidground.flows.cluster import launcher, worker
from vidground.flows.cluster.engine import ClusterEngine, _WorkerLostError
from vidground.flows.cluster.specs import (
    LocalClusterSpec,
    SchedulerClusterSpec,
    SlurmClusterSpec,
    parse_cluster_spec,
)
from vidground.flows.preparation import prepare_extraction
from vidground.pipeline.extraction.runner import run_plan
from vidground.storage.summary import get_status

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}


def create_threaded_cluster(worker_count):
    with dask.config.set({"distributed.worker.profile.enabled": False}):
        return LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            processes=False,
            memory_limit=0,
            **LOOPBACK,
        )


def run_on_cluster(tmp_path, address, **parameters):
    with closing(prepare_extraction(address, store=tmp_path / "store", **parameters)) as prepared:
        engine = prepared.start_engine()
        return run_plan(prepared.request, prepared.plan, False, engine)


def test_videos_run_longest_first_and_networks_load_once(tmp_path, fake_encoders, monkeypatch):
    videos = tmp_path / "videos"
    write_video(videos / "long.mp4", duration_seconds=9)
    write_video(videos / "medium.mp4", duration_seconds=5)
    large = write_video(videos / "short.mp4", duration_seconds=2, size=(480, 640))
    assert large.stat().st_size > (videos / "long.mp4").stat().st_size
    os.mkfifo(videos / "pipe.mp4")
    write_video(videos / "crashing.mp4", duration_seconds=1)
    labels = {"duration": 1, "timestamps": [[0, 1]], "sentences": ["a grey frame"]}
    (tmp_path / "a.json").write_text(json.dumps({path.stem: labels for path in videos.iterdir()}))
    build_calls, build, call = [], FakeEncoder.build_network, ClusterEngine._call_on_worker
    monkeypatch.setattr(
        FakeEncoder, "build_network", lambda *args: build_calls.append(1) or build(*args)
    )

    def call_or_lose_worker(engine, address, task):
        if task.func is worker.run_job and task.args[1].video.id == "crashing":
            raise _WorkerLostError
        return call(engine, address, task)

    monkeypatch.setattr(ClusterEngine, "_call_on_worker", call_or_lose_worker)
    inputs = {"videos": videos, "annotations": tmp_path / "a.json", "encoders": "toy toy-words"}
    with create_threaded_cluster(1) as cluster:
        report = run_on_cluster(tmp_path, cluster.scheduler_address, **inputs)
        wait_until(lambda: not worker._engine_cache)
    assert (report.extracted, build_calls, report.sentences) == (
        ["long", "medium", "short"],
        [1],
        1,
    )
    store = vidground.open_store(tmp_path / "store")
    failures = {record.video_id: record.failure for record in get_status(store).failures}
    assert failures == report.failed
    assert "4 Dask workers died" in failures["crashing"]
    assert "not a regular file" in failures["pipe"]
    assert store.read("toy", "long").features[0] == pytest.approx([24, 34], abs=2)


@pytest.fixture
def text_inputs(tmp_path, fake_encoders):
    labels = {"v": {"duration": 1, "timestamps": [[0, 1]], "sentences": ["a grey frame"]}}
    (tmp_path / "a.json").write_text(json.dumps(labels))
    return {"annotations": tmp_path / "a.json", "encoders": "toy-words"}


def test_cluster_without_workers_times_out(tmp_path, text_inputs, monkeypatch):
    monkeypatch.setattr(launcher, "NO_WORKER_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr("vidground.flows.cluster.engine.ABORT_CHECK_INTERVAL_SECONDS", 0)
    with (
        create_threaded_cluster(0) as cluster,
        pytest.raises(vidground.InputError, match="no running"),
    ):
        run_on_cluster(tmp_path, cluster.scheduler_address, **text_inputs)


def test_unreachable_or_lost_scheduler_is_reported(tmp_path, text_inputs, monkeypatch):
    monkeypatch.setattr(launcher, "CONNECT_TIMEOUT_SECONDS", 2)
    with pytest.raises(vidground.InputError, match="Cannot connect to a Dask scheduler"):
        run_on_cluster(tmp_path, f"tcp://127.0.0.1:{find_free_ports(1)[0]}", **text_inputs)
    with create_threaded_cluster(1) as cluster:
        prepared = prepare_extraction(
            cluster.scheduler_address, store=tmp_path / "store", **text_inputs
        )
        engine = prepared.start_engine()
    report = run_plan(prepared.request, prepared.plan, False, engine)
    assert "scheduler was lost" in report.stopped


def test_workers_with_different_feature_set_ids_are_rejected(tmp_path, text_inputs, monkeypatch):
    with create_threaded_cluster(1) as cluster:
        prepared = prepare_extraction(
            cluster.scheduler_address, store=tmp_path / "store", **text_inputs
        )
        monkeypatch.setattr(FakeTextEncoder, "revision", 2)
        with pytest.raises(vidground.EncoderError, match="differ from the driver's"):
            prepared.start_engine()
        monkeypatch.setattr(launcher, "version", lambda _: version("no-such-package"))
        with pytest.raises(vidground.InputError, match="vidground is not installed"):
            prepared.start_engine()
    assert not (tmp_path / "store").exists()


def test_local_cluster_has_one_worker_per_gpu_and_divides_cores(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(launcher, "count_usable_cores", lambda: 24)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5,GPU-7f")
    assert launcher.build_local_worker_options(LocalClusterSpec(), "auto", 100) == [
        {"nthreads": 8, "env": {"CUDA_VISIBLE_DEVICES": gpu}} for gpu in ("2", "5", "GPU-7f")
    ]
    assert len(launcher.build_local_worker_options(LocalClusterSpec(), "cuda", 2)) == 2
    assert launcher.build_local_worker_options(LocalClusterSpec(), "cpu", 100) == [
        {"nthreads": 24, "env": {}}
    ]


def test_parse_cluster_spec():
    assert [parse_cluster_spec("auto", gpu_count) for gpu_count in (0, 1, 2)] == [
        None,
        None,
        LocalClusterSpec(),
    ]
    assert parse_cluster_spec("none", 8) is None
    assert parse_cluster_spec("node7:8786", 0) == SchedulerClusterSpec(address="node7:8786")
    assert parse_cluster_spec("slurm:jobs=8,time=1-00:30:00", 0) == SlurmClusterSpec(
        jobs=8, time="1-00:30:00"
    )
