import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.processes import has_exited

REPOSITORY_ROOT = Path(__file__).parents[2]


@pytest.fixture
def start_module(tmp_path):
    """Starts Python modules in tmp_path, with output in `stdout_path` and `stderr_path`."""
    processes = []

    def start(*command, delay_seconds=0.0, **extra_environment):
        environment = (
            os.environ | extra_environment | {"FAKE_ENCODER_DELAY_SECONDS": str(delay_seconds)}
        )
        python_path = os.pathsep.join(
            filter(None, [str(REPOSITORY_ROOT), extra_environment.get("PYTHONPATH")])
        )
        environment |= {"PYTHONPATH": python_path, "OMP_NUM_THREADS": "1", "TMPDIR": str(tmp_path)}
        log_prefix = tmp_path / f"process-{len(processes)}"
        stdout_path, stderr_path = log_prefix.with_suffix(".out"), log_prefix.with_suffix(".err")
        with stdout_path.open("w") as stdout, stderr_path.open("w") as stderr:
            process = psutil.Popen(
                [sys.executable, "-m", *map(str, command)],
                cwd=tmp_path,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        process.stdout_path, process.stderr_path = stdout_path, stderr_path
        processes.append(process)
        return process

    yield start
    for process in processes:
        if not has_exited(process):
            process.kill()
