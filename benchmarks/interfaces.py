"""I3D on one and on many short clips, through each interface: CLI, Python, make and deployment."""

import argparse
import os
import re
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import ROOT, VIDGROUND, get_benchmark_video, time_process

ENCODER = "i3d:weights=random"
PYTHON_SCRIPT = (
    "import sys, vidground; vidground.extract(sys.argv[1], store=sys.argv[2], encoders=sys.argv[3])"
)


@contextmanager
def run_prefect_server(directory: Path) -> Iterator[None]:
    """Run `vidground serve` on a free port, and point Prefect's CLI at it."""
    shutil.copy(ROOT / "prefect.yaml", directory)
    command = [*VIDGROUND, "serve", "--port", "0"]
    password = f"benchmark:{secrets.token_urlsafe()}"  # the clients run outside `directory`
    os.environ.update(PREFECT_SERVER_API_AUTH_STRING=password, PREFECT_API_AUTH_STRING=password)
    with subprocess.Popen(
        command, cwd=directory, text=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as server:
        assert server.stderr
        try:
            matches = (re.search(r"at (http\S+)\.", line) for line in server.stderr)
            url = next(filter(None, matches))[1]
            home = str(directory / "home")
            os.environ.update(PREFECT_API_URL=f"{url}/api", PREFECT_HOME=home, DO_NOT_TRACK="1")
            yield
        finally:
            server.terminate()
            server.communicate()


def build_command(interface: str, videos: Path, store: Path) -> list[object]:
    parameters = {"videos": videos, "store": store, "encoders": ENCODER}
    commands: dict[str, list[object]] = {
        "command": [*VIDGROUND, "extract", videos, "--store", store, "-e", ENCODER],
        "Python": [sys.executable, "-c", PYTHON_SCRIPT, *parameters.values()],
        "make": [
            *["make", "features", "ANNOTATIONS="],  # override the value inherited from `make bench`
            *(f"{key.upper()}={value}" for key, value in parameters.items()),
        ],
        "deployment": [
            *[sys.executable, "-m", "prefect", "deployment", "run", "extract/sample", "--watch"],
            *(f"--param={key}={value}" for key, value in parameters.items()),
        ],
    }
    return commands[interface]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, nargs="+", default=[1, 60])
    clip_counts = parser.parse_args().clips
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for clip_count in clip_counts:
            (directory / str(clip_count)).mkdir()
            for index in range(clip_count):
                shutil.copy(
                    get_benchmark_video(2.5, 360), directory / str(clip_count) / f"{index}.mp4"
                )

        def measure_interface(interface: str) -> None:
            for clip_count in clip_counts:
                command = build_command(
                    interface,
                    directory / str(clip_count),
                    directory / f"{interface}{clip_count}.zarr",
                )
                seconds = time_process(command, ROOT).wall_seconds
                print(f"{interface}, {clip_count} x 2.5 s of 360p: {seconds:.1f} s", flush=True)

        for interface in ("command", "Python", "make"):
            measure_interface(interface)
        with run_prefect_server(directory):
            measure_interface("deployment")


if __name__ == "__main__":
    main()
