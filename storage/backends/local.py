"""The local file system backend. `put` writes a temporary file and renames it."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from vidground.storage.backends.base import ObjectInfo, create_temporary_key
from vidground.storage.errors import StoreError

CREATE_ATTEMPTS = 5


@dataclass(frozen=True)
class LocalBackend:
    location: str

    @contextmanager
    def _translate_errors(self, operation: str, key: str) -> Iterator[str]:
        path = f"{self.location}/{key}"
        try:
            yield path
        except OSError as error:
            raise StoreError(f"Cannot {operation} {path}: {error.strerror}.") from error

    def get(self, key: str) -> bytes | None:
        with self._translate_errors("read", key) as path:
            try:
                with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (Path doubles the cost)
                    return file.read()
            except (FileNotFoundError, NotADirectoryError):
                return None

    def put(self, key: str, data: bytes) -> None:
        with self._translate_errors("write", key) as path:
            temporary_path = Path(create_temporary_key(path))
            try:
                with _create_file(temporary_path) as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)

    def delete(self, key: str) -> None:
        with self._translate_errors("delete", key) as path:
            Path(path).unlink(missing_ok=True)
        with suppress(OSError):  # the directory is not empty
            os.removedirs(Path(path).parent)

    def exists(self, key: str) -> bool:
        return os.access(f"{self.location}/{key}", os.F_OK)

    def list_directories(self, prefix: str) -> list[str]:
        with self._translate_errors("list", prefix) as path:
            try:
                return sorted(entry.name for entry in os.scandir(path) if entry.is_dir())
            except FileNotFoundError:
                return []

    def walk(self, prefix: str) -> Iterator[ObjectInfo]:
        """Follows symbolic links. An unlistable directory or a broken link raises StoreError."""
        return self._walk_directory(prefix, (os.path.realpath(f"{self.location}/{prefix}"),))

    def _walk_directory(self, prefix: str, real_paths: tuple[str, ...]) -> Iterator[ObjectInfo]:
        """`real_paths` are the resolved directories from the start of the walk to `prefix`."""
        with self._translate_errors("list", prefix) as path:
            try:
                entries = list(os.scandir(path))
            except (FileNotFoundError, NotADirectoryError):
                return
        for entry in entries:
            key = f"{prefix}/{entry.name}".lstrip("/")
            with self._translate_errors("read", key):
                try:
                    stat = entry.stat()
                except FileNotFoundError:
                    if entry.is_symlink():  # its target may be on an unmounted file system
                        raise
                    continue  # a concurrent writer replaced it
            if not entry.is_dir():
                yield ObjectInfo(key, stat.st_size, stat.st_mtime)
            elif not entry.is_symlink():
                if key != "lost+found":
                    yield from self._walk_directory(
                        key, (*real_paths, f"{real_paths[-1]}/{entry.name}")
                    )
            else:
                target = os.path.realpath(entry.path)
                if not any(Path(visited).is_relative_to(target) for visited in real_paths):
                    yield from self._walk_directory(key, (*real_paths, target))

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return [function(item) for item in items]


def _create_file(path: Path) -> BinaryIO:
    for _ in range(CREATE_ATTEMPTS):  # a concurrent `delete` may remove the empty directory
        with suppress(FileNotFoundError, FileExistsError):
            path.parent.mkdir(parents=True, exist_ok=True)
            return path.open("wb")
    return path.open("wb")
