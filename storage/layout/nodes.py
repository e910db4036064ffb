"""Zarr nodes as objects. A node's `zarr.json` is written after its data and deleted before it."""

import hashlib
import json
import math
import re
import shlex
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vidground.storage.backends.base import StorageBackend, strip_temporary_suffix
from vidground.storage.errors import DamagedEntryError, InvalidFeaturesError
from vidground.storage.layout.shards import decode_shard
from vidground.storage.schema import count_missing_keys, from_attributes, to_attributes

METADATA_FILE = "zarr.json"
SHARD_FILE = "c.0.0"
VIDEOS_NODE = "videos"
CHUNK_ROWS = 256

ArrayObjects = dict[str, bytes]  # an array's metadata and shard, by file name

# Separators, characters that object stores alter, and names that Zarr or a file system reserves.
_UNSAFE_CHARACTERS = re.compile(
    r"[%/\\#\x00-\x1f\x7f-\x9f\ud800-\udfff]|^\.|^_(?=_)|^z(?=arr\.json)"
)
_MAX_NAME_BYTES = 255

# The names that vidground gives to nodes. Nodes with any other name are foreign.
SET_NAME = re.compile(r"[A-Za-z0-9][\w.-]*-[0-9a-f]{10}")
PACK_NAME = re.compile(r"[0-9a-f]{16}")
PACK_ARRAYS = ("tokens", "pooled")
CLAIM_NAME = re.compile(r"claim_[0-9a-f]{16}")
_ENTRY_ARRAY_NAME = re.compile(r"features_[0-9a-f]{16}_\d+x\d+")


def get_node_name(video_id: str) -> str:
    """Escape `video_id` into a safe directory name: `a/b` gives `a%2Fb`."""
    name = _UNSAFE_CHARACTERS.sub(lambda match: f"%{ord(match[0]):02X}", video_id)
    if not 0 < len(name.encode()) <= _MAX_NAME_BYTES:
        return f"{name[:40]}%{hashlib.sha256(name.encode()).hexdigest()[:32]}"
    return name


def get_metadata_key(node: str) -> str:
    return f"{node}/{METADATA_FILE}".lstrip("/")


def write_group(backend: StorageBackend, node: str, attributes: dict[str, Any]) -> None:
    document = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    backend.put(get_metadata_key(node), json.dumps(document).encode())


def read_group(backend: StorageBackend, node: str) -> dict[str, Any] | None:
    """Return a group's attributes, or None if it has not been committed."""
    document = backend.get(get_metadata_key(node))
    if document is None:
        return None
    try:
        metadata = json.loads(document)
        if metadata.get("node_type") == "array":
            return {}
        # The attributes are optional in Zarr, so another writer may have omitted them.
        return dict(
            metadata.get("attributes", {}) if "node_type" in metadata else metadata["attributes"]
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _create_metadata_error(backend, node) from error


def is_foreign(record_type: type, attributes: dict[str, Any]) -> bool:
    """Whether a valid Zarr node is another writer's. A record that lacks one key is damaged."""
    return count_missing_keys(record_type, attributes) > 1


def is_own_file(node: str, key: str) -> bool:
    """Whether vidground writes `key` for `node`: its metadata, an array or a temporary file."""
    *directories, name = key.removeprefix(f"{node}/").split("/")
    final_name = strip_temporary_suffix(name)
    if not directories:
        is_claim = name != final_name and bool(CLAIM_NAME.fullmatch(final_name))
        return final_name == METADATA_FILE or is_claim
    array = "/".join(directories)
    is_pack_array = array in PACK_ARRAYS and PACK_NAME.fullmatch(node.rpartition("/")[2])
    is_own_array = bool(is_pack_array or _ENTRY_ARRAY_NAME.fullmatch(array))
    return is_own_array and final_name in (METADATA_FILE, SHARD_FILE)


def read_record[Record](
    backend: StorageBackend, record_type: type[Record], node: str
) -> Record | None:
    """Return the record in a group's attributes, or None if it is uncommitted or foreign."""
    if (attributes := read_group(backend, node)) is None or is_foreign(record_type, attributes):
        return None
    if (record := from_attributes(record_type, attributes)) is None:
        raise _create_metadata_error(backend, node)
    return record


def read_group_or_empty(backend: StorageBackend, node: str) -> dict[str, Any]:
    """Return a group's attributes, or {} if it is absent or damaged and so may be overwritten."""
    try:
        return read_group(backend, node) or {}
    except DamagedEntryError:
        return {}


def write_record(
    backend: StorageBackend,
    node: str,
    record: object,
    stored_attributes: dict[str, Any] | None = None,
) -> None:
    """Commit `record` as a group's attributes, and keep the group's unknown attributes.

    Pass `stored_attributes`, if they have been read already, to save a request.
    """
    if stored_attributes is None:
        stored_attributes = read_group_or_empty(backend, node)
    write_group(backend, node, stored_attributes | to_attributes(record))


def _create_metadata_error(backend: StorageBackend, node: str) -> DamagedEntryError:
    reason = f"{backend.location}/{get_metadata_key(node)} is damaged."
    return DamagedEntryError(reason, f"{_format_repair_hint(backend)}.")


def _format_repair_hint(backend: StorageBackend) -> str:
    return f"Run `vidground verify --repair --store {shlex.quote(backend.location)}`"


def cast_for_storage(values: NDArray[Any], dtype: str, description: str) -> NDArray[Any]:
    """Return `values` cast to `dtype`, after checking that they are (T, D) and stay finite."""
    if values.ndim != 2 or 0 in values.shape:
        raise InvalidFeaturesError(
            f"The features of {description} have shape {values.shape}, not (T, D)."
        )
    with np.errstate(over="ignore"):
        converted = values.astype(dtype, copy=False)
    if np.isfinite(converted).all():
        return converted
    if np.isfinite(values).all():
        raise InvalidFeaturesError(
            f"The features of {description} reach {np.abs(values).max():.3g}, "
            f"which overflows {dtype}. Store them with dtype=float32."
        )
    raise InvalidFeaturesError(f"The features of {description} contain NaN or infinity.")


def write_array(backend: StorageBackend, node: str, values: NDArray[Any], row_axis: str) -> None:
    write_array_objects(backend, node, encode_array(values, row_axis))


def write_array_objects(backend: StorageBackend, node: str, objects: ArrayObjects) -> None:
    for name in (SHARD_FILE, METADATA_FILE):
        backend.put(f"{node}/{name}", objects[name])


def encode_array(values: NDArray[Any], row_axis: str) -> ArrayObjects:
    """Encode (T, D) `values` as checksummed chunks in one shard, so that a write is atomic."""
    import zarr
    from zarr.codecs import Crc32cCodec

    row_count, width = values.shape
    chunk_count = math.ceil(row_count / CHUNK_ROWS)
    chunk_rows = math.ceil(row_count / chunk_count)  # equal sizes, since the last one is padded
    encoded: dict[str, Any] = {}
    zarr.create_array(
        encoded,
        shape=values.shape,
        dtype=values.dtype,
        chunks=(chunk_rows, width),
        shards=(chunk_rows * chunk_count, width),
        compressors=Crc32cCodec(),
        fill_value=np.nan,  # so that other readers see a missing shard as NaN, never as zeros
        chunk_key_encoding={"name": "default", "separator": "."},
        dimension_names=[row_axis, "feature"],
    )[:] = values
    return {name: encoded[name].to_bytes() for name in (SHARD_FILE, METADATA_FILE)}


def read_array(
    backend: StorageBackend, node: str, row_count: int, description: str
) -> NDArray[np.float32]:
    return read_array_objects(backend, node, row_count, description)[1]


def read_array_objects(
    backend: StorageBackend, node: str, row_count: int, description: str
) -> tuple[ArrayObjects, NDArray[np.float32]]:
    """Return the array's stored bytes and its values, after validating both."""

    def create_damage_error(reason: str) -> DamagedEntryError:
        return DamagedEntryError(
            f"The features of {description} are damaged: {reason}.",
            f"{_format_repair_hint(backend)}, then extract again.",
        )

    objects = {}
    for name in (METADATA_FILE, SHARD_FILE):
        data = backend.get(f"{node}/{name}")
        if not data:
            raise create_damage_error(f"{node}/{name} is missing or empty")
        objects[name] = data
    try:
        if (values := decode_shard(objects[METADATA_FILE], objects[SHARD_FILE])) is None:
            values = _decode_with_zarr(objects)
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise create_damage_error(f"{node} fails its checksum or cannot be parsed") from error
    if len(values) != row_count or not np.isfinite(values).all():
        raise create_damage_error(f"{node} has missing rows")
    return objects, values


def _decode_with_zarr(objects: ArrayObjects) -> NDArray[np.float32]:
    import zarr
    from zarr.buffer.cpu import Buffer

    encoded: dict[str, Any] = {name: Buffer.from_bytes(data) for name, data in objects.items()}
    return np.asarray(zarr.open_array(encoded, mode="r", zarr_format=3)[:], dtype=np.float32)


def delete_array(backend: StorageBackend, node: str) -> None:
    for name in (METADATA_FILE, SHARD_FILE):
        backend.delete(f"{node}/{name}")


def delete_node(backend: StorageBackend, node: str) -> None:
    """Delete a group and its arrays. Files that a user added are kept."""
    keys = [item.key for item in backend.walk(node) if is_own_file(node, item.key)]
    for key in sorted(keys, key=lambda key: (key.count("/"), not key.endswith(METADATA_FILE))):
        backend.delete(key)
