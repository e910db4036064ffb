from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import pytest

from tests.support.tiny_models import save_glove


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The directory that a weights mirror on loopback serves. The cache starts empty."""
    directory = tmp_path / "mirror"
    directory.mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("VIDGROUND_WEIGHTS_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("VIDGROUND_CACHE", str(tmp_path / "cache"))
        yield directory
        server.shutdown()


@pytest.fixture
def glove(tmp_path):
    """The path of a small GloVe file, and its vectors by word."""
    return tmp_path / "glove.6B.300d.txt", save_glove(tmp_path / "glove.6B.300d.txt")
