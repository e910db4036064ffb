import io
from fractions import Fraction

import pytest
import torch
from torch import nn

from vidground.extractors.errors import WeightsError
from vidground.extractors.weights.checkpoints import load_state_dict_strict, read_state_dict


def build_network():
    return nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3))


def serialize_checkpoint(content, is_zip=False):
    torch.save(content, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
    return file.getvalue()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.pth"


def test_legacy_data_parallel_checkpoint_loads_on_cpu(path, monkeypatch):
    state = build_network().state_dict()
    legacy_state = {f"module.{key}": value for key, value in state.items() if "batches" not in key}
    monkeypatch.setattr("torch.serialization.location_tag", lambda storage: "cuda:3")
    path.write_bytes(
        serialize_checkpoint({"state_dict": legacy_state, "epoch": 50, "best_prec1": 72.6})
    )
    assert b"cuda:3" in path.read_bytes()
    load_state_dict_strict(
        loaded := build_network(), read_state_dict(path, state_key="state_dict"), path
    )
    torch.testing.assert_close(loaded.state_dict(), state)


@pytest.mark.parametrize("is_zip", [False, True])
def test_truncated_checkpoint_is_rejected(path, is_zip):
    content = serialize_checkpoint(build_network().state_dict(), is_zip)
    for length in range(0, len(content), 13):
        path.write_bytes(content[:length])
        with pytest.raises(WeightsError, match="truncated"):
            read_state_dict(path)


@pytest.mark.parametrize(
    "content",
    [
        b"<!DOCTYPE html><title>404</title>",
        b"version https://git-lfs.github.com/spec/v1\n",
        b"Not Found",
        serialize_checkpoint(build_network()),
        serialize_checkpoint({"weight": Fraction(1, 2)}),
    ],
    ids=["page", "lfs", "text", "module", "object"],
)
def test_non_tensor_content_is_rejected(path, content):
    path.write_bytes(content)
    with pytest.raises(WeightsError, match="holds only tensors"):
        read_state_dict(path)


@pytest.mark.parametrize("content", [torch.ones(2), [torch.ones(2)], {"model": {}, "epoch": 1}])
def test_non_state_dict_is_rejected(path, content):
    path.write_bytes(serialize_checkpoint(content))
    with pytest.raises(WeightsError, match="does not hold a state dict"):
        read_state_dict(path)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"1.running_var": None}, "1 missing, such as 1.running_var"),
        ({"2.bias": torch.ones(3)}, "1 unexpected, such as 2.bias"),
        ({"0.bias": torch.ones(4)}, "1 with a different shape, such as 0.bias"),
    ],
)
def test_key_or_shape_mismatch_is_rejected(path, change, message):
    state = {k: v for k, v in (build_network().state_dict() | change).items() if v is not None}
    with pytest.raises(WeightsError, match=message):
        load_state_dict_strict(build_network(), state, path)
