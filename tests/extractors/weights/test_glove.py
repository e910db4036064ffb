import hashlib
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from vidground.extractors.encoders.verb_object import VerbObject
from vidground.extractors.errors import WeightsError
from vidground.extractors.weights.glove import WordVectors
from vidground.extractors.weights.sources import Download


def test_archive_is_downloaded_and_extracted(glove, tmp_path, mirror):
    path, _ = glove
    archive = mirror / "glove.6B.zip"
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zip_file:
        zip_file.writestr("glove.6B.50d.txt", "the 1 2 3")
        zip_file.write(path, path.name)
    with pytest.raises(WeightsError, match="checksum"):
        VerbObject.default_weights.fetch_files()
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    source = replace(
        VerbObject.default_weights, archive=Download(VerbObject.default_weights.origin, digest)
    )
    assert not source.is_cached()
    for (resolved_path,) in (
        source.fetch_files(),
        source.resolve_local_files(archive),
        source.resolve_local_files(mirror),
        source.resolve_local_files(tmp_path),
    ):
        assert resolved_path.read_bytes() == path.read_bytes()
    assert source.is_cached()
    archive.write_bytes(archive.read_bytes()[:-50])
    with pytest.raises(WeightsError, match="Cannot extract"):
        source.resolve_local_files(archive)


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n\r\n"),
        lambda text: text.rstrip(),
    ],
)
def test_bom_and_line_ending_variants_are_accepted(glove, transform):
    path, vectors = glove
    path.write_bytes(transform(path.read_bytes()))
    np.testing.assert_equal(WordVectors(path).get_vectors(vectors), vectors)


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text[:-200],
        lambda text: b"11 300\n" + text,
        lambda text: text.decode().encode("utf-16"),
        lambda text: b"<html>Not found</html>",
        lambda text: b"",
    ],
)
def test_truncated_or_malformed_file_is_rejected(glove, transform):
    path, _ = glove
    path.write_bytes(transform(path.read_bytes()))
    with pytest.raises(WeightsError, match="truncated or not GloVe"):
        WordVectors(path)
