"""A direct decoder of the shards that vidground writes. zarr takes several ms to open an array."""

import json

import google_crc32c
import numpy as np
from numpy.typing import NDArray

CHECKSUM_BYTES = 4
_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
_DTYPES = {"float16": "<f2", "float32": "<f4"}


def decode_shard(metadata_json: bytes, shard: bytes) -> NDArray[np.float32] | None:
    """Return the (T, D) array. For another layout, or any damage, return None: zarr decides."""
    try:
        metadata = json.loads(metadata_json)
        (row_count, width), dtype = metadata["shape"], np.dtype(_DTYPES[metadata["data_type"]])
        chunk_rows = metadata["codecs"][0]["configuration"]["chunk_shape"][0]
        chunk_count = -(-row_count // chunk_rows)
        sharding = {"chunk_shape": [chunk_rows, width], "codecs": _CODECS, "index_codecs": _CODECS}
        expected = {
            "zarr_format": 3,
            "node_type": "array",
            "codecs": [
                {"name": "sharding_indexed", "configuration": sharding | {"index_location": "end"}}
            ],
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": [chunk_rows * chunk_count, width]},
            },
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        }
        if metadata != metadata | expected or row_count * width * dtype.itemsize > len(shard):
            return None
        data = np.frombuffer(shard, np.uint8)
        index = _remove_checksum(data[-16 * chunk_count - CHECKSUM_BYTES :]).view("<u8")
        values = np.empty((row_count, width), np.float32)
        for chunk_index, (offset, size) in enumerate(index.reshape(chunk_count, 2).tolist()):
            chunk = _remove_checksum(data[offset : offset + size]).view(dtype)
            destination = values[chunk_index * chunk_rows : (chunk_index + 1) * chunk_rows]
            destination[:] = chunk.reshape(chunk_rows, width)[: len(destination)]
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
        return None
    return values


def _remove_checksum(block: NDArray[np.uint8]) -> NDArray[np.uint8]:
    content, checksum = block[:-CHECKSUM_BYTES], block[-CHECKSUM_BYTES:]
    if google_crc32c.value(content).to_bytes(CHECKSUM_BYTES, "little") != checksum.tobytes():
        raise ValueError("the checksum differs")
    return content
