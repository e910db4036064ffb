import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import vidground
from tests.support.fake_encoders import BrightnessNetwork, FakeEncoder, write_video
from vidground.extractors import digests
from vidground.extractors.registry import parse_encoder
from vidground.extractors.runtime.runner import Runner
from vidground.pipeline.extraction.dry_run import estimate_extraction
from vidground.pipeline.extraction.engine import Engine
from vidground.pipeline.extraction.planning import (
    plan_extraction,
    plan_videos,
)
from vidground.pipeline.extraction.request import ExtractionRequest
from vidground.pipeline.extraction.runner import run_plan
from vidground.pipeline.features.text import TextFeatureProvider
from vidground.storage.summary import get_status

pytestmark = pytest.mark.usefixtures("fake_encoders")


@pytest.fixture
def videos(tmp_path):
    write_video(tmp_path / "videos" / "a.mp4", duration_seconds=2.5)
    write_video(tmp_path / "videos" / "deep" / "b.MKV", initial_brightness=100, size=(48, 32))
    return tmp_path / "videos"


@pytest.fixture
def extract(videos, tmp_path):
    def run(paths=videos, encoders="toy", store=tmp_path / "store", **options):
        options = {"workers": 1} | options
        report = vidground.extract(paths, store=store, encoders=encoders, **options)
        return report, vidground.open_store(store)

    return run


@pytest.fixture
def annotations(tmp_path):
    path = tmp_path / "captions.json"
    spans = {"duration": 2.5, "timestamps": [[0, 1], [1, 2], [0, 2]]}
    sentences = {"sentences": ["one two", "three", "one two"]}
    path.write_text(json.dumps({"v_a": spans | sentences, "v_missing": spans | sentences}))
    return path


def test_rows_follow_time_rule_independent_of_other_encoders(extract, tmp_path):
    report, store = extract()
    assert (sorted(report.extracted), report.video_seconds, report.ok) == (["a", "b"], 5.5, True)
    rows = store.read("toy", "a")
    assert rows.spans_seconds.tolist() == [[0, 1], [1, 2], [2, 2.5]]
    frames = np.array([[2, 7], [12, 17], [22, 24]])  # at 0.25, 0.75, 1.25 s ...; the last repeats
    assert rows.features == pytest.approx(20 + 2 * frames, abs=2)

    _, shared_store = extract(
        encoders=["toy:side=20,stride=0.3", "toy"],
        store=tmp_path / "other",
        workers=2,
        batch_size=1,
    )
    for video_id in "ab":
        shared_features = shared_store.read("toy:side=8", video_id).features
        assert np.array_equal(shared_features, store.read("toy", video_id).features)
    with pytest.raises(vidground.StoreError, match=r"matches 2 feature sets(.|\n)*side=20"):
        shared_store.read("toy", "a")


def test_rerun_loads_no_network_and_hashes_no_video(extract, videos, monkeypatch):
    extract()
    monkeypatch.setattr(
        FakeEncoder, "build_network", lambda *_: pytest.fail("a network was loaded")
    )
    moved = shutil.move(videos, videos.with_name("moved"))
    report, store = extract(moved)
    assert (report.extracted, report.skipped) == ([], ["a", "b"])
    assert store.get_video_record("a").path == str(moved / "a.mp4")

    def digest_weights_only(paths, digest=digests.compute_content_digest):
        assert paths == []
        return digest(paths)

    monkeypatch.setattr(digests, "compute_content_digest", digest_weights_only)
    assert extract(moved)[0].skipped == ["a", "b"]


def test_modified_file_invalidates_its_features(extract, videos):
    _, store = extract(encoders=["toy", "toy:frames=1"])
    path = videos / "a.mp4"
    original, times = path.read_bytes(), path.stat()
    write_video(path, duration_seconds=2.5, initial_brightness=120)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    report, _ = extract()
    assert (report.extracted, report.skipped) == (["a"], ["b"])
    assert store.read("toy:frames=2", "a").features[0, 0] == pytest.approx(124, abs=2)
    assert store.video_ids("toy:frames=1") == ["b"]
    with pytest.raises(vidground.NotStoredError, match="has changed"):
        store.read("toy:frames=1", "a")

    path.write_bytes(original[:100])
    assert list(extract()[0].failed) == ["a"]
    assert store.video_ids("toy:frames=2") == ["a", "b"]

    path.write_bytes(original)  # the features of the original content are valid again
    assert extract(encoders="toy:frames=1")[0].skipped == ["a", "b"]
    assert get_status(store).failures == []


def test_id_collision_is_rejected_until_stored_video_is_forgotten(extract, tmp_path):
    _, store = extract()
    before = store.read("toy", "a").features
    colliding_video = write_video(tmp_path / "day2" / "a.mp4", duration_seconds=1)
    assert "videos/a.mp4" in extract(colliding_video)[0].failed["a"]
    with pytest.raises(vidground.NotStoredError, match="'typo'"):
        store.delete_videos(["a", "typo"])
    assert np.array_equal(store.read("toy", "a").features, before)
    store.delete_videos(["a"])
    assert (store.video_ids("toy"), list(store.list_video_records())) == (["b"], ["b"])
    assert extract(colliding_video)[0].extracted == ["a"]


def test_invalid_video_does_not_affect_others(extract, videos):
    (videos / "page.mp4").write_text("<html>403</html>")
    (videos / "link.mp4").symlink_to(videos / "nowhere")
    os.mkfifo(videos / "pipe.mp4")
    report, store = extract(encoders=["toy", "toy:gain=600"])  # b overflows float16 in the second
    assert (report.extracted, report.ok) == (["a"], False)
    assert [store.video_ids(feature_set) for feature_set in store.feature_sets()] == [["a"], ["a"]]
    reasons = {record.video_id: record.failure for record in get_status(store).failures}
    assert reasons == report.failed
    assert "web page" in reasons["page"]
    assert "dtype=float32" in reasons["b"]
    assert reasons.keys() == {"page", "link", "pipe", "b"}

    write_video(videos / "page.mp4")
    extract(videos / "page.mp4", ["toy", "toy:gain=600"])
    assert "page" not in {record.video_id for record in get_status(store).failures}


def test_annotations_select_videos_and_provide_sentences(extract, annotations):
    options = {"encoders": ["toy", "toy-words"], "annotations": annotations}
    report, store = extract(**options)
    assert (report.extracted, report.missing, report.sentences) == (["a"], ["v_missing"], 2)
    assert store.read_text("toy-words", ["one two"])[0].tokens.tolist() == [[3, 1], [3, 1]]
    assert extract(**options)[0].sentences == 0

    stored, new = TextFeatureProvider(store, "toy-words").get_features(["three", "a new one"])
    assert (stored.pooled.tolist(), len(new.tokens)) == ([5, 1], 3)
    assert store.list_sentences("toy-words") == {"one two", "three"}


def test_dry_run_writes_nothing_and_estimates_disk_usage(extract, videos, tmp_path):
    request = ExtractionRequest(
        videos=videos, store=tmp_path / "store", encoders="toy:repeats=50000"
    )
    estimate = estimate_extraction(request)
    assert not (tmp_path / "store").exists()
    assert (estimate.videos, estimate.videos_done, estimate.hours * 3600) == (
        2,
        0,
        pytest.approx(5.5),
    )
    extract(encoders="toy:repeats=50000")
    created_paths = list((tmp_path / "store").rglob("*"))
    assert estimate.files == len(created_paths) - 5  # the store's and the set's own
    assert estimate.disk_bytes == pytest.approx(
        sum(path.stat().st_size for path in created_paths), rel=0.05
    )
    assert (estimate_extraction(request).videos_done, estimate_extraction(request).disk_bytes) == (
        2,
        0,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoders": "nope"}, "no encoder 'nope'.*i3d"),
        ({"encoders": []}, "Name an encoder"),
        ({"encoders": "i3d:stride=0"}, "stride=0"),
        ({"encoders": "i3d:stride=nan"}, "stride=nan"),
        ({"encoders": "i3d:stride=0,5"}, "a point for decimals"),
        ({"encoders": "i3d:strid=1"}, "no setting 'strid'"),
        ({"encoders": "i3d:weights=absent.pt"}, r"absent\.pt.*https://"),
        ({"encoders": "i3d"}, r"(?s)rgb_imagenet\.pt.*put it at"),
        ({"encoders": f"i3d:weights={__file__}"}, "not a torch checkpoint"),
        ({"encoders": "bert"}, "needs --annotations"),
        ({"recipe": "nope"}, "recipe 'nope'"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"shard": "2/2"}, "from 0 to N-1"),
        ({"workers": 0}, "workers=0"),
        ({"weights": "my.pt"}, "i3d:weights=my.pt"),
        ({"paths": "/no/such/path"}, "no file or"),
        ({"paths": os.path.dirname(__file__)}, "No videos"),  # noqa: PTH120
    ],
)
def test_invalid_option_fails_before_store_is_created(extract, tmp_path, options, message):
    with pytest.raises((vidground.InputError, vidground.EncoderError), match=message):
        extract(**options)
    assert not (tmp_path / "store").exists()


def test_duplicate_id_is_rejected_but_repeated_path_is_deduplicated(videos, tmp_path):
    request = ExtractionRequest(
        videos=[videos, videos / "a.mp4"], store=tmp_path / "store", encoders="toy"
    )
    (videos / "loop").symlink_to(videos)
    (videos / "._a.mp4").write_text("macOS metadata")
    write_video(videos / "...Baby One More Time.mp4")
    assert len(plan_extraction(request).jobs) == 3
    write_video(videos / "deep" / "a.mov")
    with pytest.raises(vidground.InputError, match=r"a\.mp4 and .*a\.mov"):
        plan_extraction(request)


def test_batches_are_filled_across_videos(tmp_path, monkeypatch):
    for index in range(6):
        write_video(tmp_path / f"{index}.mp4", duration_seconds=1)
    batch_sizes, forward = [], BrightnessNetwork.forward
    monkeypatch.setattr(
        BrightnessNetwork, "forward", lambda s, x: batch_sizes.append(len(x)) or forward(s, x)
    )
    monkeypatch.setattr("vidground.pipeline.extraction.batching.BATCH_TIMEOUT_SECONDS", 600)
    request = ExtractionRequest(
        videos=tmp_path, store=tmp_path / "s", encoders="toy", workers=1, batch_size=3
    )
    plan = plan_extraction(request)
    with Engine(request, plan.encoders) as engine:
        assert len(list(engine.run_jobs(plan.jobs))) == 6
    assert batch_sizes == [3, 3]


def test_batch_size_shrinks_after_out_of_memory_error(monkeypatch):
    max_batch_size, forward = 3, BrightnessNetwork.forward

    def forward_with_memory_limit(self, windows):
        if len(windows) > max_batch_size:
            raise torch.OutOfMemoryError
        return forward(self, windows)

    monkeypatch.setattr(BrightnessNetwork, "forward", forward_with_memory_limit)
    runner = Runner(parse_encoder("toy"), torch.device("cpu"), batch_size=16)
    windows = [torch.full((1, 2, 2, 3), level, dtype=torch.uint8) for level in range(11)]
    assert [rows.item() for rows in runner.encode_windows(windows)] == list(range(11))
    assert runner.batch_size == 2
    max_batch_size = 0
    with pytest.raises(vidground.EncoderError, match="does not fit"):
        runner.encode_windows(windows)


def test_extract_accepts_store_and_annotations_objects(videos, annotations, tmp_path):
    store = vidground.open_store(tmp_path / "store", create=True)
    parsed = vidground.read_annotations(annotations)
    options = {"store": store, "encoders": ["toy", "toy-words"], "annotations": parsed}
    estimate = vidground.extract(videos, dry_run=True, **options)
    assert (estimate.videos_left, estimate.sentences_left, store.feature_sets()) == (1, 2, [])
    report = vidground.extract(videos, workers=1, **options)
    assert (report.extracted, report.missing, report.sentences) == (["a"], ["v_missing"], 2)
    assert store.video_ids("toy") == ["a"]
    with pytest.raises(vidground.InputError, match="has no queries"):
        vidground.extract(videos, **options | {"annotations": replace(parsed, queries=())})


def test_plan_videos_needs_encoders_only_to_execute(extract, videos, tmp_path):
    _, store = extract(videos / "a.mp4")
    request = ExtractionRequest(videos=videos, store=tmp_path / "new", encoders="toy", workers=1)
    full_plan = plan_extraction(request)
    video_a, video_b = sorted((job.video for job in full_plan.jobs), key=lambda video: video.id)
    plan = plan_videos([video_a, video_b], store.feature_sets(), store)
    assert (plan.completed_videos, [job.video for job in plan.jobs]) == ([video_a], [video_b])
    request = replace(request, store=store.location)
    report = run_plan(request, plan.with_encoders(full_plan.encoders))
    assert (report.skipped, report.extracted) == (["a"], ["b"])
    plan = plan_videos([replace(video_b, id="a")], store.feature_sets(), store)
    assert (plan.jobs, [job.video.id for job in plan.collisions]) == ([], ["a"])
