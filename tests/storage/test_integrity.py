"""Verification and repair, including races with a concurrent writer."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import zarr

from vidground.storage.backends.local import LocalBackend
from vidground.storage.errors import DamagedEntryError, NotStoredError, StoreError
from vidground.storage.integrity import verify_store
from vidground.storage.records import FeatureSet
from vidground.storage.store import open_store
from vidground.storage.summary import get_status

VIDEO = FeatureSet("i3d", "video", stride_seconds=1.0)


@pytest.fixture
def store(tmp_path):
    store = open_store(tmp_path / "store", create=True)
    store.add_feature_set(VIDEO)
    return store


def write_entry(store):
    store.write(VIDEO, "space", np.ones((3, 2)), duration_seconds=3)


def test_repair_removes_a_concurrent_commit_whose_array_it_deleted(store, monkeypatch):
    write_entry(store)
    store.backend.delete(f"{VIDEO.id}/space/zarr.json")  # as if its writer had been killed
    delete = LocalBackend.delete

    def write_then_delete(backend, key):
        monkeypatch.setattr(LocalBackend, "delete", delete)
        write_entry(store)
        delete(backend, key)

    monkeypatch.setattr(LocalBackend, "delete", write_then_delete)
    verify_store(store, repair=True, litter_age_seconds=0)
    assert (store.video_ids("i3d"), verify_store(store).damaged) == ([], {})


def test_write_retries_after_its_empty_directory_is_removed(store, monkeypatch):
    Path(store.location, VIDEO.id, "space").mkdir()
    mkdir = Path.mkdir

    def create_then_remove(directory, **options):
        monkeypatch.setattr(Path, "mkdir", mkdir)
        directory.mkdir(**options)
        directory.rmdir()

    monkeypatch.setattr(Path, "mkdir", create_then_remove)
    write_entry(store)
    assert store.read("i3d", "space").features.tolist() == [[1, 1]] * 3


@pytest.mark.parametrize("pattern", ["zarr.json", "*/c.0.0"])
def test_damaged_entry_error_separates_reason_and_hint(store, pattern):
    video_id = "a Run `b"  # the reason must not depend on parsing the message
    store.write(VIDEO, video_id, np.ones((3, 2)), duration_seconds=3)
    next(Path(store.location, VIDEO.id, video_id).glob(pattern)).write_bytes(b"")
    with pytest.raises(DamagedEntryError) as raised:
        store.read(VIDEO, video_id)
    error = pickle.loads(pickle.dumps(raised.value))
    assert video_id in error.reason
    assert "verify --repair" in error.hint
    assert str(error) == f"{error.reason} {error.hint}"
    assert verify_store(store).damaged == {f"{VIDEO.id}/{video_id}": error.reason}


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("parent", ["", "videos", VIDEO.id, f"{VIDEO.id}/space"])
def test_foreign_nodes_and_files_are_reported_and_never_deleted(store, parent):
    write_entry(store)
    own_files, directory = read_files(store.location), Path(store.location, parent)
    for name in ("nested.zarr", "run-0123456789"):
        nested_store = open_store(directory / name, create=True)
        nested_store.add_feature_set(VIDEO)
        write_entry(nested_store)
    for name in ("features_mine", "tokens"):
        options = {"chunk_key_encoding": {"name": "default", "separator": "."}}
        zarr.create_array(directory / name, data=np.ones((2, 2)), **options)
    group = zarr.create_group(directory / "labels", attributes={"name": "x", "sentences": []})
    group.create_array("pooled", data=np.ones(2))
    (directory / "notes.partial").write_text("draft")
    files = read_files(store.location)

    report = verify_store(store, repair=True, litter_age_seconds=0)
    assert (report.checked_count, report.damaged, report.orphaned_files) == (1, {}, [])
    assert report.foreign_paths == [
        f"{parent}/{name}".lstrip("/")
        for name in (
            "features_mine",
            "labels",
            "nested.zarr",
            "notes.partial",
            "run-0123456789",
            "tokens",
        )
    ]
    assert read_files(store.location) == files
    assert (store.video_ids("i3d"), get_status(store).damage_messages) == (["space"], [])
    with pytest.raises(NotStoredError):
        store.delete_videos(["labels"])
    store.delete_videos(["space"])
    assert read_files(store.location).keys() >= files.keys() - own_files.keys()


def test_directory_with_a_users_partial_file_is_not_empty(tmp_path):
    (tmp_path / "notes.partial").write_text("draft")
    with pytest.raises(StoreError, match="other files"):
        open_store(tmp_path, create=True)


def test_symbolic_links_are_followed_and_must_resolve(store, tmp_path):
    write_entry(store)
    link = Path(store.location, VIDEO.id)
    link.symlink_to(target := link.rename(tmp_path / "scratch"))
    (target / "loop").symlink_to(store.location)
    assert verify_store(store).checked_count == 1
    next(target.glob("space/*/c.0.0")).write_bytes(b"")
    assert list(verify_store(store).damaged) == [f"{VIDEO.id}/space"]
    target.rename(tmp_path / "unmounted")
    with pytest.raises(StoreError, match=VIDEO.id):
        verify_store(store)


def test_unlistable_directory_is_an_error(store, monkeypatch):
    write_entry(store)
    scandir = os.scandir

    def scan_unless_denied(path):  # root ignores a directory's mode
        if path.endswith(VIDEO.id):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    with (
        monkeypatch.context() as patch,
        pytest.raises(StoreError, match=f"list .*{VIDEO.id}: Perm"),
    ):
        patch.setattr(os, "scandir", scan_unless_denied)
        verify_store(store, repair=True)
