import json
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from vidground._core.errors import VidgroundError
from vidground.pipeline.features.exchange import export_features, import_features
from vidground.pipeline.features.text import TextFeatureProvider
from vidground.storage.errors import NotStoredError
from vidground.storage.integrity import verify_store
from vidground.storage.records import FeatureSet, TextFeatures
from vidground.storage.store import find_store, open_store

# Lighthouse numbers Charades-STA's queries from 0, and two queries may share a sentence.
SENTENCES = {0: "opens a door", 1: "drinks café au lait", 2: "opens a door"}


def create_tokens(sentence):
    values = np.random.default_rng(len(sentence)).normal(size=(len(sentence.split()), 4))
    return values.astype("f2").astype("f4")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    record = {"vid": "a", "duration": 2, "relevant_windows": [[0, 1]]}
    lines = [json.dumps(record | {"qid": qid, "query": s}) for qid, s in SENTENCES.items()]
    Path("queries.jsonl").write_text("\n".join(lines))


def import_text(path, **options):
    return import_features(path, store="store", **{"name": "words"} | options)


def write_lighthouse_files(prefix="qid"):
    for qid, sentence in SENTENCES.items():
        tokens = create_tokens(sentence)
        np.savez(f"in/{prefix}{qid}.npz", last_hidden_state=tokens, pooler_output=tokens[-1])


class FileCreator:
    def __reduce__(self):
        return open, ("created", "w")


@pytest.mark.parametrize("prefix", ["qid", ""])
def test_lighthouse_text_is_paired_by_query_id(prefix):
    write_lighthouse_files(prefix)
    report = import_text("in", annotations="queries.jsonl")
    assert (report.imported, report.failed, report.missing) == ([*SENTENCES.values()][:2], {}, [])
    for sentence in SENTENCES.values():
        (text,) = open_store("store").read_text("words", [sentence])
        np.testing.assert_array_equal(text.tokens, create_tokens(sentence))
        np.testing.assert_array_equal(text.pooled, create_tokens(sentence)[-1])


def test_query_ids_need_the_annotations_that_define_them():
    write_lighthouse_files()
    Path("positions.txt").write_text("".join(f"a 0 1##{s}\n" for s in SENTENCES.values()), "utf-8")
    for options, message in [
        ({}, "Pass the --annotations"),
        ({"annotations": "positions.txt"}, "has no query ids"),
        ({"annotations": "queries.jsonl", "stride_seconds": 1}, "omit --stride"),
        ({"annotations": "queries.jsonl", "key": "absent"}, "has no array 'absent'"),
    ]:
        with pytest.raises(VidgroundError, match=message):
            import_text("in", **options)
    assert find_store("store") is None


def write_hdf5(arrays, path):
    with h5py.File(path, "w") as file:
        file.update({str(key): array for key, array in arrays.items()})


WRITERS = {
    "all.h5": write_hdf5,
    "all.npz": lambda arrays, path: np.savez(path, **{str(k): v for k, v in arrays.items()}),
    "all.pt": lambda arrays, path: torch.save(
        {k: torch.tensor(v) for k, v in arrays.items()}, path
    ),
    "all.pkl": lambda arrays, path: Path(path).write_bytes(pickle.dumps(arrays)),
    "in": lambda arrays, path: [np.save(f"{path}/{k}.npy", v) for k, v in arrays.items()],
}


@pytest.mark.parametrize("path", WRITERS)
@pytest.mark.parametrize("is_keyed_by_id", [False, True])
def test_each_container_gives_the_same_text(path, is_keyed_by_id):
    arrays = {
        qid if is_keyed_by_id else f"{s} ".replace("é", "e\u0301"): create_tokens(s)
        for qid, s in SENTENCES.items()
    }
    WRITERS[path](arrays, path)
    import_text(path, kind="text", annotations="queries.jsonl" if is_keyed_by_id else None)
    (text,) = open_store("store").read_text("words", [SENTENCES[1]])
    np.testing.assert_array_equal(text.tokens, create_tokens(SENTENCES[1]))
    np.testing.assert_allclose(text.pooled, text.tokens.mean(0), atol=1e-3)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_mac_records_give_a_vector_for_each_sentence(protocol):
    records = [
        {
            "sentence": sentence,
            "sent_skip_thought_vec": [create_tokens(sentence)[:1].astype(">f4")],
            "obj_spacy_vec": [np.ones(300)],
            "offset_start": np.float64(3),
        }
        for sentence in SENTENCES.values()
    ]
    Path("mac.pkl").write_bytes(pickle.dumps({"a": {"a_0_30": records}}, protocol))
    assert import_text("mac.pkl").imported == [*SENTENCES.values()][:2]
    (text,) = open_store("store").read_text("words", [SENTENCES[1]])
    np.testing.assert_array_equal(text.pooled, create_tokens(SENTENCES[1])[0])
    assert text.tokens.shape == (1, 4)


def test_python_2_pickle_is_read():
    Path("old.pkl").write_bytes(
        b"(dS'a door'\ncnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR"
        b"(I1\n(I1\ntcnumpy\ndtype\n(S'f4'\nI0\nI1\ntR(I3\nS'<'\nNNNI-1\nI-1\nI0\ntb"
        b"I00\nS'\\x00\\x00\\xc0?'\ntbs."
    )
    import_text("old.pkl")
    assert open_store("store").read_text("words", ["a door"])[0].pooled.tolist() == [1.5]


@pytest.mark.parametrize("path", ["code.pkl", "code.pt"])
def test_files_never_run_code(path):
    Path("code.pkl").write_bytes(pickle.dumps({"a door": FileCreator()}))
    torch.save({"a door": FileCreator()}, "code.pt")
    with pytest.raises(VidgroundError, match="Cannot read"):
        import_text(path)
    assert not Path("created").exists()


def test_invalid_and_conflicting_text_fails_only_its_sentence():
    arrays = {"a b": np.ones(2), "c d": np.ones(2), "c d ": np.zeros(2), "e f": np.ones(3)}
    WRITERS["all.pkl"](arrays | {"g h": np.full(2, np.nan), "i j": np.array([{}])}, "all.pkl")
    report = import_text("all.pkl")
    reasons = {"c d": "different features", "e f": "width 3", "g h": "NaN", "i j": "dtype"}
    assert (report.imported, report.failed.keys()) == (["a b"], reasons.keys())
    assert all(reason in report.failed[sentence] for sentence, reason in reasons.items())
    with pytest.raises(NotStoredError, match=r"has no encoder.*'c d'"):
        TextFeatureProvider(open_store("store"), "words").get_features(["a b", "c d"])


def test_stored_text_is_replaced_only_with_replace():
    def read_values():
        return [text.pooled[0] for text in store.read_text("words", ["a b", "c d"])]

    WRITERS["all.pkl"]({"a b": np.ones(2), "c d": np.ones(2)}, "all.pkl")
    import_text("all.pkl")
    store = open_store("store")
    WRITERS["all.pkl"]({"a b": np.ones(2), "c d": np.full((3, 2), 2)}, "all.pkl")
    report = import_text("all.pkl")
    assert (report.unchanged, list(report.failed), read_values()) == (["a b"], ["c d"], [1, 1])
    assert import_text("all.pkl", replace=True).imported == ["c d"]
    assert read_values() == [1, 2]
    report = verify_store(store, litter_age_seconds=0)
    assert (report.damaged, report.orphaned_files) == ({}, [])


def test_tensor_files_are_imported_as_videos():
    rows = torch.arange(8.0).reshape(2, 4)
    torch.save(rows.clone().requires_grad_(), "in/plain.pt")
    torch.save(rows.bfloat16(), "in/bfloat.pth")
    torch.save({"features": rows, "mask": torch.ones(2, 1), "fps": 30}, "in/named.pt")
    torch.save(rows, "in/legacy.pt", _use_new_zipfile_serialization=False)
    torch.save([rows], "in/list.pt")
    Path("in/cut.pt").write_bytes(Path("in/plain.pt").read_bytes()[:-30])
    torch.save({"a": rows, "b": {"rgb": rows}}, "all.pt")
    report = import_features("in", store="store", name="mine", stride_seconds=1)
    assert report.failed.keys() == {"list", "cut"}
    import_features("all.pt", store="store", name="mine", stride_seconds=1)
    store = open_store("store")
    assert store.video_ids("mine") == ["a", "b", "bfloat", "legacy", "named", "plain"]
    for video_id in store.video_ids("mine"):
        np.testing.assert_array_equal(store.read("mine", video_id).features, rows)


def test_sets_keep_their_origin_through_repeated_exports():
    i3d, bert = FeatureSet("i3d", "video", stride_seconds=1.0), FeatureSet("bert", "text")
    store = open_store("store", create=True)
    for feature_set in (i3d, bert):
        store.add_feature_set(feature_set)
    store.write(i3d, "a", np.ones((2, 3)), duration_seconds=2)
    tokens = {sentence: create_tokens(sentence) for sentence in SENTENCES.values()}
    store.write_text(bert, {s: TextFeatures(rows, rows[0]) for s, rows in tokens.items()})
    for name in ("first", "second"):
        export_features(store, format="lighthouse", out=name, annotations="queries.jsonl")
        video_set = import_features(name, store=f"{name}.zarr").feature_set
        import_features(f"{name}/text", store=f"{name}.zarr", annotations=f"{name}/queries.jsonl")
        store = open_store(f"{name}.zarr")
        assert store.find_equivalent_set(i3d) == store.get_feature_set("i3d") == video_set != i3d
        assert store.find_equivalent_set(FeatureSet("i3d", "video", stride_seconds=2.0)) is None
        (text,) = TextFeatureProvider(store, bert).get_features([SENTENCES[1]])
        np.testing.assert_array_equal(text.tokens, tokens[SENTENCES[1]])
