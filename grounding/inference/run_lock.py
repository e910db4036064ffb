"""The lock that allows one trainer in a run directory."""

import errno
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, SoftFileLock, Timeout

from vidground.pipeline.errors import InputError

LOCK_FILE, MARKER_FILE = ".lock", ".lock.marker"


def acquire_lock(directory: Path) -> AbstractContextManager[object]:
    """Lock with flock or, on a file system without it, with a marker file."""
    path = directory / LOCK_FILE
    try:
        try:
            return FileLock(path).acquire(timeout=0)
        except OSError as error:
            # filelock falls back on ENOSYS only. NFS without a lock daemon returns ENOLCK.
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        path = directory / MARKER_FILE  # the failed attempt left LOCK_FILE behind
        return SoftFileLock(path).acquire(timeout=0)
    except Timeout:
        raise InputError(_describe_holder(path)) from None


def _describe_holder(path: Path) -> str:
    # A marker's first lines are a process id and a host name. flock leaves the file empty.
    lines = path.read_text("utf-8", errors="replace").split() if path.exists() else []
    if len(lines) < 2:
        return f"Another process is training in {path.parent}: it holds the lock {path}."
    return (
        f"The lock {path} belongs to process {lines[0]} on the host {lines[1]}. This file system "
        "has no flock, so a killed run leaves its lock behind. If that process has ended, delete "
        f"{path} and repeat the command."
    )
