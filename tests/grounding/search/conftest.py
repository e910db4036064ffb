import pytest

from tests.support import color_model


@pytest.fixture
def color_encoders(monkeypatch, tmp_path):
    """Register the color model, and use an empty working directory and cache."""
    color_model.register_encoders(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VIDGROUND_CACHE", str(tmp_path / "cache"))
