"""Reading the checkpoint format of torch before 1.6, in which most publishers' files are saved.

torch 2.16 refuses it under `weights_only=True`, and `weights_only=False` runs the file's code.
The format is five pickles (magic number, version, system information, content, storage keys),
then for each key a little-endian int64 element count and the storage's bytes.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _TensorUnpickler(pickle.Unpickler):
    """Resolves only the globals of a state dict. `storages` are allocated here and filled later."""

    def __init__(self, file: BinaryIO, storages: dict[str, Tensor], file_bytes: int) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 wrote some of these files
        self.storages, self.remaining_bytes = storages, file_bytes

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch" | "torch.cuda", _ if name in STORAGE_DTYPES:
                return STORAGE_DTYPES[name]
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda data, offset, size, stride, *_: torch.as_strided(
                    data, size, stride, offset
                )
            case "torch._utils", "_rebuild_parameter":
                return lambda data, *_: data
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a checkpoint")

    def persistent_load(self, identifier: Any) -> Tensor:
        _, dtype, key, _, element_count, view = identifier
        if view is not None:
            raise pickle.UnpicklingError(f"storage {key} is a view, which is not supported")
        if key not in self.storages:
            self.remaining_bytes -= element_count * dtype.itemsize
            if self.remaining_bytes < 0:
                raise EOFError(f"storage {key} is larger than the file")
            self.storages[key] = torch.empty(element_count, dtype=dtype, device="cpu")
        return self.storages[key]


def is_legacy_checkpoint(path: Path) -> bool:
    """Whether `path` lacks the zip signature with which every later checkpoint starts."""
    with path.open("rb") as file:
        return file.read(4) != b"PK\x03\x04"


def load_legacy_checkpoint(path: Path) -> Any:
    storages: dict[str, Tensor] = {}
    with path.open("rb") as file:
        pickles = (_TensorUnpickler(file, storages, path.stat().st_size).load() for _ in range(5))
        if next(pickles) != MAGIC_NUMBER:
            raise pickle.UnpicklingError("the file does not start with torch's magic number")
        _, _, content, keys = pickles
        if sorted(keys) != sorted(storages):
            raise pickle.UnpicklingError("the storage keys do not match the tensors")
        for key in keys:
            storage = storages[key]
            element_count = int.from_bytes(file.read(8), "little")
            buffer = storage.view(torch.uint8).numpy().data
            if element_count != len(storage) or file.readinto(buffer) != storage.nbytes:
                raise EOFError(f"storage {key} is truncated")
    return content
