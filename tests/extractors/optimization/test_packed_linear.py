import pytest
import torch
from torch import nn

from vidground.extractors.optimization.backend_selection import supports_onednn_linear
from vidground.extractors.optimization.cpu.onednn import PackedLinear, pack_linears


@pytest.mark.skipif(not supports_onednn_linear(torch.device("cpu")), reason="needs oneDNN on x86")
@pytest.mark.parametrize("shape", [(24,), (1, 24), (3, 5, 24), (2, 3, 70, 24)])
@pytest.mark.parametrize("bias", [True, False])
def test_packed_linear_matches_eager(shape, bias):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(24, 37, bias), nn.GELU("tanh")).requires_grad_(False)
    inputs = torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))  # not contiguous
    expected = network(inputs)
    pack_linears(network, torch.float32)
    assert isinstance(network[0], PackedLinear)
    torch.testing.assert_close(network(inputs), expected)
    network[0].gelu = "tanh"
    torch.testing.assert_close(network[0](inputs), expected)
