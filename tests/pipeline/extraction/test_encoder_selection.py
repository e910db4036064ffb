import sys
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from tests.support.fake_encoders import FakeEncoder, write_video
from vidground._core.errors import VidgroundError
from vidground.cli import build_app
from vidground.flows.preparation import prepare_extraction
from vidground.pipeline.errors import InputError
from vidground.pipeline.extraction.planning import plan_extraction
from vidground.pipeline.extraction.request import ExtractionRequest
from vidground.pipeline.features.feature_sets import create_feature_set
from vidground.storage.records import FeatureSet
from vidground.storage.store import open_store

pytestmark = pytest.mark.usefixtures("fake_encoders")

DEFAULT_SET, SINGLE_FRAME_SET = (create_feature_set(FakeEncoder(frames=n)) for n in (2, 1))


@pytest.fixture
def store(tmp_path):
    write_video(tmp_path / "videos" / "a.mp4", 1)
    store = open_store(tmp_path / "store", create=True)
    store.add_feature_set(SINGLE_FRAME_SET)
    return store


@pytest.fixture
def create_plan(store, tmp_path):
    def create(**options):
        options = {"videos": tmp_path / "videos", "store": store.location} | options
        return plan_extraction(ExtractionRequest.parse(**options))

    return create


def test_run_without_encoders_updates_every_set(store, tmp_path, run_extraction):
    run_extraction(tmp_path / "videos", store.location, "toy")
    write_video(tmp_path / "videos" / "b.mp4", 2)
    store.add_feature_set(imported := FeatureSet("toy", "video", settings={"imported": True}))
    report = run_extraction(tmp_path / "videos", store.location, [])
    assert (sorted(report.extracted), report.warnings, report.ok) == (["a", "b"], [], True)
    assert store.video_ids(DEFAULT_SET) == store.video_ids(SINGLE_FRAME_SET) == ["a", "b"]
    assert (list(report.skipped_sets), store.video_ids(imported)) == ([imported.id], [])


def test_update_skips_sets_without_an_encoder_and_imports_nothing(
    store, create_plan, tmp_path, monkeypatch
):
    (tmp_path / "colleague.py").write_text("class Encoder: ...")
    monkeypatch.syspath_prepend(tmp_path)
    custom = FeatureSet("colleague.Encoder", "video", details={"class": "colleague.Encoder"})
    store.add_feature_set(custom)
    store.add_feature_set(outdated := replace(DEFAULT_SET, revision=0))
    plan = create_plan()
    assert list(plan.encoders) == [SINGLE_FRAME_SET]
    assert "--encoder colleague.Encoder" in plan.skipped_sets[custom.id]
    assert "revision 0" in plan.skipped_sets[outdated.id]
    with pytest.raises(InputError, match="never imported"):
        create_plan(encoders=custom.id)
    store.delete_feature_sets(SINGLE_FRAME_SET)
    with pytest.raises(InputError, match=r"No set of .* can be updated"):
        create_plan()
    assert "colleague" not in sys.modules


def test_second_set_is_announced_with_its_differences(create_plan, caplog):
    (warning,) = create_plan(encoders="toy").warnings
    assert f"{SINGLE_FRAME_SET.id} (frames=2, not 1)" in warning
    assert warning in caplog.messages
    assert create_plan(encoders="toy:frames=1").warnings == []


def test_set_id_selects_its_settings(create_plan):
    plan = create_plan(encoders=SINGLE_FRAME_SET.id.upper())
    assert (plan.encoders, plan.warnings) == ({SINGLE_FRAME_SET: FakeEncoder(frames=1)}, [])
    plan = create_plan(encoders=f"{SINGLE_FRAME_SET.id}:gain=2")
    assert list(plan.encoders.values()) == [FakeEncoder(frames=1, gain=2)]
    with pytest.raises(VidgroundError, match=SINGLE_FRAME_SET.id):
        create_plan(encoders="toy-0123456789")


def test_update_never_fills_a_set_from_other_weights(store, create_plan):
    store.add_feature_set(other := replace(SINGLE_FRAME_SET, weights_digest="0" * 64))
    plan = create_plan()
    assert (list(plan.encoders), list(plan.skipped_sets)) == ([SINGLE_FRAME_SET], [other.id])
    store.delete_feature_sets(SINGLE_FRAME_SET)
    with pytest.raises(InputError, match=f"(?s)weights differ.*-e {other.id}:weights=PATH"):
        create_plan()


@pytest.mark.parametrize("encoders", [None, f"toy:frames=1 {SINGLE_FRAME_SET.id}"])
def test_flow_uses_the_stored_sets(store, tmp_path, encoders):
    prepared = prepare_extraction(
        "none", videos=tmp_path / "videos", store=store.location, encoders=encoders
    )
    assert [job.feature_sets for job in prepared.plan.jobs] == [(SINGLE_FRAME_SET,)]


def test_sbatch_uses_the_stored_sets(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(build_app(), ["sbatch", "--shards=2", "videos", "--store=store"])
    assert (result.exit_code, result.stderr.strip()) == (0, "1 video to do in 1 job.")
