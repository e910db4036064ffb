"""Each optimized CPU layer against the eager one."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from vidground.extractors.encoders.ade20k import compute_frame_shares, compute_frame_shares_by_rows
from vidground.extractors.optimization.convolutions import Convolution
from vidground.extractors.optimization.cpu.onednn import OneDnnConvolution
from vidground.extractors.optimization.cpu.pooling import ShiftedMaxPool
from vidground.extractors.optimization.cpu.winograd import (
    WinogradConvolution,
    build_winograd_matrices,
)
from vidground.extractors.optimization.graph_rewrite import optimize_convolutions

CPU = torch.device("cpu")
ONEDNN = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")


@pytest.fixture(autouse=True)
def enable_seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("tile, kernel", [(4, 3), (2, 5), (4, 4), (2, 3)])
def test_winograd_matrices_compute_a_correlation(tile, kernel):
    to_outputs, to_weights, to_inputs = build_winograd_matrices(tile, kernel)
    weights, inputs = torch.randn(kernel).double(), torch.randn(tile + kernel - 1).double()
    actual = to_outputs @ ((to_weights @ weights) * (to_inputs @ inputs))
    torch.testing.assert_close(actual, inputs.unfold(0, kernel, 1) @ weights)


@pytest.mark.parametrize(
    "convolution_type",
    [
        Convolution,
        pytest.param(OneDnnConvolution, marks=ONEDNN),
        pytest.param(WinogradConvolution, marks=ONEDNN),
    ],
)
def test_convolutions_of_random_geometry_match_eager(convolution_type, monkeypatch):
    monkeypatch.setattr("vidground.extractors.optimization.cpu.winograd.BLOCK_TILES", 8)
    choose = random.Random(0).choice
    for _ in range(60):
        kernel, stride = choose([(3, 1), (7, 2)])
        time = choose([[], [1], [3]])
        inputs = choose([1, 3, 8, 20])
        eager = (nn.Conv3d if time else nn.Conv2d)(
            inputs,
            inputs * choose([1, 4]),
            (*time, kernel, kernel),
            (*(choose([1, 2]) for _ in time), stride, stride),
            [choose(range(size // 2 + 1)) for size in (*time, kernel, kernel)],
            groups=1 if convolution_type is WinogradConvolution else choose([1, inputs]),
            bias=choose([True, False]),
        )
        ceiling = choose([None, torch.inf, 0.5])
        optimized = convolution_type(copy.deepcopy(eager), ceiling, torch.float32)
        for _ in range(2):  # a second shape makes it repack its weights
            sizes = [choose([3, 6]) for _ in time] + [choose(range(7, 30)) for _ in range(2)]
            x = torch.randn(choose([1, 2, 6]), inputs, *sizes)
            expected = eager(x)
            residual = choose([None, torch.randn_like(expected)])
            expected = expected if residual is None else expected + residual
            assert_close(
                optimized(x, residual), expected.clamp(0, ceiling) if ceiling else expected
            )


def test_pools_of_random_geometry_match_eager():
    choose = random.Random(0).choice
    for _ in range(60):
        kernel = [choose([1, 2, 3]) for _ in range(choose([2, 3]))]
        eager = (nn.MaxPool2d if len(kernel) == 2 else nn.MaxPool3d)(
            kernel, [choose([1, 2]) for _ in kernel], [choose([0, size // 2]) for size in kernel]
        )
        x = torch.randn(2, 3, *(choose(range(3, 10)) for _ in kernel))
        assert torch.equal(ShiftedMaxPool(eager)(x), eager(x))


@pytest.mark.parametrize("size", [(40, 56), (37, 50), (5, 7)])
def test_row_wise_class_shares_match_eager(size):
    logits = 30 * torch.randn(150, 5, 7)
    assert_close(
        compute_frame_shares_by_rows(logits, size), compute_frame_shares(logits, size), 1e-6
    )


class ConfigurableNetwork(nn.Module):
    def __init__(self, forward_function):
        super().__init__()
        self.forward_function = forward_function
        self.a, self.b, self.c = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))
        self.mirrored = nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect")
        self.norm, self.relu, self.view = nn.BatchNorm2d(8), nn.ReLU6(), nn.Dropout()
        self.inner = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU())
        for values in (self.norm.running_mean, self.norm.running_var, self.norm.bias):
            values.uniform_(0.5, 1.5)

    def forward(self, x):
        return self.forward_function(self, x)


FORWARD_FUNCTIONS = {
    "residual": lambda m, x: (m.norm(m.b(m.c(y := m.a(x)))) + y).relu(),
    "input as residual": lambda m, x: m.relu(m.a(x) + x),
    "own input as residual": lambda m, x: m.b(y := m.a(x)) + y,
    "view of own input": lambda m, x: m.b(m.view(y := m.a(x))) + y,
    "residual read later": lambda m, x: (m.b(m.c(y := m.a(x))) + y) * y,
    "view read later": lambda m, x: m.view(y := m.a(x)) * (m.b(m.c(y)) + y),
    "later residual": lambda m, x: m.a(x) + m.relu(m.b(x)),
    "output used twice": lambda m, x: m.norm(y := m.a(x)) * y,
    "doubled": lambda m, x: (y := m.a(x)) + y + 1,
    "layer used twice": lambda m, x: m.a(m.norm(m.a(x))),
    "activation first": lambda m, x: m.norm(m.relu(m.a(x))),
    "other padding": lambda m, x: m.norm(m.mirrored(x)),
    "branching": lambda m, x: m.inner(x) if x.sum() > 0 else m.a(x),
}


@pytest.mark.parametrize("onednn", [pytest.param(True, marks=ONEDNN), False])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_rewrite_preserves_the_output(dtype, tolerance, onednn, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: onednn)
    x = torch.rand(2, 8, 6, 5).contiguous(memory_format=torch.channels_last)
    original = x.clone()
    for name, forward_function in FORWARD_FUNCTIONS.items():
        eager = ConfigurableNetwork(forward_function).eval()
        expected = eager(x)
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            actual = optimize_convolutions(eager, CPU, dtype)(x)
        assert (actual - expected).abs().max() < tolerance, name
        assert torch.equal(x, original), name


def test_residual_block_is_fused_into_its_convolutions():
    optimized = optimize_convolutions(
        ConfigurableNetwork(FORWARD_FUNCTIONS["residual"]).eval(), CPU, torch.bfloat16, 1
    )
    assert len(optimized.graph.nodes) == 5
    assert [(m.weight.dtype, m.may_overwrite_residual) for m in optimized.children()] == [
        (torch.float32, False),
        (torch.bfloat16, False),
        (torch.bfloat16, True),
    ]


def test_edge_filter_keeps_a_zero_sum_in_bfloat16():
    eager = nn.Conv2d(3, 16, 3)
    eager.weight.normal_().sub_(eager.weight.mean((2, 3), keepdim=True))
    sums = Convolution(eager, None, torch.bfloat16).weight.float().sum((2, 3))
    assert sums.norm() < eager.weight.bfloat16().float().sum((2, 3)).norm() / 5


def test_other_threads_run_their_networks_during_a_rewrite():
    other, x, actual = nn.Linear(2, 2), torch.ones(2), []

    def forward_function(module, traced):
        with ThreadPoolExecutor(1) as pool:
            actual.append(pool.submit(other, x).result())
        return module.a(traced)

    optimize_convolutions(ConfigurableNetwork(forward_function).eval(), CPU, torch.float32)
    assert torch.equal(actual[0], other(x))


def test_threads_share_a_network_across_shapes():
    eager = nn.Sequential(nn.Conv2d(96, 96, 3), nn.ReLU(), nn.Conv2d(96, 40, 1)).eval()
    inputs = [torch.randn(1, 96, side, 9) for side in [5, 30, 12] * 10]
    expected = [eager(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        actual = pool.map(
            torch.no_grad(optimize_convolutions(eager, CPU, torch.float32).forward), inputs
        )
    for output, expected_output in zip(actual, expected, strict=True):
        assert_close(output, expected_output)
