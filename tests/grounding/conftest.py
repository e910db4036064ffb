import pytest

from tests.support.synthetic_dataset import create_synthetic_dataset


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    return create_synthetic_dataset(tmp_path_factory.mktemp("dataset"))


@pytest.fixture
def no_plots(monkeypatch):
    """Disable plotting, which takes longer than a tiny training run."""
    monkeypatch.setattr("vidground.grounding.training.runner.plot_curves", lambda *arguments: b"")
