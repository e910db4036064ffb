"""The array job's script, under bash. `make test-slurm` runs it under SLURM."""

import os
import random
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import dask
import pytest
from typer.testing import CliRunner

import vidground
from tests.support.fake_encoders import write_video
from tests.support.processes import wait_until
from vidground.cli import build_app
from vidground.flows.cluster import launcher, slurm
from vidground.flows.cluster.slurm import build_script
from vidground.flows.cluster.specs import SlurmClusterSpec
from vidground.flows.preparation import plan_shards
from vidground.pipeline.extraction.planning import ExtractionPlan, Job
from vidground.pipeline.videos.discovery import VideoFile, select_shard

NAME_WITH_METACHARACTERS = """my $HOME's "videos" {0}"""


def invoke_sbatch(*arguments):
    shard_arguments = [] if "--shards" in arguments else ["--shards", "3"]
    return CliRunner().invoke(build_app(), ["sbatch", *shard_arguments, *arguments])


def test_script_quotes_arguments(tmp_path, monkeypatch, fake_encoders):
    monkeypatch.chdir(tmp_path)
    for name in "abcd":
        write_video(tmp_path / NAME_WITH_METACHARACTERS / f"{name}.mp4", duration_seconds=1)
    arguments = [NAME_WITH_METACHARACTERS, "--store", "s", "-e", "toy:side=4", "--workers=2"]
    lines = invoke_sbatch(*arguments, "--sbatch=--comment=a b").stdout.splitlines()
    assert {"#SBATCH --array=0-2", "#SBATCH --gres=gpu:1", "#SBATCH --comment='a b'"} <= {*lines}
    (command,) = [line for line in lines if "--shard" in line]
    assert shlex.split(command)[7:] == ["--device", "cuda", *arguments, "&"]


def list_directives(script):
    return [line.removeprefix("#SBATCH ") for line in script.splitlines() if "#SBATCH" in line]


@pytest.mark.parametrize(
    ("user_option", "overridden_option"),
    [
        ("--mem-per-cpu=4G", "--mem=32G"),
        ("--mem-per-gpu 4G", "--mem=32G"),
        ("--cpus-per-gpu=4", "--cpus-per-task=8"),
        ("-c4", "--cpus-per-task=8"),
        ("--gpus=a100:1", "--gres=gpu:1"),
        ("--gres=gpu:a100:1", "--gres=gpu:1"),
        ("-t 5", "--time=08:00:00"),
        ("--no-requeue", "--requeue"),
        ("--array=0-2%1", "--array=0"),
    ],
)
def test_user_option_replaces_only_the_conflicting_default(
    tmp_path, monkeypatch, fake_encoders, user_option, overridden_option
):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "clip.mp4", duration_seconds=1)
    arguments = ["clip.mp4", "--store", "s", "-e", "toy"]
    defaults = set(list_directives(invoke_sbatch(*arguments).stdout))
    script = invoke_sbatch(*arguments, f"--sbatch={user_option}").stdout
    assert set(list_directives(script)) ^ defaults == {user_option, overridden_option}
    assert ("$SLURM_ARRAY_TASK_ID/3" in script) == user_option.startswith("--array")


def test_other_generic_resources_keep_the_gpu():
    assert slurm.merge_options(["--gres=gpu:1"], ["--gres=tmp:9G"]) == ["--gres=gpu:1,tmp:9G"]
    user_options = ["--gres=tmp:9G", "--gpus=1"]
    assert slurm.merge_options(["--gres=gpu:1"], user_options) == user_options


def test_dask_job_follows_jobqueue_config_and_has_no_http_routes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scripts = []

    def reject_script(script, *options):
        scripts.append(script)
        raise vidground.InputError("rejected")

    monkeypatch.setattr(slurm, "submit_script", reject_script)
    config = {
        "jobqueue.slurm.job-extra-directives": ["--mem-per-cpu=4G", "--gpus=a100:1"],
        "jobqueue.slurm.scheduler-options": {"host": "127.0.0.1"},
        "jobqueue.slurm.shared-temp-directory": str(tmp_path),
    }
    with (
        dask.config.set(config),
        pytest.raises(vidground.InputError, match="rejected"),
        launcher.open_cluster(SlurmClusterSpec(), "auto", 1),
    ):
        pass
    directives = set(list_directives(scripts[0]))
    assert {"--mem-per-cpu=4G", "--gpus=a100:1", "--cpus-per-task=8"} <= directives
    assert not {"--mem=32G", "--gres=gpu:1"} & directives
    assert "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'" in scripts[0]
    assert " tls://" in scripts[0]


def test_submitted_array_has_only_shards_with_work(tmp_path, monkeypatch, fake_encoders):
    monkeypatch.chdir(tmp_path)
    scripts = []
    monkeypatch.setattr(slurm, "submit_script", scripts.append)
    for index in range(4):
        write_video(tmp_path / "videos" / f"{index}.mp4", duration_seconds=1)
    arguments = ["videos", "--store", "s", "-e", "toy", "--shards", "64"]
    assert "--array=0-3" in list_directives(invoke_sbatch(*arguments).stdout)
    vidground.extract("videos", store="s", encoders="toy", shard="1/4")
    invoke_sbatch(*arguments, "--submit")
    assert "--array=0,2-3" in list_directives(scripts[0])
    assert '"$SLURM_ARRAY_TASK_ID/4"' in scripts.pop()
    vidground.extract("videos", store="s", encoders="toy")
    assert "up to date" in invoke_sbatch(*arguments, "--submit").stdout
    assert scripts == []


def test_planned_shards_cover_every_pending_video_and_none_is_empty():
    generator = random.Random(0)
    for _ in range(200):
        videos = [
            VideoFile(str(index), Path(f"{index}.mp4"), generator.choice([0, 1, 5, 1000]), None)
            for index in range(generator.randint(1, 20))
        ]
        pending = generator.sample(videos, generator.randint(0, len(videos)))
        completed = [video for video in videos if video not in pending]
        jobs = [Job(video, ()) for video in pending]
        collisions = dict.fromkeys(jobs[:1], "its id is in use")
        plan = ExtractionPlan({}, jobs[1:], {}, completed, collisions=collisions)
        shard_count, indices = plan_shards(plan, generator.randint(1, 64))
        shards = [set(select_shard(videos, i, shard_count)) & set(pending) for i in indices]
        assert all(shards)
        assert set().union(*shards) == set(pending)


@pytest.mark.parametrize(
    ("invalid_input", "message"),
    [
        (["nowhere"], "no file or"),
        (["--shard", "0/2"], "Leave out --shard"),
        (["--sbatch", "qos=long"], "not an option"),
        (["--sbatch", "--qos=1\nrm"], "not an option"),
        (["--time", "2h"], "time=2h"),
        (["--memory", "32 GB"], "memory=32 GB"),
    ],
)
def test_invalid_input_fails_before_submission(
    tmp_path, monkeypatch, fake_encoders, invalid_input, message
):
    monkeypatch.chdir(tmp_path)
    error = invoke_sbatch("--store", "s", "-e", "toy", *invalid_input, "--submit").exception
    assert isinstance(error, vidground.InputError)
    assert message in str(error)


@pytest.mark.parametrize(
    ("signal_number", "restarts", "requeued"),
    [(signal.SIGUSR1, 0, True), (signal.SIGUSR1, 2, False), (signal.SIGTERM, 0, False)],
)
def test_job_requeues_only_on_time_limit_signal(
    tmp_path, monkeypatch, signal_number, restarts, requeued
):
    programs = {
        "python": "trap 'sleep .2; exit 143' TERM; sleep .2; touch up; while :; do sleep .1; done",
        "scontrol": 'echo "$@" > calls',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    environment = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "1"}
    environment |= {
        "SLURM_RESTART_COUNT": str(restarts),
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
    }
    shell = subprocess.Popen(
        ["bash", "-c", build_script("extract", [], [], max_requeues=2, shard_count=3)],
        env=environment,
    )
    wait_until((tmp_path / "up").exists)
    shell.send_signal(signal_number)
    assert shell.wait(60) == 143
    scontrol_calls = [path.read_text() for path in tmp_path.glob("calls")]
    assert scontrol_calls == (["requeue 7_1\n"] if requeued else [])
