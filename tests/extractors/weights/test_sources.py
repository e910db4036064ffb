import hashlib
import io
import logging
import os
import random
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import torch

from vidground.extractors.errors import WeightsError
from vidground.extractors.weights.sources import Checkpoint, Download

HOST = "https://publisher.invalid/"
URL = HOST + "models/net.pth"
HTML_PAGE = b"\n<!DOCTYPE html><html>Sign in</html>"
CONTENT = b"hello\n"
CHECKSUMS = [
    {"sha256": hashlib.sha256(CONTENT).hexdigest()[:8]},
    {"git_blob": "ce013625030ba8dba906f756967f9e9ca394464a"},  # as `git hash-object` prints it
]


@pytest.mark.parametrize("checksum", CHECKSUMS)
def test_download_is_cached_only_if_checksum_matches(mirror, checksum):
    download = Download(HOST + "labels.txt", **checksum)
    source = Checkpoint((download,), "MIT")
    (mirror / "labels.txt").write_bytes(b"other")
    with pytest.raises(WeightsError, match="checksum"):
        source.fetch_files()
    assert not source.is_cached() and not list(download.path.parent.iterdir())
    (mirror / "labels.txt").write_bytes(CONTENT)
    source.fetch_files()
    (mirror / "labels.txt").unlink()
    assert source.is_cached() and source.fetch_files()[0].read_bytes() == CONTENT


def test_download_error_names_url_and_cache_path(mirror):
    with pytest.raises(WeightsError) as error_info:
        Download(URL).fetch_file()
    assert f"Get it from {URL} and put it at {Download(URL).path}" in str(error_info.value)


def test_interrupted_download_is_not_cached(mirror, monkeypatch):
    (mirror / "net.bin").write_bytes(bytes(5000))
    download = Download(HOST + "net.bin")
    with monkeypatch.context() as patch:
        patch.setattr(
            SimpleHTTPRequestHandler, "copyfile", lambda _, file, out: out.write(file.read(2000))
        )
        with pytest.raises(WeightsError, match="Could not download"):
            download.fetch_file()
    assert not list(download.path.parent.iterdir())
    assert download.fetch_file().stat().st_size == 5000


def test_multiple_files_resolve_in_a_directory(tmp_path):
    source = Checkpoint((Download(HOST + "a.pth"), Download(HOST + "b.pth")), "MIT")
    (tmp_path / "a.pth").touch()
    with pytest.raises(WeightsError, match=f"Get b.pth from {HOST}b.pth"):
        source.resolve_local_files(tmp_path)
    (tmp_path / "b.pth").touch()
    assert source.resolve_local_files(tmp_path) == [tmp_path / "a.pth", tmp_path / "b.pth"]


def serialize_checkpoint(is_zip=True):
    buffer = io.BytesIO()
    torch.save({"weight": torch.ones(99)}, buffer, _use_new_zipfile_serialization=is_zip)
    return buffer.getvalue()


@pytest.mark.parametrize("filename", ["net.pth", "c3d.pickle", "labels.txt", "vectors.zip"])
@pytest.mark.parametrize(("content", "reason"), [(HTML_PAGE, "a web page"), (b"", "empty")])
def test_error_page_is_not_cached(mirror, filename, content, reason):
    (mirror / filename).write_bytes(content)
    download = Download(HOST + filename)
    with pytest.raises(WeightsError, match=f"{filename} failed: it is {reason}"):
        download.fetch_file()
    assert not list(download.path.parent.iterdir())


@pytest.mark.parametrize("is_zip", [True, False])
def test_no_prefix_of_a_checkpoint_is_cached(mirror, is_zip):
    content, download = serialize_checkpoint(is_zip), Download(URL)
    for length in random.Random(0).sample(range(1, len(content)), 20):
        (mirror / "net.pth").write_bytes(content[:length])
        with pytest.raises(WeightsError, match="not a complete torch checkpoint"):
            download.fetch_file()
        assert not download.path.exists()


@pytest.mark.parametrize(
    ("download", "content"),
    [
        (Download(URL), serialize_checkpoint()),
        (Download(HOST + "labels.txt", **CHECKSUMS[1]), CONTENT),
    ],
    ids=["checkpoint", "labels"],
)
@pytest.mark.parametrize("invalid_content", [HTML_PAGE, b'{"error": 429}'], ids=["html", "json"])
def test_invalid_cached_file_is_replaced(mirror, download, content, invalid_content):
    download.path.parent.mkdir(parents=True)
    download.path.write_bytes(invalid_content)
    assert not download.is_cached()
    with pytest.raises(WeightsError, match="Could not download"):
        download.fetch_file()
    assert download.path.read_bytes() == invalid_content
    (mirror / download.filename).write_bytes(content)
    assert download.fetch_file().read_bytes() == content and download.is_cached()
    download.path.write_bytes(invalid_content)
    assert not download.is_cached()


def test_own_checkpoint_in_cache_is_kept_and_validated_once(mirror, monkeypatch):
    download = Download(URL, sha256="00000000")
    download.path.parent.mkdir(parents=True)
    download.path.write_bytes(content := serialize_checkpoint())
    assert download.fetch_file().read_bytes() == content
    monkeypatch.delattr(torch, "load")
    assert download.is_cached()


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_download_follows_umask_and_logs_digest(mirror, caplog, umask):
    (mirror / "net.pth").write_bytes(content := serialize_checkpoint())
    caplog.set_level(logging.INFO, "vidground.weights")
    previous_umask = os.umask(umask)
    try:
        assert Download(URL).fetch_file().stat().st_mode & 0o777 == 0o666 & ~umask
    finally:
        os.umask(previous_umask)
    assert hashlib.sha256(content).hexdigest() in caplog.text


@pytest.mark.parametrize(
    ("listed_scheme", "working_scheme", "expected_schemes"),
    [
        ("http", "https", ["https"]),
        ("http", "http", ["https", "http"]),
        ("https", "http", ["https"]),
    ],
)
def test_https_is_preferred_and_never_downgraded(
    mirror, monkeypatch, caplog, listed_scheme, working_scheme, expected_schemes
):
    schemes = []

    def download_file(downloader, url, path, pooch):
        schemes.append(url.partition(":")[0])
        Path(path).write_bytes(CONTENT if schemes[-1] == working_scheme else HTML_PAGE)

    monkeypatch.setattr("pooch.HTTPDownloader.__call__", download_file)
    monkeypatch.delenv("VIDGROUND_WEIGHTS_MIRROR")
    with suppress(WeightsError):
        Download(f"{listed_scheme}://127.0.0.1/labels.txt").fetch_file()
    assert schemes == expected_schemes
    assert ("plain HTTP" in caplog.text) == ("http" in schemes)
