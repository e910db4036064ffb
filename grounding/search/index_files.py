"""A search index on disk: one immutable, checksummed file for each video, in the user's cache.

A file's name is a hash of everything that its content depends on, so a file is never stale, and
concurrent builders need no lock. A missing or damaged file is rebuilt when it is next read.
"""

import logging
import os
import shutil
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from vidground.extractors.digests import get_cache_directory
from vidground.storage.backends.base import PARTIAL_SUFFIX, create_temporary_key

log = logging.getLogger("vidground.search")

Bytes = NDArray[np.uint8]

INDEX_EXPIRY_SECONDS = 30 * 24 * 3600
PARTIAL_FILE_EXPIRY_SECONDS = 3600
WORD_BYTES = 8


def compute_key(*identity: object) -> str:
    return blake3(repr(identity).encode()).hexdigest(16)


class IndexFiles:
    """A file is its data, zero-padded to whole words, followed by a one-word checksum."""

    def __init__(self, *identity: object) -> None:
        self.directory = get_cache_directory() / "search-index" / compute_key(*identity)
        self._unsaved_data: dict[str, Bytes] = {}

    def read_or_build(self, key: str, build_data: Callable[[], bytes]) -> Bytes:
        """Return the padded data of `key`. Only the operating system caches it in memory."""
        if key in self._unsaved_data:
            return self._unsaved_data[key]
        with suppress(OSError, ValueError), open(f"{self.directory}/{key}", "rb", 0) as file:  # noqa: PTH123
            words = np.frombuffer(file.read(), np.uint64)
            if len(words) and int(words[-1]) == _compute_checksum(key, words[:-1]):
                return words[:-1].view(np.uint8)
        data = build_data()
        words = np.frombuffer(data + bytes(-len(data) % WORD_BYTES), np.uint64)
        self._write_file(key, words)
        return words.view(np.uint8)

    def retain_keys(self, keys: Collection[str]) -> int:
        """Delete other keys' files and expired indexes. Return how many of `keys` have no file."""
        missing_keys, now_seconds = set(keys), time.time()
        self._unsaved_data = {k: v for k, v in self._unsaved_data.items() if k in missing_keys}
        missing_keys -= self._unsaved_data.keys()
        with suppress(OSError):
            os.utime(self.directory)  # records the use
        for path in self.directory.glob("*"):
            if path.name in missing_keys:
                missing_keys.remove(path.name)
                continue
            with suppress(OSError):
                age_seconds = now_seconds - path.stat().st_mtime
                if path.suffix != PARTIAL_SUFFIX or age_seconds > PARTIAL_FILE_EXPIRY_SECONDS:
                    path.unlink()
        for directory in self.directory.parent.glob("[0-9a-f]" * len(self.directory.name)):
            with suppress(OSError):
                if now_seconds - directory.stat().st_mtime > INDEX_EXPIRY_SECONDS:
                    shutil.rmtree(directory)
        return len(missing_keys)

    def _write_file(self, key: str, words: NDArray[np.uint64]) -> None:
        """There is no fsync, since the checksum detects an incomplete file."""
        temporary_path = Path(create_temporary_key(f"{self.directory}/{key}"))
        try:
            self.directory.mkdir(0o700, parents=True, exist_ok=True)  # it may quote transcripts
            with temporary_path.open("wb") as file:
                file.write(words.data)
                file.write(np.uint64(_compute_checksum(key, words)).tobytes())
            temporary_path.replace(self.directory / key)
        except OSError as error:
            if not self._unsaved_data:
                log.warning(
                    "Cannot write the search index to %s: %s. It is kept in memory. Set "
                    "VIDGROUND_CACHE to a writable directory to reuse it between commands.",
                    *(self.directory, error.strerror),
                )
            self._unsaved_data[key] = words.view(np.uint8)
            with suppress(OSError):
                temporary_path.unlink()


def _compute_checksum(key: str, words: NDArray[np.uint64]) -> int:
    """A sum, because every query verifies every file, and a CRC takes as long as the search."""
    return (int(np.add.reduce(words)) + len(words) + int(key, 16)) % 2**64
