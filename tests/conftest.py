import gc
import socket
from pathlib import Path

import pytest

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"

# As in the command line: the default rescans the libraries' long-lived objects far more often.
gc.set_threshold(50_000)


def pytest_collection_modifyitems(items):
    """The browser tests mostly wait, so they run first, while other workers can use the CPU."""
    items.sort(key=lambda item: item.path.name != "test_pages.py")


@pytest.fixture(scope="session")
def shared_data():
    """The directory of third-party datasets, which cannot be committed to this repository."""
    if not (SHARED_DIRECTORY / "data").is_dir():
        pytest.skip(f"third-party test data is not at {SHARED_DIRECTORY / 'data'}")
    return SHARED_DIRECTORY / "data"


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Use a temporary cache, and a weights mirror on loopback that refuses connections."""
    with pytest.MonkeyPatch.context() as patch, socket.socket() as unlistened_socket:
        unlistened_socket.bind(("127.0.0.1", 0))
        port = unlistened_socket.getsockname()[1]
        patch.setenv("VIDGROUND_WEIGHTS_MIRROR", f"http://127.0.0.1:{port}")
        patch.setenv("VIDGROUND_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def fake_encoders(monkeypatch):
    """Register the encoders of tests/support/fake_encoders.py."""
    from tests.support.fake_encoders import FAKE_ENCODERS
    from vidground.extractors.registry import get_encoder_types

    for name, encoder_type in FAKE_ENCODERS.items():
        monkeypatch.setitem(get_encoder_types(), name, encoder_type)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's directory. The test starts and ends with none of its classes imported."""
    from tests.support.plugins import UserProject

    project = UserProject(tmp_path / "project", monkeypatch)
    yield project
    project.reset_imports()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this machine has no GPU")
    return torch.device(request.param)
