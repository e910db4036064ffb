"""The object storage interface. Replacing one object is the only atomic operation."""

import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from vidground.storage.errors import StoreError

PathLike = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"
_TEMPORARY_SUFFIXES = re.compile(r"(\.[0-9a-f]{12}\.partial)+\Z")


def create_temporary_key(key: str) -> str:
    return f"{key}.{uuid.uuid4().hex[:12]}{PARTIAL_SUFFIX}"


def strip_temporary_suffix(key: str) -> str:
    """Invert `create_temporary_key`. Any other key, such as `notes.partial`, is unchanged."""
    return _TEMPORARY_SUFFIXES.sub("", key)


@dataclass(frozen=True)
class ObjectInfo:
    key: str
    size_bytes: int
    modified_seconds: float


class StorageBackend(Protocol):
    @property
    def location(self) -> str: ...
    def get(self, key: str) -> bytes | None: ...
    def put(self, key: str, data: bytes) -> None: ...
    def delete(self, key: str) -> None: ...
    def exists(self, key: str) -> bool: ...
    def list_directories(self, prefix: str) -> list[str]: ...
    def walk(self, prefix: str) -> Iterator[ObjectInfo]: ...
    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Apply an I/O-bound `function` to `items`, with this backend's level of concurrency."""


def open_backend(location: PathLike) -> StorageBackend:
    location_text = os.fspath(location)
    if location_text.startswith("s3://"):
        from vidground.storage.backends.s3 import S3Backend

        return S3Backend(location_text.rstrip("/"))
    if "://" in location_text or location_text.lower().startswith("s3:"):  # Path("s3://a") is s3:/a
        raise StoreError(
            f"Unsupported store location {location_text!r}. Pass a path or an s3:// URL string."
        )
    from vidground.storage.backends.local import LocalBackend

    return LocalBackend(str(Path(location_text).expanduser().absolute()))
