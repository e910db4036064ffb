import logging

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.fake_encoders import FakeEncoder
from vidground.extractors.runtime import precision
from vidground.extractors.runtime.runner import Runner


class Amplifier(nn.Module):
    """Subtracts `offset` from a linear map of the pixels, which amplifies its rounding error."""

    def __init__(self, offset, gain):
        super().__init__()
        self.linear, self.offset = nn.Linear(12, 12, bias=False), offset
        self.linear.weight.data = gain * (torch.eye(12) + torch.rand(12, 12) / 100)

    def forward(self, windows):
        pixels = windows.flatten(1).float()
        exact = (pixels[:, None] * self.linear.weight.float()).sum(2)
        return self.linear(pixels).float() - self.offset * exact


class AmplifierEncoder(FakeEncoder):
    supports_half_precision = True
    offset: float = 0

    def build_network(self, files):
        return Amplifier(self.offset, self.gain)

    def optimize_network(self, network, device, dtype):
        return network


@pytest.fixture(autouse=True)
def native_bfloat16(monkeypatch):
    monkeypatch.setattr(precision, "has_native_bfloat16", lambda device: True)


def create_windows(high=256):
    return torch.randint(
        high, (5, 1, 2, 2, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    ).unbind()


def test_half_precision_is_kept_where_it_matches_float32(device, caplog):
    runner = Runner(AmplifierEncoder(), device)
    assert len(runner.encode_windows(create_windows())) == 5
    assert runner.provenance["precision"] == {"cpu": "bfloat16", "cuda": "float16"}[device.type]
    assert not caplog.records


def test_inexact_first_batch_selects_a_more_exact_implementation(device, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vidground"), "propagate", True)
    encoder, windows = AmplifierEncoder(offset=0.998), create_windows()
    runner = Runner(encoder, device)
    rows = np.concatenate(runner.encode_windows(windows))
    assert rows == pytest.approx(encoder.load_network()(torch.stack(windows)).numpy(), abs=1e-3)
    assert runner.provenance["precision"] == "float32"
    assert "to eager float32, below 0.999, so it runs in" in caplog.text


def test_overflow_in_a_later_batch_selects_a_wider_format(device, monkeypatch):
    candidates = [precision.Implementation("float16"), precision.EAGER_FLOAT32]
    monkeypatch.setattr(
        "vidground.extractors.runtime.runner.list_implementations", lambda *_: candidates
    )
    runner = Runner(AmplifierEncoder(gain=1000), device)
    runner.encode_windows(create_windows(high=30))
    assert runner.provenance["precision"] == "float16"
    assert 65504 < np.max(runner.encode_windows(create_windows())) < np.inf
    assert runner.provenance["precision"] == "float32"


def test_float32_on_a_gpu_excludes_tf32():
    cuda = torch.device("cuda")
    assert {i.precision for i in precision.list_implementations(cuda, "float32", True)} == {
        "float32"
    }
    backends = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]
    initial_modes = [backend.fp32_precision for backend in backends]
    with precision.EAGER_FLOAT32.activate(cuda):
        assert [backend.fp32_precision for backend in backends] == ["ieee", "ieee"]
    assert [backend.fp32_precision for backend in backends] == initial_modes
