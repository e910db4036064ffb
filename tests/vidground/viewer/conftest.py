import pytest

from tests.support import color_model, viewer


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("viewer")
    with pytest.MonkeyPatch.context() as patch:
        color_model.register_encoders(patch)
        viewer.create_store(directory)
        yield directory


@pytest.fixture(scope="module")
def base_url(directory):
    with viewer.serve_viewer(directory / "store", directory / "labels.json") as url:
        yield url
