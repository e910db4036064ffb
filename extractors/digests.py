"""Content digests of files, and the stat signatures under which they are cached."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from blake3 import blake3
from platformdirs import user_cache_path


def get_cache_directory() -> Path:
    return Path(os.environ.get("VIDGROUND_CACHE") or user_cache_path("vidground")).expanduser()


def compute_stat_signature(paths: Iterable[Path]) -> str:
    """A hash of each file's size, mtime, ctime and inode, which any write changes."""
    stats = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in map(os.stat, paths)]
    return blake3(repr(stats).encode()).hexdigest(16)


def compute_content_digest(paths: Iterable[Path]) -> str:
    """BLAKE3 of the files' concatenated bytes. For one file, `b3sum` prints the same."""
    digest = blake3()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    return digest.hexdigest()


def get_cached_digest(paths: list[Path]) -> str:
    cache_path = get_cache_directory() / "digests" / compute_stat_signature(paths)
    with suppress(OSError):
        if len(digest := cache_path.read_text()) == 64:
            return digest
    digest = compute_content_digest(paths)
    with suppress(OSError):  # with a read-only cache, the digest is recomputed each time
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.write_text(digest)
    return digest
