"""Change detection for records, without reading them."""

import os
from contextlib import suppress

from vidground.storage.backends.base import StorageBackend
from vidground.storage.backends.local import LocalBackend
from vidground.storage.layout.nodes import METADATA_FILE


def list_record_versions(backend: StorageBackend, parent: str) -> dict[str, str]:
    """Return a version for each committed child node of `parent`. Every commit changes it."""
    versions = {}
    if isinstance(backend, LocalBackend):  # a walk would visit each entry's arrays too
        for name in backend.list_directories(parent):
            with suppress(OSError):  # uncommitted; reading the record reports any other cause
                stat = os.stat(f"{backend.location}/{parent}/{name}/{METADATA_FILE}")  # noqa: PTH116
                versions[name] = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ino}"
        return versions
    # Modification times may be whole seconds, so the names of the node's arrays count too.
    for item in backend.walk(parent):
        name, *_, filename = f"/{item.key}".removeprefix(f"/{parent}/").partition("/")
        if filename.endswith(METADATA_FILE):
            version = f"{filename} {item.size_bytes} {item.modified_seconds} "
            versions[name] = versions.get(name, "") + version
    return versions
