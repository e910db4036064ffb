"""Weights from the Hugging Face hub, cached and pinned to one commit."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vidground.extractors.digests import get_cache_directory
from vidground.extractors.errors import WeightsError
from vidground.extractors.weights.validation import is_web_page

log = logging.getLogger("vidground.weights")

HUB_URL = "https://huggingface.co"
CONFIG_FILENAME = "config.json"
CONFIG_PATTERNS = ("*.json", "*.txt", "*.model")
TENSOR_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference
LOCAL_DIRECTORY_HINT = "put the model's files in a directory and pass weights=DIRECTORY"


@dataclass(frozen=True)
class Snapshot:
    """The files of a hub repository that match `patterns`. Each of `required_patterns` must match.

    A pointer file in the cache pins the commit, so that later runs make no request to the hub.
    """

    repo: str
    patterns: tuple[str, ...]
    required_patterns: tuple[str, ...]
    cache_key_suffix: str = ""
    has_subdirectories: bool = False

    @property
    def _pointer_path(self) -> Path:
        return (
            get_cache_directory() / "hub" / (self.repo.replace("/", "--") + self.cache_key_suffix)
        )

    def is_complete_in(self, directory: Path) -> bool:
        return all(
            any(file.is_file() for file in directory.glob(pattern))
            for pattern in self.required_patterns
        )

    def _find_web_page(self, directory: Path) -> Path | None:
        """A file that holds an error page. huggingface_hub checks only a download's size."""
        files = (file for pattern in self.patterns for file in directory.glob(pattern))
        return next((file for file in files if file.is_file() and is_web_page(file)), None)

    def find_cached_directory(self) -> Path | None:
        with suppress(OSError):
            directory = Path(self._pointer_path.read_text())
            if self.is_complete_in(directory) and not self._find_web_page(directory):
                return directory
        return None

    def fetch_directory(self, alternative_hint: str) -> Path:
        if directory := self.find_cached_directory():
            return directory
        from huggingface_hub import constants, snapshot_download
        from huggingface_hub.errors import HTTPError

        # Some mirrors recommend 1500000000 s. Above 2**31 ms, httpcore2 raises OverflowError.
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
        log.info("Fetching %s from %s/%s", self.required_patterns[-1], HUB_URL, self.repo)
        ignore_patterns = None if self.has_subdirectories else "*/*"
        download = partial(
            snapshot_download,
            self.repo,
            allow_patterns=list(self.patterns),
            ignore_patterns=ignore_patterns,
        )
        try:
            snapshot_path = download()
            if self._find_web_page(Path(snapshot_path)):  # possibly cached by an earlier run
                snapshot_path = download(force_download=True)
            if web_page := self._find_web_page(Path(snapshot_path)):
                raise ValueError(f"{web_page.name} is a web page, such as a proxy's error page")
        except (OSError, ValueError, HTTPError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise WeightsError(
                f"Could not download {self.required_patterns[-1]} from {HUB_URL}/{self.repo} "
                f"({reason}).\nCheck the model id, run `vidground weights download` on a machine "
                f"that shares this cache, or {alternative_hint}."
            ) from error
        with suppress(OSError):
            self._pointer_path.parent.mkdir(parents=True, exist_ok=True)
            self._pointer_path.write_text(snapshot_path)
        return Path(snapshot_path)


@dataclass(frozen=True)
class HubModel:
    """A transformers model on the Hugging Face hub. Its remote code is never executed."""

    repo: str
    license: str

    @property
    def origin(self) -> str:
        return f"{HUB_URL}/{self.repo}"

    @property
    def _snapshots(self) -> list[Snapshot]:
        return [
            Snapshot(self.repo, (*CONFIG_PATTERNS, pattern), (CONFIG_FILENAME, pattern))
            for pattern in TENSOR_PATTERNS
        ]

    def _find_cached_directory(self) -> Path | None:
        return next(
            filter(None, (snapshot.find_cached_directory() for snapshot in self._snapshots)), None
        )

    def is_cached(self) -> bool:
        return self._find_cached_directory() is not None

    def fetch_config_directory(self) -> Path:
        """The directory of config.json and the other CONFIG_PATTERNS. No tensors are downloaded."""
        snapshot = Snapshot(
            self.repo, CONFIG_PATTERNS, (CONFIG_FILENAME,), cache_key_suffix=".settings"
        )
        return self._find_cached_directory() or snapshot.fetch_directory(LOCAL_DIRECTORY_HINT)

    def fetch_files(self) -> list[Path]:
        if directory := self._find_cached_directory():
            return self.resolve_local_files(directory)
        for snapshot in self._snapshots:
            if snapshot.is_complete_in(directory := snapshot.fetch_directory(LOCAL_DIRECTORY_HINT)):
                return self.resolve_local_files(directory)
        raise WeightsError(f"{self.origin} contains no transformers model. Check model=ID.")

    def resolve_local_files(self, path: Path) -> list[Path]:
        for snapshot in self._snapshots:
            if snapshot.is_complete_in(path):
                return sorted(
                    {file for pattern in snapshot.patterns for file in path.glob(pattern)}
                )
        raise WeightsError(
            f"{path} is not a directory with config.json and model.safetensors or "
            f"pytorch_model.bin. Put a model's files there, such as those of {self.origin}."
        )
