"""The weight source protocol, and checkpoints downloaded from their publishers' URLs."""

import logging
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

from vidground.extractors.digests import compute_stat_signature, get_cache_directory
from vidground.extractors.errors import WeightsError
from vidground.extractors.weights import validation

log = logging.getLogger("vidground.weights")


class WeightSource(Protocol):
    @property
    def origin(self) -> str: ...
    @property
    def license(self) -> str: ...

    def is_cached(self) -> bool:
        """Whether `fetch_files` needs no download."""

    def fetch_files(self) -> list[Path]:
        """The published files, downloaded first if they are not in the cache."""

    def resolve_local_files(self, path: Path) -> list[Path]:
        """The equivalent files at `path`, the value of `weights=PATH`."""


@dataclass(frozen=True)
class Download:
    """One published file. `sha256` may be a prefix, as in torchvision's file names."""

    url: str
    sha256: str | None = None
    git_blob: str | None = None

    @property
    def filename(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def path(self) -> Path:
        return get_cache_directory() / "weights" / self.filename

    def is_cached(self) -> bool:
        return self.path.is_file() and not self._get_cache_error()

    def fetch_file(self, alternative_hint: str = ", or give weights=PATH") -> Path:
        """Return the cached file. A missing or invalid one is downloaded first."""
        if self.path.is_file():
            if not (reason := self._get_cache_error()):
                return self.path
            log.warning("The cached file %s is unusable: %s.", self.path, reason)
        failures = []
        for url in self._list_urls():
            log.info("Downloading %s", url)
            try:
                self._download_to_cache(url)
            except (OSError, ValueError) as error:
                failures.append(f"The download from {url} failed: {error}.")
            else:
                if url.startswith("http:") and not (self.sha256 or self.git_blob):
                    log.warning("%s came over plain HTTP, with no published checksum.", url)
                log.info("Saved %s, SHA-256 %s", self.path, validation.compute_sha256(self.path))
                return self.path
        raise WeightsError(
            f"Could not download {self.filename}. Get it from {self.url} and put it at "
            f"{self.path}{alternative_hint}. {' '.join(failures)}"
        )

    def _list_urls(self) -> list[str]:
        """The mirror's URL, or else the publisher's. An HTTP URL is tried over HTTPS first."""
        if mirror := os.environ.get("VIDGROUND_WEIGHTS_MIRROR"):
            return [f"{mirror.rstrip('/')}/{self.filename}"]
        return list(dict.fromkeys([self.url.replace("http://", "https://", 1), self.url]))

    def _download_to_cache(self, url: str) -> None:
        import pooch

        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Unlike a NamedTemporaryFile, a file created in this directory follows the umask.
        with TemporaryDirectory(dir=self.path.parent) as directory:
            temporary_path = Path(directory, self.filename)
            downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=30)
            downloader(url, str(temporary_path), None)
            validation.validate_format(temporary_path)
            validation.validate_checksums(temporary_path, self.sha256, self.git_blob)
            temporary_path.replace(self.path)

    def _get_cache_error(self) -> str | None:
        """The reason why the cached file is unusable. A valid file is read once per change."""
        try:
            marker_path = get_cache_directory() / "validated" / compute_stat_signature([self.path])
            if all(os.access(path, os.R_OK) for path in (self.path, marker_path)):
                return None
            validation.validate_format(self.path)
            # A readable checkpoint or archive may be the user's own, so it is never replaced.
            if self.path.suffix not in {*validation.CHECKPOINT_SUFFIXES, ".zip"}:
                validation.validate_checksums(self.path, self.sha256, self.git_blob)
        except (OSError, ValueError) as error:
            return str(error)
        with suppress(OSError):  # with a read-only cache, the file is validated each time
            marker_path.parent.mkdir(exist_ok=True)
            marker_path.touch()
        return None


@dataclass(frozen=True)
class Checkpoint:
    """Files at their publisher's URLs."""

    files: tuple[Download, ...]
    license: str

    @property
    def origin(self) -> str:
        return " ".join(file.url for file in self.files)

    def is_cached(self) -> bool:
        return all(file.is_cached() for file in self.files)

    def fetch_files(self) -> list[Path]:
        return [file.fetch_file() for file in self.files]

    def resolve_local_files(self, path: Path) -> list[Path]:
        """`path` is the only file, or a directory with the files under their published names."""
        is_single_file = len(self.files) == 1 and not path.is_dir()
        paths = [path] if is_single_file else [path / file.filename for file in self.files]
        for file, expected_path in zip(self.files, paths, strict=True):
            if not expected_path.is_file():
                raise WeightsError(
                    f"There is no weights file at {expected_path}. Get {file.filename} from "
                    f"{file.url} and put it there, or omit weights= to download it."
                )
        return paths
