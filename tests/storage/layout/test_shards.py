"""The direct shard decoder, against the arrays that zarr encodes."""

import json

import numpy as np
import pytest

from vidground.storage.layout.nodes import METADATA_FILE, SHARD_FILE, encode_array
from vidground.storage.layout.shards import decode_shard


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (256, 2), (257, 5), (1000, 4)])
def test_decoded_values_equal_the_encoded_ones(shape, dtype):
    expected = np.random.default_rng(0).normal(size=shape).astype(dtype)
    objects = encode_array(expected, "time")
    actual = decode_shard(objects[METADATA_FILE], objects[SHARD_FILE])
    assert actual.dtype == np.float32
    assert np.array_equal(actual, expected)


def test_damage_and_other_layouts_are_not_decoded():
    objects = encode_array(np.ones((257, 1), np.float16), "time")
    metadata, shard = objects[METADATA_FILE], objects[SHARD_FILE]
    for index in range(len(shard)):
        flipped = shard[:index] + bytes([shard[index] ^ 1]) + shard[index + 1 :]
        assert decode_shard(metadata, flipped) is None
        assert decode_shard(metadata, shard[:index]) is None
    for changes in [
        {"shape": [10**12, 1]},
        {"shape": [257]},
        {"data_type": "int16"},
        {"codecs": 1},
    ]:
        assert decode_shard(json.dumps(json.loads(metadata) | changes), shard) is None
    assert decode_shard(metadata.replace(b"little", b"big"), shard) is None
    assert decode_shard(b"[", shard) is None
