"""The sparse temporal map against the dense reference, in values and gradients."""

import pytest
import torch

from benchmarks.dense_map import DenseMap
from vidground.grounding.models.temporal_map import sparse_convolution
from vidground.grounding.models.temporal_map.layers import CellMap, build_candidate_mask


@pytest.mark.parametrize(("clips", "count"), [(16, 136), (64, 1104), (128, 2548), (256, 5528)])
def test_candidate_counts_match_the_papers(clips, count):
    assert build_candidate_mask(clips, 16).sum() == count


def test_candidate_stride_depends_on_length():
    mask = build_candidate_mask(128, 16)
    for first in range(128):
        for length in range(1, 129 - first):
            step = 1 if length <= 16 else 2 if length <= 32 else 4 if length <= 64 else 8
            assert mask[first, first + length - 1] == (length % step == first % step == 0)


def build_sparse_and_dense_maps(clips, aggregation, width, kernel, layers):
    torch.manual_seed(clips)
    candidates = build_candidate_mask(clips, 4)
    sparse = CellMap(candidates, aggregation, width, kernel, layers)
    for layer in sparse.layers:
        layer.norm.momentum = 1
        torch.nn.init.normal_(layer.norm.bias)
    inputs = torch.rand(3, clips, width)
    sparse(inputs)  # gives batch norm real statistics
    return sparse.eval(), DenseMap(sparse, candidates).eval(), inputs


def assert_close(actual, expected, tolerance=2e-4):
    assert expected.abs().max() > 0
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.mark.parametrize("winograd", [True, False])
@pytest.mark.parametrize(
    "shape",
    [
        (32, "outer", 8, 3, 4),
        (21, "max", 6, 5, 3),
        (13, "outer", 4, 5, 2),
        (16, "max", 4, 9, 2),
        (7, "max", 5, 1, 1),
        (2, "outer", 3, 3, 2),
        (8, "outer", sparse_convolution.MIN_ONEDNN_GRADIENT_CHANNELS, 3, 1),
    ],
)
def test_sparse_map_matches_dense_values_and_gradients(shape, winograd, monkeypatch):
    monkeypatch.setattr(sparse_convolution, "CPU_CHUNK_ELEMENTS", 20_000)
    if not winograd:  # the implementation that a GPU runs
        monkeypatch.setattr(sparse_convolution, "supports_onednn_training", lambda device: False)
    sparse, dense, inputs = build_sparse_and_dense_maps(*shape)
    with torch.no_grad():
        assert_close(sparse(inputs), dense(inputs))

    inputs.requires_grad_()
    expected, actual = dense(inputs), sparse(inputs)
    direction = torch.randn_like(expected)
    weights = [layer.weight for layer in sparse.layers]
    sparse_gradients = torch.autograd.grad(actual, [inputs, *weights], direction)
    dense_gradients = torch.autograd.grad(
        expected, [inputs, *dense.convolutions.parameters()], direction
    )
    assert_close(actual, expected)
    assert_close(sparse_gradients[0], dense_gradients[0])
    for sparse_gradient, dense_gradient in zip(
        sparse_gradients[1:], dense_gradients[1:], strict=True
    ):
        assert_close(sparse_gradient, dense_gradient.flatten(2).permute(2, 1, 0))


def test_folded_weight_cache_is_invalidated_by_load_state_dict():
    sparse, _, inputs = build_sparse_and_dense_maps(16, "outer", 4, 3, 2)
    other, _, _ = build_sparse_and_dense_maps(15, "outer", 4, 3, 2)
    with torch.no_grad():
        before = sparse(inputs)
        sparse.load_state_dict(other.state_dict())
        assert not torch.allclose(sparse(inputs), before)
        assert_close(sparse(inputs), DenseMap(sparse, build_candidate_mask(16, 4)).eval()(inputs))
