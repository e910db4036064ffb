"""Rows are superseded only by a decodable video at the same path, or on the user's request."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import vidground
from tests.support import s3_server
from tests.support.fake_encoders import write_video
from vidground.pipeline.extraction import commits
from vidground.pipeline.extraction.planning import plan_extraction
from vidground.pipeline.extraction.request import ExtractionRequest
from vidground.pipeline.extraction.runner import run_plan
from vidground.storage.integrity import verify_store
from vidground.storage.layout import claims
from vidground.storage.records import FeatureSet, VideoRecord
from vidground.storage.summary import get_status

SELECTORS = ["toy:frames=2", "toy:frames=1"]


def read_brightness(store, selector, video_id):
    """The `initial_brightness` of the stored video, which must be a multiple of 50."""
    return 50 * round(float(store.read(selector, video_id).features[0, 0]) / 50)


def test_unrelated_video_with_a_stored_id_fails_alone_unless_replace_is_set(
    run_extraction, tmp_path
):
    location = tmp_path / "store"
    run_extraction(write_video(tmp_path / "train" / "0001.mp4", 1, 50), location)
    shutil.rmtree(tmp_path / "train")
    colliding_path = write_video(tmp_path / "test" / "0001.mp4", 1, 100)
    write_video(tmp_path / "test" / "0002.mp4", 1)
    estimate = vidground.extract(tmp_path / "test", store=location, encoders="toy", dry_run=True)
    assert (list(estimate.collisions), estimate.videos_left) == (["0001"], 1)

    report, store = run_extraction(tmp_path / "test", location), vidground.open_store(location)
    assert (report.extracted, list(report.failed)) == (["0002"], ["0001"])
    assert all(text in report.failed["0001"] for text in ("train/0001.mp4", "--replace", "--ids"))
    assert read_brightness(store, "toy", "0001") == 50
    assert [failure.path for failure in get_status(store).failures] == [str(colliding_path)]

    assert run_extraction(tmp_path / "test", location, replace=True).extracted == ["0001"]
    assert (read_brightness(store, "toy", "0001"), get_status(store).failures) == (100, [])


@pytest.mark.parametrize("kept_bytes", [0, 900])
def test_truncated_file_keeps_its_rows_until_it_is_decodable(run_extraction, tmp_path, kept_bytes):
    path, location = write_video(tmp_path / "a.mp4", 1, 50), tmp_path / "store"
    run_extraction(path, location)
    content, store = path.read_bytes(), vidground.open_store(location)
    os.truncate(path, kept_bytes)
    assert list(run_extraction(path, location, replace=True).failed) == ["a"]
    assert (read_brightness(store, "toy", "a"), len(get_status(store).failures)) == (50, 1)
    path.write_bytes(content)
    assert (run_extraction(path, location).skipped, get_status(store).failures) == (["a"], [])
    assert run_extraction(write_video(path, 1, 100), location).extracted == ["a"]
    assert read_brightness(store, "toy", "a") == 100


def test_collision_after_planning_is_reported(run_extraction, reusable_engine, tmp_path):
    path = write_video(tmp_path / "late" / "clip.mp4", 1, 100)
    request = ExtractionRequest(videos=path, store=tmp_path / "store", encoders="toy")
    plan = plan_extraction(request)
    run_extraction(write_video(tmp_path / "early" / "clip.mp4", 1, 50), request.store)
    report = run_plan(request, plan, engine=reusable_engine)
    assert "early/clip.mp4" in report.failed["clip"]
    assert read_brightness(vidground.open_store(request.store), "toy", "clip") == 50


@pytest.fixture(params=["disk", "s3"])
def location(request, tmp_path, monkeypatch):
    if request.param == "disk":
        yield tmp_path / "store"
        return
    if not shutil.which("weed"):
        pytest.skip(s3_server.SKIP_REASON)
    with s3_server.run_s3_server(tmp_path / "s3") as environment:
        s3_server.replace_aws_environment(monkeypatch, environment)
        yield f"s3://{s3_server.BUCKET}/store"


def test_exactly_one_of_several_concurrent_writers_commits(location):
    store, barrier = vidground.open_store(location, create=True), threading.Barrier(4)
    store.add_feature_set(feature_set := FeatureSet("toy", "video", stride_seconds=1.0))

    def commit_video(video_id, index):
        record = VideoRecord(video_id, f"/{index}/clip.mp4", str(index) * 64, None)
        barrier.wait()
        if index == 4:  # an undecodable file must not overwrite the record of another
            return commits.commit_failure(store, record, "the file is empty", [feature_set])
        try:
            rows_by_set = {feature_set: np.full((1, 1), index)}
            commits.commit_rows(store, record, rows_by_set, {feature_set: {}}, 1, replace=False)
        except commits.VideoIdCollisionError:
            return None
        return index

    for video_id in "abc":
        with ThreadPoolExecutor(4) as pool:
            (committed_index,) = filter(None, pool.map(commit_video, [video_id] * 4, range(1, 5)))
        assert store.read("toy", video_id).features.item() == committed_index
    assert verify_store(store, litter_age_seconds=0).orphaned_files == []


def test_claim_of_a_killed_writer_blocks_only_other_content_until_it_expires(tmp_path, monkeypatch):
    store = vidground.open_store(tmp_path, create=True)
    store.backend.put(key := f"videos/a/claim_{'a' * 16}.0123456789ab.partial", b"claim")
    with store.claim_video("a", "a" * 64):
        monkeypatch.setattr(claims, "CLAIM_TIMEOUT_SECONDS", 0.3)
    with store.claim_video("a", "b" * 64):
        assert time.time() > (tmp_path / key).stat().st_mtime + 0.25
    assert verify_store(store, repair=True, litter_age_seconds=0).orphaned_files == [key]


def test_no_sequence_of_operations_loses_rows(run_extraction, tmp_path_factory):
    directory = tmp_path_factory.mktemp("contents")
    contents = {b: write_video(directory / f"{b}.mp4", 0.5, b).read_bytes() for b in (50, 100, 150)}
    contents[None] = contents[50][:200]
    paths = st.sampled_from(["x/a.mp4", "y/a.mp4", "x/b.mp4"])

    class StoreMachine(RuleBasedStateMachine):
        """`served` has the brightness that each (selector, video id) must read as."""

        @initialize()
        def create_workspace(self):
            self.root = tmp_path_factory.mktemp("workspace")
            self.store = vidground.open_store(self.root / "store", create=True)
            self.files, self.served, self.stored_paths = {}, {}, {}
            for path, brightness in (("x/a.mp4", 50), ("y/a.mp4", 100), ("x/b.mp4", 150)):
                self.overwrite_file(path, brightness)
            self.extract_file("x/a.mp4", SELECTORS, replace=False)

        @rule(path=paths, brightness=st.sampled_from(list(contents)))
        def overwrite_file(self, path, brightness):
            (self.root / path).parent.mkdir(exist_ok=True)
            (self.root / path).write_bytes(contents[brightness])
            self.files[path] = brightness

        @rule(source=paths, destination=paths)
        def move_file(self, source, destination):
            if source in self.files:
                (self.root / source).replace(self.root / destination)
                self.files[destination] = self.files.pop(source)

        @rule(path=paths)
        def delete_file(self, path):
            (self.root / path).unlink(missing_ok=True)
            self.files.pop(path, None)

        @rule(
            path=paths,
            selectors=st.lists(st.sampled_from(SELECTORS), min_size=1, unique=True),
            replace=st.sampled_from([False, False, True]),
        )
        def extract_file(self, path, selectors, replace):
            if path not in self.files:
                return
            report = run_extraction(
                self.root / path, self.store.location, selectors, replace=replace
            )
            video_id, brightness = Path(path).stem, self.files[path]
            other_keys = [
                (s, video_id)
                for s in SELECTORS
                if self.served.get((s, video_id), brightness) != brightness
            ]
            may_commit = not other_keys or replace or self.stored_paths.get(video_id) == path
            assert report.ok == (brightness is not None and may_commit)
            if report.ok:
                for key in other_keys:
                    del self.served[key]
                self.stored_paths[video_id] = path
                for selector in SELECTORS:  # the rows of restored content are served again
                    if selector in selectors or self.has_rows(selector, video_id):
                        self.served[selector, video_id] = brightness

        @rule(video_id=st.sampled_from("ab"), brightness=st.sampled_from([50, 200]))
        def import_features(self, video_id, brightness):
            np.save(path := self.root / f"{video_id}.npy", np.full((2, 3), float(brightness)))
            report = vidground.import_features(
                path, store=self.store, name="other", stride_seconds=1
            )
            assert bool(report.failed) == (
                self.served.setdefault(("other", video_id), brightness) != brightness
            )

        @rule(video_id=st.sampled_from("ab"))
        def forget_video(self, video_id):
            if any(key[1] == video_id for key in self.served):
                self.store.delete_videos([video_id])
                self.served = {k: v for k, v in self.served.items() if k[1] != video_id}

        @rule()
        def repair_store(self):
            assert verify_store(self.store, repair=True, litter_age_seconds=0).damaged == {}

        def has_rows(self, selector, video_id):
            return video_id in self.store.video_ids(selector)

        @invariant()
        def check_rows_are_served(self):
            assert {key: read_brightness(self.store, *key) for key in self.served} == self.served

    run_state_machine_as_test(
        StoreMachine,
        settings=settings(derandomize=True, deadline=None, max_examples=10, stateful_step_count=25),
    )
