"""create-venv.sh, with a PATH that has no Python and a stub in place of uv."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "create-venv.sh"
VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def run_script(project, *arguments):
    command = [shutil.which("sh"), SCRIPT, *arguments]
    environment = {"PATH": str(project / "bin")}
    return subprocess.run(
        command, cwd=project, env=environment, capture_output=True, text=True, timeout=120
    )


@pytest.fixture
def project(tmp_path):
    """A checkout whose .venv has Python 3.11."""
    (tmp_path / ".python-version").write_text(f"{VERSION}\n")
    write_script(tmp_path / ".venv/bin/python", "echo 3.11")
    write_script(tmp_path / f"bin/python{VERSION}", "exit 127")  # a pyenv shim
    for name in ("cat", "date", "mv"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return tmp_path


def test_uv_installs_python_and_the_old_venv_is_renamed_once(project):
    write_script(
        project / "bin/uv",
        f"""case $2 in
        install) : >installed ;;
        find) test -e installed && echo "{sys.executable}" ;;
        esac""",
    )
    result = run_script(project)
    assert result.returncode == 0, result.stderr
    assert f"version = {VERSION}." in (project / ".venv/pyvenv.cfg").read_text()
    (backup_directory,) = project.glob(".venv.old-*")
    assert backup_directory.name in result.stderr
    assert "echo 3.11" in (backup_directory / "bin/python").read_text()

    (project / "bin/uv").unlink()
    assert run_script(project).returncode == 0
    assert list(project.glob(".venv.old-*")) == [backup_directory]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "Cannot get Python 3.99 with uv"),
        (["missing-python"], "PYTHON=missing-python does not run"),
        ([sys.executable], f"is Python {VERSION}; vidground needs 3.99"),
    ],
    ids=["download-fails", "missing", "too-old"],
)
def test_failure_leaves_the_old_venv_unchanged(project, arguments, expected_message):
    (project / ".python-version").write_text("3.99\n")
    write_script(project / "bin/uv", 'test "$1" = --version')
    result = run_script(project, *arguments)
    assert result.returncode == 2
    assert expected_message in result.stderr
    assert "echo 3.11" in (project / ".venv/bin/python").read_text()
