"""A search across a store equals a search of each video, whatever happened to its index."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from tests.support import color_model, s3_server
from tests.support.synthetic_dataset import SENTENCES
from vidground.grounding.search.quantization import compute_upper_bound, quantize_vectors
from vidground.grounding.search.searcher import Search
from vidground.storage.errors import DamagedEntryError
from vidground.storage.store import Store, open_store

pytestmark = pytest.mark.usefixtures("color_encoders")


def write_random_video(store, video_id, seed, **options):
    rows = np.random.default_rng(seed).standard_normal((20 + seed % 7, 3)).cumsum(axis=0)
    feature_set = store.get_feature_set("colour")
    store.write(feature_set, video_id, rows, duration_seconds=len(rows), **options)


def create_store(location):
    store = color_model.add_video(location, "green", [("green", 5)])
    for seed in range(8):
        write_random_video(store, f"v/{seed}", seed)
    return store


@pytest.fixture
def store():
    return create_store("store")


def list_index_files():
    return sorted(Path("cache/search-index").glob("*/*"))


def assert_equals_exhaustive_search(
    search, selector="colour", sentences=("red", "blue"), **options
):
    reference = Search(search.store.location, **options)
    for sentence in sentences:
        rankings = [reference.find(sentence, id_, 4) for id_ in search.store.video_ids(selector)]
        rankings.sort(key=lambda moments: -moments[0].score)
        expected = sorted(sum(rankings, []), key=lambda moment: -moment.score)[:4]  # noqa: RUF017
        assert search.find(sentence, count=4) == expected


@pytest.mark.parametrize("seed", range(20))
def test_bound_is_above_and_near_the_maximum(seed):
    rng = np.random.default_rng(seed)
    count, width = rng.integers(1, 2000), rng.integers(1, 200)
    scales, offsets = np.exp(rng.normal(0, 2, width)), rng.normal(0, 3, width)
    vectors = (rng.standard_normal((count, width)) * scales + offsets).astype(np.float32)
    biases = rng.standard_normal(count, np.float32)
    data = np.frombuffer(quantize_vectors(vectors, biases), np.uint8)
    for query in rng.standard_normal((5, width), np.float32):
        excess = compute_upper_bound(data, query) - (vectors @ query + biases).max()
        assert 0 <= excess < 0.2 * np.linalg.norm(query * scales) + 0.1


def test_later_search_reads_only_the_best_videos(store, monkeypatch):
    expected = Search(store).find("green", count=1)
    read = Mock(wraps=Store.read_entry)
    monkeypatch.setattr(Store, "read_entry", lambda *arguments: read(*arguments))
    assert Search("store").find("green", count=1) == expected
    assert 1 <= read.call_count <= 3


def assert_index_follows_changes(store):
    search = Search(store)
    assert_equals_exhaustive_search(search)
    color_model.add_video(store, "added", [("blue", 4), ("red", 4)])
    assert_equals_exhaustive_search(search)
    color_model.add_video(store, "green", [("red", 5)])
    assert_equals_exhaustive_search(search)
    store.delete_videos(["added", "green"])
    assert_equals_exhaustive_search(search)
    assert len(list_index_files()) == 8


def test_index_follows_added_changed_and_forgotten_videos(store):
    assert_index_follows_changes(store)


@pytest.mark.skipif(not shutil.which("weed"), reason=s3_server.SKIP_REASON)
def test_index_follows_changes_on_s3(tmp_path, monkeypatch):
    with s3_server.run_s3_server(tmp_path / "s3") as environment:
        s3_server.replace_aws_environment(monkeypatch, environment)
        assert_index_follows_changes(create_store(f"s3://{s3_server.BUCKET}/store"))


def test_index_follows_new_rows_of_an_unchanged_file(store):
    feature_set = store.get_feature_set("colour")
    for color in ("blue", "red"):
        rows = color_model.convert_rgb_to_features([color_model.COLORS[color]] * 3)
        store.write(feature_set, "a", rows, duration_seconds=3, source_digest="0" * 64)
        assert Search("store").find(color)[0].video_id == "a"


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-3],
        lambda data: data[:-8],
        lambda data: bytes(len(data)),
        lambda data: data[:20] + bytes([data[20] ^ 64]) + data[21:],
        lambda data: list_index_files()[0].read_bytes(),
    ],
)
def test_damaged_index_files_are_rebuilt(store, damage):
    search = Search(store)
    expected = search.find("red")
    contents = {path: path.read_bytes() for path in list_index_files()}
    for path, data in contents.items():
        path.write_bytes(damage(data))
    assert search.find("red") == expected
    assert {path: path.read_bytes() for path in list_index_files()} == contents


def test_concurrent_builders_agree(store):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: Search("store").find("red"), range(4)))
    assert results == [Search(store).find("red")] * 4
    assert len(list_index_files()) == 9


def test_unwritable_cache_keeps_the_index_in_memory(store, caplog):
    Path("cache").mkdir(exist_ok=True)
    Path("cache/search-index").write_text("not a directory")
    assert_equals_exhaustive_search(Search(store))
    assert "VIDGROUND_CACHE" in caplog.text


def test_unused_index_expires(store):
    Search(store).find("red")
    os.utime(list_index_files()[0].parent, (0, 0))
    Search(color_model.add_video("other", "a", [("red", 2)])).find("red")
    assert len(list_index_files()) == 1


def test_damaged_rows_are_an_error_unless_skipped(store):
    next(Path("store").glob("colour-*/green/*/c.0.0")).unlink()
    with pytest.raises(DamagedEntryError, match="'green'"):
        Search(store).find("red")
    search = Search(store, skip_damaged=True)
    assert len(search.find("green")) == 5
    coverage = search.get_coverage()
    assert (coverage.searched_count, coverage.stored_count) == (8, 9)
    assert coverage.feature_sets == [store.get_feature_set("colour")]


def test_pyramid_index_follows_a_retrained_run_and_new_rows(dataset, no_plots):
    store = open_store(shutil.copytree(dataset.store.location, "copy"))
    for seed in (1, 2):
        shutil.rmtree("run", ignore_errors=True)
        dataset.train("pyramid", "run", settings={"seed": seed})
        search = Search(store, run="run")
        assert_equals_exhaustive_search(search, "i3d", SENTENCES[:2], run="run")
        assert len(list_index_files()) == 16
    [best] = search.find(SENTENCES[0], count=1)
    rows = np.zeros((9, 8), np.float32)
    store.write(store.get_feature_set("i3d"), best.video_id, rows, duration_seconds=9)
    assert_equals_exhaustive_search(search, "i3d", SENTENCES[:1], run="run")

    video = search.video("val0")
    curve, [moment] = video.compute_score_curve(SENTENCES[0]), video.find(SENTENCES[0], 1)
    center_step = int((moment.start_seconds + moment.end_seconds) / 2 / curve.step_seconds)
    assert curve.values[center_step] == curve.values.max() == pytest.approx(moment.score)


def test_short_last_row_is_not_a_moment(store):
    colors = [color_model.COLORS[color] for color in ["blue"] * 5 + ["red"]]
    rows = color_model.convert_rgb_to_features(colors)
    store.write(store.get_feature_set("colour"), "a", rows, duration_seconds=5.1)
    for sentence in color_model.COLORS:
        moments = Search(store).find(sentence, "a")
        assert min(moment.end_seconds - moment.start_seconds for moment in moments) >= 1
