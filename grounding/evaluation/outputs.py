"""The rule for output files: a command replaces only an earlier output of the same type."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from vidground.pipeline.errors import InputError
from vidground.storage.backends.base import PathLike
from vidground.storage.backends.local import LocalBackend

MAX_FILE_BYTES = 1 << 30


@dataclass(frozen=True)
class OutputType:
    """`matches` tells whether a file's content is an output of `command`."""

    command: str
    matches: Callable[[bytes], bool]

    def validate_path(self, output: PathLike) -> Path:
        """Return the resolved path, which must be writable and new, empty or of this type."""
        path = Path(os.path.realpath(Path(output).expanduser()))
        try:
            directory = next((parent for parent in path.parents if parent.exists()), path)
            if path.is_dir() or not (directory.is_dir() and os.access(directory, os.W_OK)):
                raise InputError(
                    f"Cannot write the file {output}. Use a path in a writable directory."
                )
            if os.path.lexists(path) and not self._is_replaceable(path):
                raise InputError(
                    f"{output} exists and is not an output of `{self.command}`, so it is not "
                    "replaced. Choose another path, or delete the file."
                )
        except OSError as error:
            raise InputError(f"Cannot write the file {output}: {error.strerror}.") from error
        return path

    def write_file(self, output: PathLike, data: bytes) -> None:
        """Validate `output`, and write it atomically."""
        path = self.validate_path(output)
        LocalBackend(str(path.parent)).put(path.name, data)

    def _is_replaceable(self, path: Path) -> bool:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            return False
        try:
            return not (data := path.read_bytes()) or self.matches(data)
        except (InputError, ValueError, RecursionError):  # it does not parse
            return False
