import shutil
import socket
import sys
import tarfile

import pytest

from tests.compatibility.harness import FIXTURE_DIRECTORY


@pytest.fixture(scope="session")
def unpacked_workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("compatibility")
    with tarfile.open(FIXTURE_DIRECTORY / "workspace.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def workspace(unpacked_workspace, tmp_path, monkeypatch):
    """A copy of the files that 4cb957c wrote, as the working directory, with an empty cache."""
    directory = shutil.copytree(unpacked_workspace, tmp_path / "workspace")
    monkeypatch.chdir(directory)
    monkeypatch.setenv("VIDGROUND_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    # The stub of spaCy's model takes precedence over an installed one, which has another digest.
    monkeypatch.syspath_prepend(directory / "site-packages")
    monkeypatch.delitem(sys.modules, "en_core_web_sm", raising=False)
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        mirror_url = f"http://127.0.0.1:{closed_port.getsockname()[1]}"
        monkeypatch.setenv("VIDGROUND_WEIGHTS_MIRROR", mirror_url)
        yield directory
