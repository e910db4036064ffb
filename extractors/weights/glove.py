"""GloVe word vectors: download, and lookup by file offset without loading the whole file."""

import codecs
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vidground.extractors.digests import compute_stat_signature, get_cache_directory
from vidground.extractors.errors import WeightsError
from vidground.extractors.weights.sources import Download

VECTOR_WIDTH = 300
MAX_LINE_BYTES = 1 << 16


@dataclass(frozen=True)
class GloveSource:
    """Resolves to the text file, so an archive and its extracted member have the same set id."""

    archive: Download
    license: str

    @property
    def origin(self) -> str:
        return self.archive.url

    def is_cached(self) -> bool:
        return self.archive.is_cached()

    def fetch_files(self) -> list[Path]:
        return self.resolve_local_files(self.archive.fetch_file())

    def resolve_local_files(self, path: Path) -> list[Path]:
        if path.is_dir():
            names = "glove.6B.300d.txt", self.archive.filename
            path = next(filter(Path.is_file, (path / name for name in names)), path / names[0])
        if not path.is_file():
            raise WeightsError(
                f"There are no GloVe vectors at {path}. Put {self.origin} or its 300d.txt file "
                "there, or omit weights= to download it."
            )
        return [_extract_vectors_file(path) if path.suffix.lower() == ".zip" else path]


def _extract_vectors_file(archive: Path) -> Path:
    output_path = (
        get_cache_directory() / "weights" / f"glove-{compute_stat_signature([archive])}.txt"
    )
    if output_path.is_file():
        return output_path
    try:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with (
            zipfile.ZipFile(archive) as zip_file,
            tempfile.TemporaryDirectory(dir=output_path.parent) as temporary_directory,
        ):
            names = [n for n in zip_file.namelist() if n.endswith(f".{VECTOR_WIDTH}d.txt")]
            if not names:
                raise WeightsError(f"{archive} has no *.{VECTOR_WIDTH}d.txt. Use glove.6B.zip.")
            temporary_path = Path(temporary_directory) / "vectors"
            with zip_file.open(names[0]) as member, temporary_path.open("wb") as output:
                shutil.copyfileobj(member, output, 1 << 22)
            temporary_path.replace(output_path)
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise WeightsError(
            f"Cannot extract {archive} into {output_path.parent} ({error}). Extract it manually "
            f"and pass weights=PATH of its {VECTOR_WIDTH}d.txt file, or download it again."
        ) from error
    return output_path


class WordVectors:
    """Indexes the byte offset of each word's line, since a dataset uses a few thousand words."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offsets: dict[bytes, int] = {}
        with path.open("rb", buffering=1 << 20) as file:
            offset = file.seek(3 if file.read(3) == codecs.BOM_UTF8 else 0)
            last_line = b""
            while line := file.readline(MAX_LINE_BYTES):
                if not line.isspace():
                    if not last_line:
                        self._parse_vector(line)  # reject another file format before indexing it
                    self.offsets.setdefault(line[: line.find(b" ")], offset)
                    last_line = line
                offset += len(line)
        self._parse_vector(last_line)

    def get_vectors(self, words: Iterable[str]) -> dict[str, NDArray[np.float32]]:
        """Each word's vector, (300,), or zeros if it has none."""
        vectors = {}
        with self.path.open("rb") as file:
            for word in set(words):
                vectors[word] = np.zeros(VECTOR_WIDTH, np.float32)
                if (offset := self.offsets.get(word.encode())) is not None:
                    file.seek(offset)
                    vectors[word] = self._parse_vector(file.readline(MAX_LINE_BYTES))
        return vectors

    def _parse_vector(self, line: bytes) -> NDArray[np.float32]:
        with suppress(ValueError):
            vector = np.array(line.split()[1:], np.float32)
            if len(vector) == VECTOR_WIDTH and np.isfinite(vector).all():
                return vector
        raise WeightsError(
            f"{self.path} is truncated or not GloVe: the line {line[:30]!r}... is not a word and "
            f"{VECTOR_WIDTH} numbers. Use glove.6B.zip or its unmodified {VECTOR_WIDTH}d.txt file."
        )
