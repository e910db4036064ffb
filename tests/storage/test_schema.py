"""Stored keys are independent of field names, and unknown attributes are preserved."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest

from vidground.storage.integrity import verify_store
from vidground.storage.records import FeatureSet, TextFeatures, VideoRecord
from vidground.storage.schema import Key, from_attributes, to_attributes
from vidground.storage.store import open_store
from vidground.storage.summary import get_status

VIDEO = FeatureSet("i3d", "video", stride_seconds=1.0)
TEXT = FeatureSet("bert", "text")
# "sentences" and "array" are unknown in most groups, and required in packs and entries.
UNKNOWN_ATTRIBUTES = {"note": {"reviewed": True}, "sentences": ["unrelated"], "array": "unrelated"}


def write_contents(store, row_count, digest):
    store.add_feature_set(VIDEO)
    store.add_feature_set(TEXT)
    store.write_video_record(VideoRecord("a", "/a.mp4", digest, None))
    store.write(VIDEO, "a", np.ones((row_count, 2)), duration_seconds=3, source_digest=digest)
    store.write_text(TEXT, {"a cat": TextFeatures(np.ones((row_count, 2)), np.ones(2))})


def read_files(store):
    return {path: path.read_bytes() for path in Path(store.location).rglob("*") if path.is_file()}


def read_groups(store):
    documents = {p: json.loads(p.read_bytes()) for p in Path(store.location).rglob("zarr.json")}
    return {p: document for p, document in documents.items() if document["node_type"] == "group"}


@pytest.fixture
def store(tmp_path):
    """A store with unknown attributes in every group."""
    store = open_store(tmp_path, create=True)
    write_contents(store, 3, "a" * 64)
    for path, document in read_groups(store).items():
        document["attributes"] = UNKNOWN_ATTRIBUTES | document["attributes"]
        path.write_text(json.dumps(document))
    return open_store(tmp_path)


def test_keys_are_independent_of_field_names():
    @dataclass
    class Record:
        row_count: Annotated[int, Key("rows")]
        width: Annotated[int, Key("columns")] = 1

    assert to_attributes(Record(3, 2)) == {"rows": 3, "columns": 2}
    assert from_attributes(Record, {"rows": 3, "width": 9}) == Record(3, 1)
    assert from_attributes(Record, {"row_count": 3}) is None


def test_unknown_attributes_are_ignored_on_read(store):
    assert store.feature_sets() == [TEXT, VIDEO]
    assert store.get_video_record("a").path == "/a.mp4"
    assert store.has_entry(VIDEO, "a", "a" * 64)
    assert store.read("i3d", "a").features.shape == (3, 2)
    assert store.read_text("bert", ["a cat"])[0].tokens.shape == (3, 2)
    assert get_status(store).damage_messages == []


def test_repair_preserves_groups_with_unknown_attributes(store):
    original_files = read_files(store)
    report = verify_store(store, repair=True, litter_age_seconds=0)
    assert (report.checked_count, report.damaged, report.orphaned_files) == (2, {}, [])
    assert read_files(store) == original_files


def test_unknown_attributes_are_kept_on_rewrite(store):
    write_contents(store, 5, "b" * 64)
    assert store.read("i3d", "a").features.shape == (5, 2)
    assert store.read_text("bert", ["a cat"])[0].tokens.shape == (5, 2)
    notes = [document["attributes"].get("note") for document in read_groups(store).values()]
    assert notes == [UNKNOWN_ATTRIBUTES["note"]] * 7


@pytest.mark.parametrize("key", ["kind", "path", "rows", "token_counts"])
def test_missing_required_attribute_is_damage_until_rewritten(store, key):
    expected_nodes = set()
    for path, document in read_groups(store).items():
        if document["attributes"].pop(key, None):
            path.write_text(json.dumps(document))
            expected_nodes.add(path.parent.relative_to(store.location).as_posix())
    assert verify_store(store).damaged.keys() == expected_nodes != set()
    write_contents(store, 3, "a" * 64)
    assert verify_store(store).damaged == {}
    assert all("note" in document["attributes"] for document in read_groups(store).values())
