"""Stores, feature set ids and exported files of 4cb957c stay valid."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest

import vidground
from tests.compatibility.harness import (
    FIXTURE_DIRECTORY,
    STORE,
    VOLATILE_KEYS,
    assert_compatible,
    load_expected,
    run_json_command,
)

pytestmark = pytest.mark.usefixtures("workspace")

EXPECTED_STORE = load_expected("store")
EXPORTS = load_expected("exports")
SET_IDS = load_expected("set_ids")


@pytest.fixture(scope="module")
def expected_arrays():
    with np.load(FIXTURE_DIRECTORY / "store.npz") as arrays:
        return dict(arrays)


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in Path(directory).rglob("*")
        if path.is_file()
    }


def read_manifest(path):
    if path.is_dir():
        return json.loads((path / "vidground.json").read_bytes())
    with h5py.File(path) as file:
        return json.loads(file.attrs["vidground"])


def read_exported_arrays(path):
    arrays = {}
    if path.is_file():
        with h5py.File(path) as file:
            names = []
            file.visit(names.append)
            return {name: file[name][:] for name in names if isinstance(file[name], h5py.Dataset)}
    for file_path in path.rglob("*.npy"):
        arrays[str(file_path.relative_to(path))] = np.load(file_path)
    for file_path in path.rglob("*.npz"):
        with np.load(file_path) as archive:
            arrays |= {f"{file_path.relative_to(path)}/{key}": archive[key] for key in archive}
    return arrays


def assert_arrays_equal(result, attributes, expected_arrays, prefix):
    for attribute in attributes:
        expected = expected_arrays[f"{prefix}/{attribute}"]
        np.testing.assert_array_equal(getattr(result, attribute), expected, strict=True)


def test_store_opens_with_equal_values(expected_arrays):
    original_files = read_files(STORE)
    store = vidground.open_store(STORE)
    feature_sets = {feature_set.id: feature_set for feature_set in store.feature_sets()}
    assert feature_sets.keys() == EXPECTED_STORE["feature_sets"].keys()
    for set_id, expected in EXPECTED_STORE["feature_sets"].items():
        feature_set = feature_sets[set_id]
        attributes = {key: getattr(feature_set, key) for key in expected["attributes"]}
        assert attributes == expected["attributes"]
        if feature_set.kind == "video":
            assert sorted(store.video_ids(set_id)) == sorted(expected["entries"])
        for video_id, expected_entry in expected["entries"].items():
            entry = store.entry(set_id, video_id)
            assert {key: getattr(entry, key) for key in expected_entry} == expected_entry
            rows, prefix = store.read(set_id, video_id), f"{feature_set.name}/{video_id}"
            assert_arrays_equal(rows, ["features", "spans_seconds"], expected_arrays, prefix)
    sentences = EXPECTED_STORE["sentences"]
    for sentence, text in zip(sentences, store.read_text("bert", sentences), strict=True):
        assert_arrays_equal(text, ["tokens", "pooled"], expected_arrays, f"bert/{sentence}")
    assert read_files(STORE) == original_files


def test_repair_changes_no_byte():
    original_files = read_files(STORE)
    report = run_json_command(f"verify --store {STORE} --repair --litter-age 0")
    assert not report["damaged"]
    assert not report["litter"]
    assert read_files(STORE) == original_files


def test_extraction_skips_stored_videos_and_sentences():
    original_files = read_files(STORE)
    report = run_json_command(load_expected("json_outputs")["extract-rerun"]["command"])
    assert (report["extracted"], len(report["skipped"]), report["sentences"]) == ([], 3, 0)
    changed_files = {name for name, _ in read_files(STORE).items() ^ original_files.items()}
    assert all(name.startswith("videos/") for name in changed_files)  # the videos' new paths


def test_new_store_has_the_released_layout_and_attributes():
    """Fails if a renamed Python field changes a key that is written."""
    encoders = "-e ade20k:weights=random,short_side=64,dtype=float32 -e bert:weights=weights/bert"
    options = "--annotations train.csv --annotations val.csv --device cpu --workers 1"
    run_json_command(f"extract videos --store new.zarr {encoders} {options}")
    run_json_command("import official --store new.zarr --name official --stride 0.5")
    volatile_keys = VOLATILE_KEYS | {"path", "signature", "weights", "details", "provenance"}
    actual_files = read_files("new.zarr")
    for name, content in read_files(STORE).items():
        if name.startswith(("i3d-", "videos/corrupt/")):
            continue
        assert name in actual_files
        if name.endswith("zarr.json"):
            expected = json.loads(content)
            # Which libraries are listed depends on the platform.
            provenance = expected.get("attributes", {}).get("provenance", {})
            for key in provenance.keys() - {"device", "precision", "decoder", "imported_from"}:
                del provenance[key]
            assert_compatible(json.loads(actual_files[name]), expected, volatile_keys, name)


@pytest.mark.parametrize("selection", SET_IDS)
def test_set_ids_are_unchanged(selection):
    expected = SET_IDS[selection]
    report = run_json_command(expected["command"])
    actual_sets = {feature_set["id"]: feature_set for feature_set in report["feature_sets"]}
    expected_sets = {s["id"]: s for s in expected["output"]["feature_sets"]}
    assert actual_sets.keys() == expected_sets.keys()
    assert_compatible(actual_sets, expected_sets, VOLATILE_KEYS | {"details"})


def test_random_weights_give_the_same_features():
    run_json_command(load_expected("random_features")["command"])
    store = vidground.open_store("new.zarr")
    with np.load(FIXTURE_DIRECTORY / "random_features.npz") as expected_features:
        for set_id, (expected,) in expected_features.items():
            (actual,) = store.read(set_id, "short").features
            # Centred, because two unrelated non-negative vectors can have a cosine near 1.
            centred_cosine = np.corrcoef(actual, expected)[0, 1]
            assert centred_cosine >= 0.999, set_id
            assert np.linalg.norm(actual) == pytest.approx(np.linalg.norm(expected), rel=0.02)


@pytest.mark.parametrize("name", EXPORTS)
def test_exported_files_import_again(name, expected_arrays):
    report = run_json_command(f"import exports/{name} --store new.zarr --name exported")
    assert_compatible(report, EXPORTS[name]["import_report"])
    store = vidground.open_store("new.zarr")
    assert store.feature_sets()[0].untrained
    for video_id in report["imported"]:
        rows, prefix = store.read("exported", video_id), f"ade20k/{video_id}"
        assert_arrays_equal(rows, ["features", "spans_seconds"], expected_arrays, prefix)


@pytest.mark.parametrize("name", EXPORTS)
def test_export_writes_the_released_files(name):
    actual_path, expected_path = Path(name), Path("exports", name)
    run_json_command(f"{EXPORTS[name]['export_command']} --out {actual_path}")
    assert_compatible(read_manifest(actual_path), read_manifest(expected_path))
    np.testing.assert_equal(read_exported_arrays(actual_path), read_exported_arrays(expected_path))
    if (expected_path / "queries.jsonl").exists():
        actual_queries, expected_queries = (
            [json.loads(line) for line in (path / "queries.jsonl").read_bytes().splitlines()]
            for path in (actual_path, expected_path)
        )
        assert_compatible(actual_queries, expected_queries)
