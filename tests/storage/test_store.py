import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import example, given, settings
from hypothesis import strategies as st

from vidground.storage.backends.local import LocalBackend
from vidground.storage.errors import (
    DamagedEntryError,
    InvalidFeaturesError,
    NotStoredError,
    StoreError,
)
from vidground.storage.integrity import verify_store
from vidground.storage.records import FeatureSet, TextFeatures
from vidground.storage.store import open_store
from vidground.storage.summary import get_status

VIDEO = FeatureSet("i3d", "video", settings={"fps": 16.0}, stride_seconds=1.0)
TEXT = FeatureSet("bert", "text")


def create_rows(row_count, seed=0):
    return np.random.default_rng(seed).normal(size=(row_count, 6)).astype(np.float16).astype("f4")


def create_store(path):
    store = open_store(path, create=True)
    store.add_feature_set(VIDEO)
    return store


@pytest.fixture
def store(tmp_path):
    store = create_store(tmp_path / "features.zarr")
    store.write(VIDEO, "space", create_rows(700), duration_seconds=699.5, source_digest="a" * 64)
    return store


def get_shard_path(store):
    (path,) = Path(store.location, VIDEO.id, "space").glob("*/c.0.0")
    return path


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.text(min_size=1), min_size=1, max_size=3, unique=True), st.integers(1, 600))
@example(["zarr.json", "..", ".", "a/b", "a%2Fb", "a\\b", "__x", "化" * 200, "\udcff", "x#1"], 257)
def test_any_id_and_row_count_round_trips(tmp_path_factory, ids, row_count):
    store = create_store(tmp_path_factory.mktemp("store"))
    for seed, video_id in enumerate(ids):
        store.write(VIDEO, video_id, create_rows(row_count, seed), duration_seconds=row_count)
    assert sorted(store.video_ids("i3d")) == sorted(ids)
    for seed, video_id in enumerate(ids):
        assert np.array_equal(store.read("i3d", video_id).features, create_rows(row_count, seed))


def test_documented_examples_read_the_store_with_zarr_and_xarray(store, monkeypatch):
    store.add_feature_set(TEXT)
    store.write_text(
        TEXT,
        {s: TextFeatures(create_rows(n), create_rows(1, n)[0]) for s, n in [("a", 2), ("b", 3)]},
    )
    monkeypatch.chdir(Path(store.location).parent)
    documentation = (Path(__file__).parents[2] / "docs" / "store.md").read_text()
    namespace = {}
    with warnings.catch_warnings(action="error"):
        for block in re.findall(
            r"```python\n(.*?)```", documentation.partition("## Without")[2], re.S
        ):
            exec(block, namespace)
        assert len(zarr.open_group(store.location, mode="r").members(max_depth=None)) == 8
    assert np.array_equal(namespace["features"], create_rows(700))
    assert np.array_equal(namespace["labeled"].values, create_rows(700))
    assert np.array_equal(namespace["spans"], store.read("i3d", "space").spans_seconds)
    assert np.array_equal(namespace["tokens"]["b"], create_rows(3))


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "corrupt",
    [
        Path.unlink,
        lambda path: flip_bit(path, 5000),
        lambda path: flip_bit(path, -10),
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: path.write_bytes(path.read_bytes()[:3]),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
        lambda path: path.with_name("zarr.json").write_text("{"),
        lambda path: path.with_name("zarr.json").unlink(),
        lambda path: path.parent.with_name("zarr.json").write_text(""),
    ],
)
def test_damaged_entry_raises_until_repaired(store, corrupt):
    store.write(VIDEO, "sound", create_rows(3), duration_seconds=3)
    corrupt(get_shard_path(store))
    with pytest.raises(DamagedEntryError, match="space"):
        store.read("i3d", "space")
    assert list(verify_store(store, repair=True).damaged) == [f"{VIDEO.id}/space"]
    assert (store.video_ids("i3d"), verify_store(store).damaged) == (["sound"], {})


@pytest.mark.parametrize("completed_writes", range(3))
def test_crash_between_writes_preserves_the_previous_entry(store, monkeypatch, completed_writes):
    put, allowed = LocalBackend.put, iter(range(completed_writes))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(LocalBackend, "put", lambda *args: (next(allowed), put(*args)))
        store.write(VIDEO, "space", create_rows(5), duration_seconds=5, source_digest="b" * 64)
    assert np.array_equal(store.read("i3d", "space").features, create_rows(700))
    assert (
        len(verify_store(store, repair=True, litter_age_seconds=0).orphaned_files)
        == completed_writes
    )

    store.write(VIDEO, "space", create_rows(5), duration_seconds=5, source_digest="b" * 64)
    assert np.array_equal(store.read("i3d", "space").features, create_rows(5))
    assert get_shard_path(store).parent.name.startswith("features_bbbb")


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (1e6, "dtype=float32")])
def test_non_finite_or_overflowing_values_are_rejected(store, value, message):
    with pytest.raises(InvalidFeaturesError, match=message):
        store.write(VIDEO, "space", np.full((2, 6), value), duration_seconds=2)
    assert len(store.read("i3d", "space").features) == 700


def test_text_features_are_packed_and_round_trip(store):
    store.add_feature_set(TEXT)
    features = {
        f"s{i} é": TextFeatures(create_rows(1 + i % 5, i), create_rows(1, i)[0]) for i in range(600)
    }
    store.write_text(TEXT, features)
    assert len(store.backend.list_directories(TEXT.id)) == 2
    requested = ["s599 é", "s3 é", "s599 é"]
    for sentence, actual in zip(requested, store.read_text("bert", requested), strict=True):
        assert np.array_equal(actual.tokens, features[sentence].tokens)
        assert np.array_equal(actual.pooled, features[sentence].pooled)
    with pytest.raises(NotStoredError, match="'other'"):
        store.read_text("bert", ["other"])


def test_selector_resolves_to_exactly_one_set(store):
    other = FeatureSet("i3d", "video", settings={"fps": 32.0}, stride_seconds=1.0, untrained=True)
    store.add_feature_set(other)
    assert [store.get_feature_set(name) for name in ("i3d:fps=32", VIDEO.id)] == [other, VIDEO]
    with pytest.raises(StoreError, match=rf"{other.id} \(untrained\)"):
        store.get_feature_set("i3d")
    with pytest.raises(NotStoredError, match=VIDEO.id):
        store.get_feature_set("c3d")


def test_set_id_is_stable():
    assert VIDEO.id == "i3d-f0a30e5c8b"


def test_open_store_rejects_invalid_locations(store, tmp_path):
    with pytest.raises(NotStoredError, match="no feature store"):
        open_store(tmp_path / "typo")
    assert not (tmp_path / "typo").exists()
    for address in (Path("s3://bucket/x"), "S3://bucket", "gs://bucket"):
        with pytest.raises(StoreError, match="Unsupported store location"):
            open_store(address, create=True)
    with pytest.raises(StoreError, match="contains other files"):
        open_store(tmp_path, create=True)
    Path(store.location, "zarr.json").write_text(
        json.dumps({"attributes": {"vidground_format": 2}})
    )
    with pytest.raises(StoreError, match="Upgrade"):
        open_store(store.location)


def test_functions_accept_a_store_or_its_location(store):
    assert open_store(store) is store
    for argument in (store, store.location, Path(store.location)):
        (set_status,) = get_status(argument).feature_sets
        assert (set_status.feature_set, set_status.video_count, set_status.row_count) == (
            VIDEO,
            1,
            700,
        )
        assert verify_store(argument).checked_count == 1


@pytest.mark.parametrize(("video_set", "text_set"), [("i3d", "bert"), (VIDEO, TEXT)])
def test_methods_accept_a_feature_set_or_its_name(store, video_set, text_set):
    store.add_feature_set(TEXT)
    store.write_text(TEXT, {"a": TextFeatures(create_rows(2), create_rows(1)[0])})
    assert store.video_ids(video_set) == ["space"]
    assert store.entry(video_set, "space").rows == len(store.read(video_set, "space").features)
    assert np.array_equal(store.read_text(text_set, ["a"])[0].tokens, create_rows(2))
