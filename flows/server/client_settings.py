"""Passes a server's URL and password to Prefect's command line, which reads ./.env."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

from vidground.pipeline.errors import InputError

DOTENV_PATH = Path(".env")

_LINE_SUFFIX = b" # written by `vidground serve`, and removed when it exits\n"


@contextmanager
def publish_client_settings(settings: Mapping[str, str]) -> Iterator[None]:
    """Append `settings` to ./.env, with mode 0600, until the context exits.

    The user's own lines are preserved, and overridden meanwhile. Those of a killed server are
    removed. The values must need no quoting.
    """
    new_lines = [f"{name}={value}".encode() + _LINE_SUFFIX for name, value in settings.items()]
    user_lines = [line for line in _read_lines() if not line.endswith(_LINE_SUFFIX)]
    _write_lines(user_lines + new_lines)
    try:
        yield
    finally:
        _write_lines([line for line in _read_lines() if line not in new_lines])


def _read_lines() -> list[bytes]:
    try:
        if not DOTENV_PATH.exists():
            return []
        if not DOTENV_PATH.is_file():
            raise InputError(f"{DOTENV_PATH.absolute()} is not a regular file. Rename it.")
        lines = DOTENV_PATH.read_bytes().splitlines(keepends=True)
    except OSError as error:
        raise InputError(f"Cannot read {DOTENV_PATH.absolute()}: {error.strerror}.") from error
    return [line if line.endswith(b"\n") else line + b"\n" for line in lines]


def _write_lines(lines: list[bytes]) -> None:
    """Replace the file, since `chmod` would not revoke another user's open file descriptor."""
    path = DOTENV_PATH.resolve()
    try:
        if not lines and not DOTENV_PATH.is_symlink():
            path.unlink(missing_ok=True)
            return
        with NamedTemporaryFile(dir=path.parent, prefix=".env.", delete_on_close=False) as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
            Path(file.name).replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
