import io
import os
import pickle
import pickletools
import sys

import pytest
import torch
from torch import nn

from vidground.extractors.errors import WeightsError
from vidground.extractors.weights.checkpoints import read_state_dict
from vidground.extractors.weights.legacy_checkpoints import (
    MAGIC_NUMBER,
    STORAGE_DTYPES,
    load_legacy_checkpoint,
)

CONTENT_INDEX, KEYS_INDEX, DATA_INDEX = 3, 4, 5


def serialize_sections(content):
    """The legacy checkpoint of `content`, split into its five pickles and the storage data."""
    torch.save(content, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    file.seek(0)
    sections = []
    for _ in range(DATA_INDEX):
        start = file.tell()
        for _ in pickletools.genops(file):
            pass
        sections.append(file.getvalue()[start : file.tell()])
    return [*sections, file.read()]


def write_checkpoint(path, sections):
    path.write_bytes(b"".join(sections))
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "legacy.pth"


@pytest.fixture
def sections():
    return serialize_sections({"weight": torch.arange(6.0).view(2, 3), "bias": torch.ones(2)})


@pytest.mark.parametrize("dtype", STORAGE_DTYPES.values(), ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)], ids=str)
def test_tensor_round_trips(path, dtype, shape):
    expected = torch.randint(-100, 100, shape).to(dtype)
    actual = load_legacy_checkpoint(write_checkpoint(path, serialize_sections(expected)))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_views_keep_their_offsets_strides_and_shared_storage(path):
    base = torch.arange(24.0).view(4, 6)
    expected = {"transposed": base.T, "slice": base[1:, 2::2], "expanded": base[3].expand(2, 6)}
    actual = load_legacy_checkpoint(write_checkpoint(path, serialize_sections(expected)))
    torch.testing.assert_close(actual, expected, check_stride=True)
    assert len({tensor.untyped_storage().data_ptr() for tensor in actual.values()}) == 1


def test_training_checkpoint_keeps_parameters_and_metadata(path):
    network = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    content = {"state_dict": network.state_dict(keep_vars=True), "epoch": 50, "arch": "résnet"}
    actual = load_legacy_checkpoint(write_checkpoint(path, serialize_sections(content)))
    torch.testing.assert_close(actual.pop("state_dict"), network.state_dict())
    assert actual == {"epoch": 50, "arch": "résnet"}


@pytest.mark.parametrize("section_index", range(DATA_INDEX))
@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_other_global_is_rejected_without_calling_it(path, sections, section_index, protocol):
    marker_directory = path.with_name("marker")

    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(marker_directory),)

    sections[section_index] = pickle.dumps(CreatesDirectory(), protocol)
    write_checkpoint(path, sections)
    with pytest.raises(pickle.UnpicklingError, match="mkdir is not allowed"):
        load_legacy_checkpoint(path)
    with pytest.raises(WeightsError, match="holds only tensors"):
        read_state_dict(path)
    assert not marker_directory.exists()


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("unimported_module", "FloatStorage"),
        ("collections", "Counter"),
        ("collections", "OrderedDict.fromkeys"),
        ("torch", "load"),
        ("torch._utils", "_rebuild_parameter_with_state"),
    ],
)
def test_other_global_is_rejected_without_importing_it(path, sections, monkeypatch, module, name):
    path.with_name("unimported_module.py").write_text("FloatStorage = None\n")
    monkeypatch.syspath_prepend(path.parent)
    sections[CONTENT_INDEX] = pickle.GLOBAL + f"{module}\n{name}\n".encode() + pickle.STOP
    with pytest.raises(pickle.UnpicklingError, match=f"{module}.{name} is not allowed"):
        load_legacy_checkpoint(write_checkpoint(path, sections))
    assert "unimported_module" not in sys.modules


def test_file_truncated_at_any_offset_is_rejected(path, sections):
    data = b"".join(sections)
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises((EOFError, pickle.UnpicklingError)):
            load_legacy_checkpoint(path)


def test_storage_larger_than_the_file_is_rejected_before_allocation(path, monkeypatch):
    sections = serialize_sections(torch.zeros(10_000))
    monkeypatch.setattr(torch, "empty", None)
    with pytest.raises(EOFError, match="larger than the file"):
        load_legacy_checkpoint(write_checkpoint(path, sections[:DATA_INDEX]))


def test_wrong_element_count_is_rejected(path, sections):
    sections[DATA_INDEX] = (1).to_bytes(8, "little") + sections[DATA_INDEX][8:]
    with pytest.raises(EOFError, match="truncated"):
        load_legacy_checkpoint(write_checkpoint(path, sections))


def test_storage_without_data_is_rejected(path, sections):
    """Its tensor would hold uninitialized memory."""
    sections[KEYS_INDEX] = pickle.dumps(pickle.loads(sections[KEYS_INDEX])[:-1])
    with pytest.raises(pickle.UnpicklingError, match="keys do not match"):
        load_legacy_checkpoint(write_checkpoint(path, sections))


def test_wrong_magic_number_is_rejected(path, sections):
    sections[0] = pickle.dumps(MAGIC_NUMBER + 1)
    with pytest.raises(pickle.UnpicklingError, match="magic number"):
        load_legacy_checkpoint(write_checkpoint(path, sections))
