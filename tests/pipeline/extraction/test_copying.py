import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from vidground.pipeline.errors import InputError
from vidground.pipeline.extraction.copying import copy_store
from vidground.storage.backends.local import LocalBackend
from vidground.storage.errors import NotStoredError, StoreError
from vidground.storage.integrity import verify_store
from vidground.storage.records import FeatureSet, TextFeatures, VideoRecord
from vidground.storage.store import open_store
from vidground.storage.summary import get_status
from vidground.storage.transcripts import Cue, Transcript

I3D, C3D = (FeatureSet(name, "video", stride_seconds=1.0) for name in ("i3d", "c3d"))
IMPORTED = FeatureSet("clip", "video", settings={"imported": True}, stride_seconds=1.0)
BERT = FeatureSet("bert", "text")
IMPORTED_TEXT = FeatureSet("skip", "text", settings={"imported": True})


def add_video(store, video_id, value, feature_sets=(I3D,), **options):
    """`value` fills the rows, and stands for the file's content."""
    digest = f"{value:x}" * 64
    for feature_set in feature_sets:
        store.add_feature_set(feature_set)
        source_digest = None if feature_set.is_imported else digest
        if source_digest:
            store.write_video_record(VideoRecord(video_id, f"/{value}/{video_id}", digest, None))
        rows = np.full((2, 3), value)
        store.write(
            feature_set, video_id, rows, duration_seconds=2, source_digest=source_digest, **options
        )


def add_sentences(store, feature_set, **values):
    store.add_feature_set(feature_set)
    features = {s: TextFeatures(np.full((2, 3), v), np.full(3, v)) for s, v in values.items()}
    store.write_text(feature_set, features)


def read_values(store, feature_set=I3D):
    store = open_store(store)
    return {v: store.read(feature_set, v).features[0, 0] for v in store.video_ids(feature_set)}


def read_files(store):
    root = Path(open_store(store).location)
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    return open_store(tmp_path / "source", create=True)


@pytest.fixture
def destination(tmp_path):
    return open_store(tmp_path / "destination", create=True)


def test_whole_copy_has_identical_files(source, tmp_path):
    add_video(source, "a/b", 1, [I3D, IMPORTED], provenance={"decoder": "pyav"})
    transcript = Transcript((Cue(0, 1, "hello"),), "sidecar")
    add_video(source, "c", 2, [replace(I3D, name="transcript")], transcript=transcript)
    source.write_video_record(VideoRecord("x", "/x", None, None, failure="?", failed_sets=[I3D.id]))
    add_sentences(source, BERT, one=1, two=2)
    report = copy_store(source.location, store=tmp_path / "new")
    assert (sorted(report.copied), report.sentences, report.ok) == (["a/b", "c"], 2, True)
    assert read_files(tmp_path / "new") == read_files(source)
    report = copy_store(source, store=tmp_path / "new")
    assert (report.copied, sorted(report.unchanged), report.sentences) == ([], ["a/b", "c"], 0)


def test_subset_has_only_the_selected_sets_videos_and_sentences(source, destination, tmp_path):
    for value, video_id in enumerate("abc", 1):
        add_video(source, video_id, value, [I3D, C3D])
    add_sentences(source, BERT, one=1, two=2)
    (path := tmp_path / "labels.csv").write_text("video,start,end,sentence\nv_a,0,1,one\nz,0,1,x")
    report = copy_store(
        source, store=destination, features=["i3d", BERT], videos="c", annotations=path
    )
    assert (report.missing, report.ok) == (["z"], False)
    assert destination.feature_sets() == [BERT, I3D]
    assert read_values(destination) == {"a": 1, "c": 3}
    assert destination.list_video_records().keys() == {"a", "c"}
    assert destination.list_sentences(BERT) == {"one"}
    assert destination.read_text(BERT, ["one"])[0].tokens.tolist() == [[1] * 3] * 2


@pytest.mark.parametrize("sets", [(I3D, I3D), (I3D, C3D), (IMPORTED, IMPORTED)])
def test_collision_is_reported_and_the_rest_is_merged(source, destination, sets):
    add_video(destination, "a", 1, sets[:1])
    add_video(source, "a", 2, sets[1:])
    add_video(source, "b", 3, sets[1:])
    files = read_files(destination)
    report = copy_store(source, store=destination)
    assert (report.copied, list(report.failed), report.ok) == (["b"], ["a"], False)
    assert read_files(destination).items() >= files.items()
    assert read_values(destination, sets[0])["a"] == 1


def test_merge_adds_a_set_to_a_video_and_keeps_its_path(source, destination):
    add_video(source, "a", 1, [I3D, C3D])
    add_video(destination, "a", 1)
    destination.write_video_record(replace(source.get_video_record("a"), path="/moved"))
    assert copy_store(source, store=destination).copied == ["a"]
    assert read_values(destination, C3D) == {"a": 1}
    assert destination.get_video_record("a").path == "/moved"


def test_stale_entries_are_neither_copied_nor_counted_as_present(source, destination):
    add_video(source, "a", 1, [C3D])
    add_video(source, "a", 2)
    add_video(destination, "a", 2)
    destination.write_video_record(VideoRecord("a", "/a", "f" * 64, None))
    assert copy_store(source, store=destination).copied == ["a"]
    assert (destination.feature_sets(), read_values(destination)) == ([I3D], {"a": 2})


def test_correctly_decoded_rows_replace_misread_ones_but_not_the_reverse(source, destination):
    add_video(destination, "a", 1, [I3D, C3D])
    add_video(source, "a", 1, provenance={"decoding_revision": 2}, min_decoding_revision=2)
    revisions = {"min_decoding_revision": 2, "min_served_revision": 2}
    source.write_video_record(replace(source.get_video_record("a"), **revisions))
    assert "misread" in copy_store(destination, store=source).failed["a"]
    assert copy_store(source, store=destination).copied == ["a"]
    assert destination.entry(I3D, "a").decoding_revision == 2
    assert destination.video_ids(C3D) == []


def test_colliding_imported_sentence_is_kept(source, destination):
    add_sentences(destination, IMPORTED_TEXT, one=1, two=2)
    add_sentences(source, IMPORTED_TEXT, one=1, two=5, three=3)
    report = copy_store(source, store=destination)
    assert (report.sentences, report.colliding_sentences) == (1, {IMPORTED_TEXT.id: ["two"]})
    features = destination.read_text(IMPORTED_TEXT, ["one", "two", "three"])
    assert [text.pooled[0] for text in features] == [1, 2, 3]


def test_damage_is_not_copied_and_is_repaired_from_a_copy(source, destination):
    add_video(source, "a", 1)
    add_video(source, "b", 2)
    copy_store(source, store=destination)
    shard_path = next(Path(source.location).glob("*/a/*/c.0.0"))
    shard_path.write_bytes(b"\xff" + shard_path.read_bytes()[1:])
    report = copy_store(source, store=Path(source.location).with_name("third"))
    assert (report.copied, "damaged" in report.failed["a"]) == (["b"], True)
    shard_path.unlink()
    assert copy_store(destination, store=source).copied == ["a"]
    assert read_values(source) == {"a": 1, "b": 2}


@pytest.mark.parametrize("write_count", range(2, 17, 2))
def test_interrupted_copy_leaves_whole_entries_and_resumes(
    source, destination, monkeypatch, write_count
):
    add_video(source, "a", 1, [I3D, C3D])
    add_sentences(source, BERT, one=1)
    put, remaining_writes = LocalBackend.put, iter(range(write_count))

    def put_until_full(*arguments):
        if next(remaining_writes, None) is None:
            raise StoreError("The disk is full.")
        put(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(LocalBackend, "put", put_until_full)
        assert copy_store(source, store=destination).stopped == "The disk is full."
    assert verify_store(destination).damaged == {}
    assert copy_store(source, store=destination).ok
    assert read_files(destination) == read_files(source)


def test_concurrent_merges_give_each_id_one_content(tmp_path):
    generator = random.Random(0)
    sources = [open_store(tmp_path / str(index), create=True) for index in range(3)]
    for store in sources:
        for video_id in "abcd":
            add_video(store, video_id, generator.randint(1, 2), [I3D, C3D])
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(lambda s: copy_store(s, store=tmp_path / "merged"), sources))
    merged = read_values(tmp_path / "merged")
    assert (list(merged), merged) == (list("abcd"), read_values(tmp_path / "merged", C3D))
    for store, report in zip(sources, reports, strict=True):
        assert report.failed.keys() == {v for v, x in read_values(store).items() if x != merged[v]}


def test_invalid_request_creates_no_store(source, tmp_path):
    with pytest.raises(InputError, match="no feature sets"):
        copy_store(source, store=tmp_path / "new")
    add_video(source, "a", 1)
    for options, message in [
        ({"features": "c3d"}, "no feature set 'c3d'"),
        ({"features": C3D}, "no feature set"),
        ({"videos": ["z"]}, "none of the requested videos"),
        ({"videos": []}, "none of the requested videos"),
        ({"store": f"{source.location}/"}, "both"),
    ]:
        with pytest.raises((InputError, NotStoredError), match=message):
            copy_store(source, **{"store": tmp_path / "new"} | options)
    assert not (tmp_path / "new").exists()


def test_deleting_a_set_keeps_other_sets_and_foreign_nodes(source):
    add_video(source, "a", 1)
    files = read_files(source)
    add_video(source, "a", 1, [C3D])
    add_sentences(source, BERT, one=1)
    foreign_path = Path(C3D.id, "mine", "zarr.json")
    files[foreign_path] = json.dumps({"zarr_format": 3, "node_type": "group"}).encode()
    source.backend.put(str(foreign_path), files[foreign_path])
    with pytest.raises(NotStoredError):
        source.delete_feature_sets(["c3d", "absent"])
    assert source.delete_feature_sets(["c3d", "bert"]) == [C3D, BERT]
    assert (source.feature_sets(), read_files(source)) == ([I3D], files)


def test_status_names_the_videos_that_a_set_lacks(source):
    slowfast, other_ids = (replace(IMPORTED, name=name) for name in ("slowfast", "tsp"))
    add_video(source, "a", 1, [IMPORTED, slowfast])
    add_video(source, "b", 1, [IMPORTED, slowfast])
    add_video(source, "v_a", 1, [other_ids])
    source.delete_videos(["b"], features="slowfast")
    statuses = get_status(source).feature_sets
    assert [status.missing_video_ids for status in statuses] == [[], ["b"], []]
