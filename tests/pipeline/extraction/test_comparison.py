"""Entries that an earlier decoding revision misread are extracted again, and no others."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import vidground
from tests.support.fake_encoders import write_video
from vidground.pipeline.extraction.planning import plan_extraction
from vidground.pipeline.extraction.request import ExtractionRequest
from vidground.storage.backends.local import LocalBackend
from vidground.storage.errors import NotStoredError, StoreError
from vidground.storage.summary import get_status

SELECTORS = ["toy:frames=2", "toy:frames=1"]
OLD_VALUE = 999


@pytest.fixture
def videos(tmp_path):
    write_video(tmp_path / "videos" / "plain.mp4", 1)
    cropped_path = Path(__file__).parents[1] / "decoding" / "container_crop.mp4"
    shutil.copy(cropped_path, tmp_path / "videos" / "cropped.mp4")
    return tmp_path / "videos"


@pytest.fixture
def store(videos, run_extraction, tmp_path):
    """Two sets as revision 1 wrote them, with OLD_VALUE in every row."""
    run_extraction(videos, tmp_path / "store", SELECTORS)
    store = vidground.open_store(tmp_path / "store")
    for path in (tmp_path / "store" / "videos").glob("*/zarr.json"):
        document = json.loads(path.read_text())
        attributes = {k: v for k, v in document["attributes"].items() if "revision" not in k}
        path.write_text(json.dumps(document | {"attributes": attributes}))
    for feature_set in store.feature_sets():
        for video_id, entry in store.list_entries(feature_set).items():
            assert entry.provenance["decoding_revision"] == 2
            rows = np.full((entry.rows, entry.width), OLD_VALUE)
            options = {
                "source_digest": entry.source_digest,
                "duration_seconds": entry.duration_seconds,
            }
            store.write(feature_set, video_id, rows, **options)
    return store


@pytest.fixture
def probed_names(reusable_engine, store, monkeypatch):
    """The files that planning probes, with the engine's process to save starting another."""
    names = []

    def map_with_decoders(function, items, *_):
        names.extend(item.video.id for item in items)
        return [reusable_engine._decoders.call(lambda d, i=item: function(d, i)) for item in items]

    monkeypatch.setattr(
        "vidground.pipeline.extraction.comparison.map_with_decoders", map_with_decoders
    )
    return names


def is_old(store, selector, video_id):
    return store.read(selector, video_id).features[0, 0] == OLD_VALUE


def read_files(store):
    return {path: path.read_bytes() for path in Path(store.location).rglob("*") if path.is_file()}


def test_only_misread_entries_are_replaced_and_each_file_is_probed_once(
    videos, store, run_extraction, probed_names, monkeypatch, caplog
):
    put = LocalBackend.put

    def put_and_read(*arguments):  # the replacement is atomic: a read never fails
        put(*arguments)
        store.read(SELECTORS[0], "cropped")

    with monkeypatch.context() as patch:
        patch.setattr(LocalBackend, "put", put_and_read)
        report = run_extraction(videos, store.location, SELECTORS[0])
    assert (report.extracted, report.skipped) == (["cropped"], ["plain"])
    assert (is_old(store, SELECTORS[0], "cropped"), is_old(store, SELECTORS[0], "plain")) == (0, 1)

    assert f"extracted again too: {store.get_feature_set(SELECTORS[1]).id}" in caplog.text
    with pytest.raises(NotStoredError, match="misread"):
        store.read(SELECTORS[1], "cropped")
    assert sorted(s.missing_video_count for s in get_status(store).feature_sets) == [0, 1]

    moved = shutil.move(videos, videos.with_name("moved"))
    assert run_extraction(moved, store.location, SELECTORS).extracted == ["cropped"]
    assert not is_old(store, SELECTORS[1], "cropped")
    files = read_files(store)
    assert run_extraction(moved, store.location, SELECTORS).extracted == []
    assert (sorted(probed_names), read_files(store)) == (["cropped", "plain"], files)


def test_probe_result_survives_an_interruption(videos, store, probed_names, caplog):
    request = ExtractionRequest(videos=videos, store=store.location, encoders="toy")
    for _ in range(2):
        assert [job.video.id for job in plan_extraction(request).jobs] == ["cropped"]
    caplog.clear()
    assert (len(probed_names), is_old(store, SELECTORS[0], "cropped")) == (2, True)
    assert "misread, such as 'cropped'" in caplog.text


def test_dry_run_and_read_only_store_write_nothing(videos, store, run_extraction, monkeypatch):
    files = read_files(store)
    estimate = vidground.extract(videos, store=store, encoders="toy", dry_run=True)
    assert (estimate.videos_done, estimate.videos_left, read_files(store)) == (1, 1, files)

    def reject_write(*_):
        raise StoreError("Read-only file system.")

    monkeypatch.setattr(LocalBackend, "put", reject_write)
    report = run_extraction(videos / "plain.mp4", store.location)
    assert (report.ok, report.skipped) == (True, ["plain"])
