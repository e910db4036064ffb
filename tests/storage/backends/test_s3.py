"""The store on a real S3 server."""

import multiprocessing
import pickle
import shutil
import socket
import uuid
from itertools import pairwise

import numpy as np
import pytest

from tests.support import s3_server
from vidground.pipeline.extraction.copying import copy_store
from vidground.storage.errors import DamagedEntryError, NotStoredError, StoreError
from vidground.storage.integrity import verify_store
from vidground.storage.records import FeatureSet, TextFeatures
from vidground.storage.store import open_store

pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason=s3_server.SKIP_REASON)

VIDEO = FeatureSet("i3d", "video", stride_seconds=1.0)
TEXT = FeatureSet("bert", "text")
CREDENTIAL_VARIABLES = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]


def create_rows(row_count, seed=0):
    return np.random.default_rng(seed).normal(size=(row_count, 6)).astype(np.float16).astype("f4")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server.run_s3_server(tmp_path_factory.mktemp("s3")) as environment:
        yield environment


@pytest.fixture
def location(server, monkeypatch):
    s3_server.replace_aws_environment(monkeypatch, server)
    return f"s3://{s3_server.BUCKET}/{uuid.uuid4().hex}/my 100% features.zarr"


@pytest.fixture
def store(location):
    store = open_store(location, create=True)
    store.add_feature_set(VIDEO)
    store.write(VIDEO, "space", create_rows(700), duration_seconds=700, source_digest="a" * 64)
    return store


def test_special_character_ids_round_trip(store):
    ids = ["zarr.json", "..", "a/b", "a%2Fb", "a b+c&d?e=[1]*", "x#1", "é", "化" * 200, "\udcff"]
    ids += ["trailing ", "dot.", "~{}^`|<>\"'", "space2"]
    for seed, video_id in enumerate(ids):
        store.write(VIDEO, video_id, create_rows(3, seed), duration_seconds=3)
    reopened = pickle.loads(pickle.dumps(open_store(store.location + "/")))
    assert sorted(reopened.video_ids("i3d")) == sorted([*ids, "space"])
    for seed, video_id in enumerate(ids):
        assert np.array_equal(reopened.read("i3d", video_id).features, create_rows(3, seed))
    report = verify_store(reopened, litter_age_seconds=0)
    assert (report.checked_count, report.damaged, report.orphaned_files) == (len(ids) + 1, {}, [])


def test_text_features_round_trip(store):
    store.add_feature_set(TEXT)
    store.write_text(TEXT, {"a cat": TextFeatures(create_rows(4), create_rows(1)[0])})
    assert np.array_equal(store.read_text("bert", ["a cat"])[0].tokens, create_rows(4))


def test_overwrite_preserves_an_entry_with_the_same_prefix(store):
    store.write(VIDEO, "space2", create_rows(2), duration_seconds=2)
    store.write(VIDEO, "space", create_rows(5, 1), duration_seconds=5, source_digest="b" * 64)
    assert np.array_equal(store.read("i3d", "space").features, create_rows(5, 1))
    assert len(list(store.backend.walk(f"{VIDEO.id}/space"))) == 3
    assert np.array_equal(store.read("i3d", "space2").features, create_rows(2))


@pytest.mark.parametrize("corruption", ["flip", "delete"])
def test_damaged_entry_raises_until_repaired(store, corruption):
    (key,) = [item.key for item in store.backend.walk(VIDEO.id) if item.key.endswith("c.0.0")]
    data = bytearray(store.backend.get(key))
    data[100] ^= 1
    store.backend.put(key, bytes(data)) if corruption == "flip" else store.backend.delete(key)
    with pytest.raises(DamagedEntryError, match="'space'"):
        store.read("i3d", "space")
    assert list(verify_store(store, repair=True, litter_age_seconds=0).damaged) == [
        f"{VIDEO.id}/space"
    ]
    assert (store.video_ids("i3d"), list(store.backend.walk(f"{VIDEO.id}/space"))) == ([], [])


def test_open_store_rejects_invalid_locations(store, location):
    with pytest.raises(NotStoredError):
        open_store(location.removesuffix(".zarr"))
    with pytest.raises(StoreError, match="not a feature store"):
        open_store(location.rpartition("/")[0], create=True)
    with pytest.raises(StoreError, match="bucket"):
        open_store("s3://no-such-bucket/features.zarr", create=True)
    with pytest.raises(StoreError, match="no valid bucket name"):
        open_store("s3:///features.zarr")


def test_wrong_credentials_raise_access_denied(store, location, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StoreError, match="access is denied"):
        open_store(location)


def test_missing_credentials_send_no_metadata_request(location, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as mock_server:
        address = f"http://127.0.0.1:{mock_server.getsockname()[1]}"
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", address)
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", address)
        for name in CREDENTIAL_VARIABLES:
            monkeypatch.delenv(name)
        with pytest.raises(StoreError, match="no credentials"):
            open_store(location)
        mock_server.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock_server.accept()


def test_profile_provides_credentials_and_endpoint(store, location, server, monkeypatch, tmp_path):
    (tmp_path / "config").write_text(
        f"[profile lab]\nendpoint_url = {server['AWS_ENDPOINT_URL']}\n"
        f"aws_access_key_id = {s3_server.KEY_ID}\naws_secret_access_key = {s3_server.SECRET_KEY}\n"
    )
    for name in [*CREDENTIAL_VARIABLES, "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"]:
        monkeypatch.delenv(name)
    (closed_port,) = s3_server.find_free_ports(1)
    monkeypatch.setenv("AWS_ENDPOINT", f"http://127.0.0.1:{closed_port}")  # never AWS itself
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert open_store(location).video_ids("i3d") == ["space"]
    monkeypatch.setenv("AWS_PROFILE", "lbb")
    with pytest.raises(StoreError, match="lbb"):
        open_store(location)


def test_copy_to_and_from_s3_and_delete_a_set(store, location, tmp_path):
    store.add_feature_set(TEXT)
    store.write_text(TEXT, {"a door": TextFeatures(create_rows(2), create_rows(1)[0])})
    for source, destination in pairwise([location, tmp_path, f"{location}2", f"{location}3"]):
        report = copy_store(source, store=destination)
        assert (report.copied, report.sentences, report.ok) == (["space"], 1, True)
    copy = open_store(f"{location}3")
    assert np.array_equal(copy.read("i3d", "space").features, create_rows(700))
    copy.write(VIDEO, "space", create_rows(3), duration_seconds=3, source_digest="b" * 64)
    assert list(copy_store(store, store=copy).failed) == ["space"]
    copy.delete_feature_sets(["i3d", "bert"])
    assert [item.key for item in copy.backend.walk("")] == ["videos/zarr.json", "zarr.json"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_process_reads_entries_and_rejects_other_requests(location):
    store, video_id = open_store(location, create=True), "é 50%/a"
    store.add_feature_set(VIDEO)
    store.write(VIDEO, video_id, create_rows(3), duration_seconds=3)

    def read_in_child():
        assert np.array_equal(store.read(VIDEO, video_id).features, create_rows(3))
        with pytest.raises(StoreError, match="in a forked process"):
            store.feature_sets()

    child = multiprocessing.get_context("fork").Process(target=read_in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
