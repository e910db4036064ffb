"""A real S3 server on loopback, for tests and benchmarks. It needs SeaweedFS's `weed` on PATH."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from vidground.pipeline.process_lifetime import die_with_parent

BUCKET = "features"
KEY_ID, SECRET_KEY = "dummy-id", "dummy-secret"
SKIP_REASON = "SeaweedFS's `weed` is not on PATH (conda-forge: seaweedfs)"


def replace_aws_environment(monkeypatch, environment):
    """Remove the user's AWS settings, so that a client reaches only the test's server."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


def find_free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


@contextmanager
def run_s3_server(directory):
    """Yield the environment variables of a client for BUCKET, isolated from other AWS settings."""
    directory.mkdir(parents=True, exist_ok=True)
    credentials = [{"accessKey": KEY_ID, "secretKey": SECRET_KEY}]
    user = {"name": "tests", "credentials": credentials, "actions": ["Admin", "Read", "Write"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{s}.port{p}" for s in ("master", "volume", "filer", "s3") for p in ("", ".grpc")]
    ports = dict(zip(names, find_free_ports(len(names)), strict=True))
    command = ["weed", "server", "-ip=127.0.0.1", "-master.telemetry=false", f"-dir={directory}"]
    command += [
        "-s3",
        f"-s3.config={directory}/s3.json",
        "-s3.port.iceberg=0",
        "-master.peers=none",
    ]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=32"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with (directory / "log").open("w") as log_file:
        server = subprocess.Popen(
            command,
            cwd=directory,
            stdout=log_file,
            stderr=log_file,
            preexec_fn=partial(die_with_parent, os.getpid()),
        )
    try:
        _create_bucket(endpoint, server, directory / "log")
        yield {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint,
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "BOTO_CONFIG": os.devnull,
        }
    finally:
        server.kill()
        server.wait()


def _create_bucket(endpoint, server, log_path):
    client = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=endpoint,
        aws_access_key_id=KEY_ID,
        aws_secret_access_key=SECRET_KEY,
        config=Config(retries={"max_attempts": 0}),
    )
    deadline = time.monotonic() + 120
    for request in (
        client.create_bucket,
        partial(client.put_object, Key="ready", Body=b"." * 4096),
    ):
        while True:
            try:
                request(Bucket=BUCKET)
                break
            except (BotoCoreError, ClientError):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(log_path.read_text()[-2000:]) from None
                time.sleep(0.2)
