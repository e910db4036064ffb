from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.support.fake_encoders import FakeTextEncoder
from vidground.extractors.optimization import backend_selection
from vidground.extractors.optimization.graph_rewrite import optimize_convolutions
from vidground.grounding.models.temporal_map.layers import CellMap, build_candidate_mask

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def without_private_operators(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    backend_selection._run_trial.cache_clear()
    yield
    backend_selection._run_trial.cache_clear()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_convolutions_fall_back_to_public_operators(dtype):
    network, x = nn.Sequential(nn.Conv2d(64, 64, 3), nn.ReLU()), torch.rand(1, 64, 8, 8)
    expected = network(x)
    actual = optimize_convolutions(network, CPU, dtype)(x).float()
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=1e-5 if dtype == torch.float32 else 0.02
    )


def test_linear_layers_stay_eager():
    network = FakeTextEncoder().optimize_network(nn.Sequential(nn.Linear(4, 4)), CPU, torch.float32)
    assert type(network[0]) is nn.Linear


def test_temporal_map_trains():
    cell_map = CellMap(build_candidate_mask(32, 32), "outer", width=8, kernel=3, layers=1)
    cell_map(torch.rand(2, 32, 8)).sum().backward()
    assert cell_map.layers[0].weight.grad.abs().sum() > 0
