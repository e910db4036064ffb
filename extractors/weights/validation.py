"""Validation of downloaded files. Each function raises ValueError with the reason."""

import hashlib
import re
import zipfile
from pathlib import Path

from vidground.extractors.errors import WeightsError
from vidground.extractors.weights.checkpoints import read_checkpoint

CHECKPOINT_SUFFIXES = {".pickle", ".pt", ".pth", ".pyth"}
_MARKUP_START = re.compile(
    rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|\?xml)", re.IGNORECASE
)


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def validate_checksums(path: Path, sha256: str | None, git_blob: str | None) -> None:
    """Each checksum may be a prefix, or None if it is not published."""
    blob_header = f"blob {path.stat().st_size}\0".encode()
    for expected, initial_hash in [
        (sha256, hashlib.sha256()),
        (git_blob, hashlib.sha1(blob_header, usedforsecurity=False)),
    ]:
        if expected:
            with path.open("rb") as file:
                actual = hashlib.file_digest(file, initial_hash.copy).hexdigest()
            if not actual.startswith(expected):
                raise ValueError(f"its checksum is {actual}, expected {expected}")


def is_web_page(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_MARKUP_START.match(file.read(1024)))


def validate_format(path: Path) -> None:
    """Reject a web page, an empty file, and a checkpoint or archive that cannot be read."""
    if is_web_page(path):
        raise ValueError("it is a web page, such as a proxy's login or error page")
    if not path.stat().st_size:
        raise ValueError("it is empty")
    if path.suffix == ".zip" and not zipfile.is_zipfile(path):
        raise ValueError("it is not a complete zip archive")
    if path.suffix in CHECKPOINT_SUFFIXES:
        try:
            read_checkpoint(path)
        except WeightsError as error:
            raise ValueError("it is not a complete torch checkpoint") from error
