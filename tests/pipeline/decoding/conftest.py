import pytest
import torch

from tests.support import edge_case_videos
from tests.support.decoding import FrameDecoder


@pytest.fixture(scope="session")
def edge_cases(tmp_path_factory):
    """The directory of edge-case videos, and the expected result of each by file name."""
    directory = tmp_path_factory.mktemp("edge_cases")
    return directory, edge_case_videos.generate_edge_cases(
        directory, tmp_path_factory.mktemp("scratch")
    )


@pytest.fixture(scope="session")
def decoder():
    with FrameDecoder() as decoder:
        yield decoder


@pytest.fixture(autouse=True)
def use_one_torch_thread():
    """As the engine's decoder threads do. More would spin while other tests use the cores."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)
