import json
import shutil

import h5py
import numpy as np
import pytest

from vidground.pipeline.annotations import read_annotations
from vidground.pipeline.errors import InputError
from vidground.pipeline.features.exchange import export_features, import_features
from vidground.storage.errors import DamagedEntryError, StoreError
from vidground.storage.exchange.exporter import EXPORT_FORMATS
from vidground.storage.records import FeatureSet, TextFeatures, VideoRecord, get_row_count
from vidground.storage.store import find_store, open_store

I3D = FeatureSet("i3d", "video", stride_seconds=0.5, untrained=True)
DURATIONS = {"Title--2FjMSPITn8": 2.3, "s30-d52": 0.4, "100% #1": 1.0}


def create_values(rows, width=4, seed=0):
    """Return values that are exactly representable in float16."""
    return np.random.default_rng(seed).normal(size=(rows, width)).astype("f2").astype("f4")


def create_store(path, durations):
    store = open_store(path, create=True)
    store.add_feature_set(I3D)
    for seed, (video_id, duration) in enumerate(durations.items()):
        rows = create_values(get_row_count(duration, 0.5), seed=seed)
        store.write(I3D, video_id, rows, duration_seconds=duration)
    return store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_store(tmp_path_factory.mktemp("store"), DURATIONS)


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def run_import(tmp_path):
    def run(path, **options):
        options = {"stride_seconds": 1} | options
        report = import_features(path, store=tmp_path / "new", name="mine", **options)
        return report, find_store(tmp_path / "new")

    return run


def write_annotations(tmp_path, *rows):
    path = tmp_path / "labels.csv"
    path.write_text("\n".join(["video,video_duration,start,end,sentence", *rows]))
    return path


def read_hdf5(path, key):
    with h5py.File(path) as file:
        return file[key][:]


def read_npz(path, key):
    with np.load(path) as file:
        return file[key]


READERS = {
    "mmn": read_hdf5,
    "mmn-activitynet": lambda out, video_id: read_hdf5(out, f"{video_id}/c3d_features"),
    "youmakeup": lambda out, video_id: read_hdf5(out, f"{video_id}/i3d_rgb_features"),
    "npy": lambda out, video_id: np.load(out / f"{video_id}.npy"),
} | dict.fromkeys(
    ["lighthouse", "lighthouse-tacos", "npz"],
    lambda out, video_id: read_npz(out / f"{video_id}.npz", "features"),
)


@pytest.mark.parametrize("format_name", EXPORT_FORMATS)
def test_each_format_has_the_expected_layout_and_round_trips(
    store, tmp_path, run_import, format_name
):
    export_features(store, format=format_name, out=tmp_path / "out")
    report, imported_store = run_import(tmp_path / "out", stride_seconds=None)
    assert sorted(imported_store.video_ids("mine")) == sorted(DURATIONS)
    assert (report.feature_set.untrained, report.feature_set.stride_seconds) == (True, 0.5)
    for video_id in DURATIONS:
        before, after = store.read(I3D, video_id), imported_store.read("mine", video_id)
        exported = READERS[format_name](tmp_path / "out", video_id)
        np.testing.assert_array_equal(exported, before.features, strict=True)
        np.testing.assert_array_equal(after.features, before.features)
        np.testing.assert_array_equal(after.spans_seconds, before.spans_seconds)


@pytest.mark.parametrize("format_name", ["mmn", "npz"])
def test_unsafe_ids_stay_inside_the_output_and_round_trip(tmp_path, run_import, format_name):
    ids = ["../../up", f"{tmp_path}/absolute", ".", "a\\b", "latin\udce9"]
    source = create_store(tmp_path / "store", dict.fromkeys(ids, 1.0))
    out = tmp_path / "deep" / "out"
    export_features(source, format=format_name, out=out)
    assert {path.name for path in tmp_path.iterdir()} == {"store", "deep"}
    assert list(out.parent.iterdir()) == [out]
    assert sorted(run_import(out, stride_seconds=0.5)[1].video_ids("mine")) == sorted(ids)


@pytest.mark.parametrize("format_name", ["mmn", "npy"])
@pytest.mark.parametrize("out", ["mine.txt", "."])
def test_export_never_overwrites(store, directory, format_name, out):
    (directory / "mine.txt").write_text("existing")
    with pytest.raises(StoreError, match="exists"):
        export_features(store, format=format_name, out=directory / out)
    assert [path.read_text() for path in directory.iterdir()] == ["existing"]


def test_export_preserves_a_concurrently_created_file(store, directory):
    def create_output_file(video_ids):
        (directory / "out").write_text("existing")
        return video_ids

    with pytest.raises(StoreError, match="exists"):
        export_features(store, format="mmn", out=directory / "out", progress=create_output_file)
    assert [path.read_text() for path in directory.iterdir()] == ["existing"]


@pytest.mark.parametrize("format_name", ["mmn", "npy"])
def test_failed_export_leaves_no_files(store, tmp_path, directory, format_name):
    copy = shutil.copytree(store.location, tmp_path / "copy")
    next(copy.glob("*/s30-d52/*/c.0.0")).unlink()
    with pytest.raises(DamagedEntryError, match="s30-d52"):
        export_features(copy, format=format_name, out=directory / "out")
    assert list(directory.iterdir()) == []


def test_export_uses_annotation_ids_and_reports_missing_videos(store, tmp_path):
    path = write_annotations(tmp_path, "-2FjMSPITn8,,0,1,x", "s30-d52.avi,,0,1,y", "absent,,0,1,z")
    report = export_features(store, format="mmn", out=tmp_path / "out", annotations=path)
    assert report.missing == ["absent"]
    with h5py.File(tmp_path / "out") as file:
        assert list(file) == ["-2FjMSPITn8", "s30-d52.avi"]
        np.testing.assert_array_equal(file["s30-d52.avi"], store.read(I3D, "s30-d52").features)


@pytest.mark.parametrize(
    ("format_name", "name"), [("lighthouse", "qid2"), ("lighthouse-tacos", "2")]
)
def test_lighthouse_export_writes_a_text_file_per_query(tmp_path, format_name, name):
    source = create_store(tmp_path / "store", {"a": 2.3})
    bert, text = (
        FeatureSet("bert", "text"),
        TextFeatures(create_values(3), create_values(1, seed=1)[0]),
    )
    source.add_feature_set(bert)
    source.write_text(bert, {"opens it": text})
    path = write_annotations(tmp_path, "absent,,0,1,never encoded", "v_a,,0,1,opens it")
    out = tmp_path / "out"
    export_features(source, format=format_name, out=out, annotations=path)
    [written] = (out / "text").iterdir()
    assert written.name == f"{name}.npz"
    np.testing.assert_array_equal(read_npz(written, "last_hidden_state"), text.tokens)
    np.testing.assert_array_equal(read_npz(written, "pooler_output"), text.pooled)
    assert json.loads((out / "queries.jsonl").read_text()) == {
        "qid": 2,
        "query": "opens it",
        "vid": "v_a",
        "duration": 2.3,
        "relevant_windows": [[0, 1]],
    }
    report = import_features(out, store=tmp_path / "new", name="again")
    assert (report.imported, report.failed) == (["v_a"], {})


def test_lighthouse_settings_name_one_query_file_per_split(tmp_path):
    source = create_store(tmp_path / "store", {"a": 50.0, "b": 1.0})
    bert = FeatureSet("bert", "text")
    source.add_feature_set(bert)
    source.write_text(bert, {"x": TextFeatures(create_values(40, 6), create_values(1, 6)[0])})
    train = write_annotations(tmp_path, "a,,2,1,x", "a,,0,1,x").rename(tmp_path / "train.csv")
    val = write_annotations(tmp_path, "absent,,0,1,x", "clips/b.mp4,,0,1,x")
    out = tmp_path / "out"
    report = export_features(source, format="lighthouse", out=out, annotations=[train, val])
    assert report.lighthouse_settings == {
        "max_v_l": -1,
        "clip_length": 0.5,
        "v_feat_dirs": [str(out)],
        "v_feat_dim": 6,
        "t_feat_dir": str(out / "text"),
        "t_feat_dim": 6,
        "max_q_l": 40,
        "train_path": str(out / "queries-1.jsonl"),
        "eval_path": str(out / "queries-2.jsonl"),
    }
    for name, expected_row_count in {"queries-1.jsonl": 100, "queries-2.jsonl": 2}.items():
        record = json.loads((out / name).read_text())
        assert len(read_npz(out / f"{record['vid']}.npz", "features")) == expected_row_count
        assert (out / "text" / f"qid{record['qid']}.npz").exists()


def test_lighthouse_export_rejects_different_strides(tmp_path):
    source = create_store(tmp_path / "store", {"a": 2.0})
    source.write(I3D, "b", create_values(2), duration_seconds=8, stride_seconds=4)
    with pytest.raises(InputError, match=r"one clip_length.* 0\.5 to 4 s"):
        export_features(source, format="lighthouse", out=tmp_path / "out")


def test_export_does_not_pair_a_video_from_another_directory(tmp_path):
    source = create_store(tmp_path / "store", {"0001": 2.0})
    source.write_video_record(VideoRecord("0001", "/data/train/0001.mp4", None, None))
    path = write_annotations(tmp_path, "test/0001.mp4,,0,1,x", "train/0001.mp4,,0,1,y")
    report = export_features(source, format="npy", out=tmp_path / "out", annotations=path)
    assert (report.videos, report.missing) == (["train/0001.mp4"], ["test/0001.mp4"])


def test_export_rejects_invalid_options(store, tmp_path):
    for options, message in [
        ({"format": "hdf"}, "Choose from mmn"),
        ({"out": f"{store.location}/out"}, "inside the store"),
        (
            {"annotations": write_annotations(tmp_path, "other,,0,1,x")},
            "none of the annotated videos",
        ),
        ({"text_features": "bert"}, "only with --annotations"),
        ({"key": "rgb"}, "only these formats"),
    ]:
        with pytest.raises((InputError, StoreError), match=message):
            export_features(store, **{"format": "mmn", "out": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists()


def test_official_youmakeup_layout_is_imported(tmp_path, run_import):
    with h5py.File(tmp_path / "makeup.hdf5", "w") as file:
        file["-2FjMSPITn8/i3d_rgb_features"] = create_values(10).astype("f8")
        file["yacTEParlnQ.npy/i3d_rgb_features"] = create_values(12)
        file["unannotated/i3d_rgb_features"] = create_values(3)
    path = write_annotations(
        tmp_path, "-2FjMSPITn8,9.5,0,1,x", "yacTEParlnQ,9.5,0,1,y", "absent,9,0,1,z"
    )
    report, store = run_import(tmp_path / "makeup.hdf5", annotations=path)
    assert (report.imported, report.missing) == (["-2FjMSPITn8", "yacTEParlnQ.npy"], ["absent"])
    np.testing.assert_array_equal(store.read("mine", "-2FjMSPITn8").features, create_values(10))
    assert store.read("mine", "-2FjMSPITn8").spans_seconds[-1].tolist() == [9, 9.5]
    assert store.read("mine", "yacTEParlnQ.npy").spans_seconds[-1].tolist() == [11, 12]


def test_import_reports_invalid_files_and_continues(directory, run_import):
    (directory / "train").mkdir()
    np.save(
        directory / "train" / "lgi.npy", np.asfortranarray(create_values(5)).reshape(5, 1, 1, 4)
    )
    np.save(directory / "one.row.npy", create_values(1))
    np.savez_compressed(directory / "named.npz", rgb=create_values(2), fps=25)
    (directory / "._lgi.npy").write_text("macOS")
    np.save(directory / "nan.npy", create_values(2) * np.nan)
    np.save(directory / "large.npy", create_values(2) * 1e9)
    np.save(directory / "wide.npy", create_values(2, 7))
    np.save(directory / "flat.npy", create_values(1)[0])
    np.save(directory / "pickle.npy", np.array([[{}]]))
    np.savez(directory / "two.npz", rgb=create_values(2), flow=create_values(2))
    (directory / "cut.npy").write_bytes((directory / "one.row.npy").read_bytes()[:-1])
    (directory / "empty.npz").touch()
    report, store = run_import(directory)
    assert store.video_ids("mine") == ["lgi", "named", "one.row"]
    np.testing.assert_array_equal(store.read("mine", "lgi").features, create_values(5))
    reasons = {"nan": "NaN", "large": "float32", "wide": "width 7", "flat": "shape (4,)"}
    reasons |= {"pickle": "object", "two": "--key", "cut": "Cannot read", "empty": "Cannot read"}
    assert report.failed.keys() == reasons.keys()
    assert all(reason in report.failed[video_id] for video_id, reason in reasons.items())


def test_import_honors_key_and_dtype(directory, run_import):
    np.savez(directory / "a.npz", rgb=create_values(2), flow=create_values(2) * 1e9)
    report, store = run_import(directory, key="flow")
    assert "float32" in report.failed["a"]
    assert store is None  # a failed import creates no store
    _, store = run_import(directory, key="flow", dtype="float32")
    np.testing.assert_array_equal(store.read("mine", "a").features, create_values(2) * 1e9)


def test_reimport_overwrites_only_with_replace(directory, run_import):
    np.save(directory / "a.npy", create_values(2))
    run_import(directory)
    assert run_import(directory, stride_seconds=1.0)[0].unchanged == ["a"]
    np.save(directory / "a.npy", create_values(3))
    report, store = run_import(directory)
    assert "--replace" in report.failed["a"]
    np.testing.assert_array_equal(store.read("mine", "a").features, create_values(2))
    run_import(directory, replace=True)
    np.testing.assert_array_equal(store.read("mine", "a").features, create_values(3))


def test_stride_is_derived_from_the_annotated_duration(tmp_path, directory, run_import):
    np.save(directory / "a.npy", create_values(2))
    _, store = run_import(
        directory, stride_seconds=None, annotations=write_annotations(tmp_path, "a,9,0,1,x")
    )
    assert store.read("mine", "a").spans_seconds.tolist() == [[0, 4.5], [4.5, 9]]


def test_invalid_import_is_rejected_before_creating_the_store(store, tmp_path, directory):
    def assert_rejected(path, message, **options):
        with pytest.raises((InputError, StoreError), match=message):
            import_features(
                path, store=tmp_path / "new", **{"name": "a", "stride_seconds": 1} | options
            )
        assert not (tmp_path / "new").exists()

    assert_rejected(directory / "absent", "does not exist")
    assert_rejected(directory, "no video features")
    assert_rejected(write_annotations(tmp_path), "as HDF5")
    np.save(directory / "a.npy", create_values(5).T)
    assert_rejected(directory, "Pass --stride", stride_seconds=None)
    assert_rejected(directory, "positive", stride_seconds=float("nan"))
    assert_rejected(directory, "--stride must be", stride_seconds=1e308)
    assert_rejected(directory, "--stride must be", stride_seconds=1e-320)
    assert_rejected(directory, "--window must be", window_seconds=-1)
    assert_rejected(directory, "--window needs --stride", stride_seconds=None, window_seconds=1)
    assert_rejected(directory, "dtype must be", dtype="int8")
    assert_rejected(directory, "not a valid set name", name="my features")
    assert_rejected(directory, "Pass --name", name=None)
    assert_rejected(
        directory, "about 2 s apart", annotations=write_annotations(tmp_path, "a,8,0,1,x")
    )
    np.save(directory / "b.npy", create_values(6).T)
    assert_rejected(directory, "differ in width")
    np.savez(directory / "a.npz", features=create_values(2))
    assert_rejected(directory, "in both")
    export_features(store, format="mmn", out=tmp_path / "out")
    assert_rejected(tmp_path / "out", "stride of 0.5 s")


def test_import_ignores_unknown_manifest_keys(store, tmp_path, run_import):
    export_features(store, format="npy", out=tmp_path / "out")
    manifest_path = tmp_path / "out" / "vidground.json"
    manifest = json.loads(manifest_path.read_text())
    for attributes in (manifest, manifest["feature_set"], *manifest["videos"].values()):
        attributes["row_count"] = "unknown"
    manifest_path.write_text(json.dumps(manifest))
    report, _ = run_import(tmp_path / "out", stride_seconds=None)
    assert sorted(report.imported) == sorted(DURATIONS)
    assert report.feature_set.details["origin"]["row_count"] == "unknown"


def test_export_and_import_accept_objects_in_place_of_paths_and_names(store, tmp_path):
    annotations = read_annotations(write_annotations(tmp_path, "s30-d52.avi,,0,1,x"))
    output_path, destination = tmp_path / "out", open_store(tmp_path / "new", create=True)
    export_features(store, format="npy", out=output_path, features=I3D, annotations=annotations)
    report = import_features(output_path, store=destination, name="copy", annotations=annotations)
    assert destination.video_ids(report.feature_set) == report.imported == ["s30-d52.avi"]


def test_stride_is_validated_for_each_video(tmp_path, directory, run_import):
    row_counts = {"a": 56, "b": 55, "c": 57, "fps15": 28, "fps25": 46, "fps60": 112}
    for video_id, row_count in row_counts.items():
        np.save(directory / f"{video_id}.npy", create_values(row_count))
    path = write_annotations(tmp_path, *(f"{video_id},30,1,9,x" for video_id in row_counts))
    report, _ = run_import(directory, stride_seconds=0.5333, annotations=path)
    assert (report.imported, list(report.failed)) == (["a", "b", "c"], ["fps15", "fps25", "fps60"])
    assert "cover 14.9 s" in report.failed["fps15"]
    assert run_import(directory, stride_seconds=None, annotations=path)[0].failed == {}


def test_absurd_annotated_duration_fails_its_video(tmp_path, directory, run_import):
    for video_id in "ab":
        np.save(directory / f"{video_id}.npy", create_values(2))
    path = write_annotations(tmp_path, "a,1e308,0,1,x", "b,2,0,1,x")
    report, _ = run_import(directory, stride_seconds=None, annotations=path)
    assert (report.imported, list(report.failed)) == (["b"], ["a"])


def test_video_features_output_is_imported_by_key(directory, run_import):
    for video_id, frame_rate in {"a": 30, "b_rgb": 29.97, "slow": 25}.items():
        arrays = {"rgb": create_values(5), "flow": create_values(5, seed=1)}
        for key, array in (arrays | {"fps": frame_rate, "timestamps_ms": np.arange(5)}).items():
            np.save(directory / f"{video_id}_{key}.npy", array)
    with pytest.raises(StoreError, match="Select one with --key"):
        run_import(directory)
    np.save(directory / "partial_flow.npy", create_values(5))
    report, store = run_import(directory, key="rgb")
    assert (report.imported, report.failed.keys()) == (["a", "b_rgb"], {"partial", "slow"})
    assert "25 fps" in report.failed["slow"]
    np.testing.assert_array_equal(store.read("mine", "a").features, create_values(5))


def test_suffix_is_part_of_the_id_without_a_key_or_sibling(directory, run_import):
    for name in ("a_clip", "a_fps", "my_clip", "traffic_flow"):
        np.save(directory / f"{name}.npy", 25 if name == "a_fps" else create_values(2))
    assert run_import(directory)[0].imported == ["a", "my_clip", "traffic_flow"]


@pytest.mark.parametrize("window_strides", [0.25, 1, 2, 3, 4.5])
def test_window_rows_are_stored_at_their_centers(directory, run_import, window_strides):
    stride, window = 16 / 30, 16 / 30 * window_strides
    centers = np.arange(55) * stride + window / 2
    np.save(directory / "a.npy", centers[:, None])
    _, store = run_import(directory, stride_seconds=stride, window_seconds=window, dtype="float32")
    rows = store.read("mine", "a")
    stored_centers = rows.spans_seconds[:, 0] + stride / 2
    expected = np.clip(stored_centers, centers[0], centers[-1])
    np.testing.assert_allclose(rows.features[:, 0], expected, atol=1e-3)
    assert rows.spans_seconds[-1, 1] == pytest.approx(54 * stride + max(window, stride))


def test_underflow_is_rejected_like_overflow(directory, run_import):
    arrays = {"tiny": [[1e-8, -1e-8]], "zero": [[0, 0]], "mixed": [[1, 1e-8]], "large": [[1e9, 1]]}
    for video_id, values in arrays.items():
        np.save(directory / f"{video_id}.npy", np.array(values, "f4"))
    report, _ = run_import(directory)
    assert report.imported == ["mixed", "zero"]
    assert all("--dtype float32" in report.failed[video_id] for video_id in ("tiny", "large"))
    report, store = run_import(directory, dtype="float32")
    assert store.read(report.feature_set, "tiny").features.max() == np.float32(1e-8)


def test_array_without_its_data_fails_before_allocation(tmp_path, directory, run_import):
    np.save(directory / "a.npy", create_values(2))
    with (directory / "claims.npy").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (1 << 20, 2000)}
        np.lib.format.write_array_header_1_0(file, header)
    report, _ = run_import(directory)
    assert (report.imported, "truncated" in report.failed["claims"]) == (["a"], True)
    with h5py.File(tmp_path / "killed.hdf5", "w") as file:
        file["b"] = create_values(2)
        file.create_dataset("unwritten", (2, 4), "f4")
    report, _ = run_import(tmp_path / "killed.hdf5")
    assert (report.imported, "never written" in report.failed["unwritten"]) == (["b"], True)


def test_import_follows_directory_links_once(tmp_path, directory, run_import):
    (tmp_path / "train").mkdir()
    np.save(tmp_path / "train" / "a.npy", create_values(2))
    (directory / "train").symlink_to(tmp_path / "train")
    (directory / "cycle").symlink_to(directory)
    path = write_annotations(tmp_path, "train/a.mp4,,0,1,x", "test/a.mp4,,0,1,y")
    report, _ = run_import(directory, annotations=path)
    assert (report.imported, report.missing) == (["a"], ["test/a.mp4"])
