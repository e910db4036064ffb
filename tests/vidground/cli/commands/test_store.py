import json

import numpy as np

import vidground
from vidground.storage.records import FeatureSet


def test_id_that_starts_with_a_dash_gets_a_hint_that_works(run_cli, tmp_path):
    store = vidground.open_store(tmp_path, create=True)
    store.add_feature_set(feature_set := FeatureSet("i3d", "video", stride_seconds=1.0))
    store.write(feature_set, "-2FjMSPITn8", np.ones((1, 1)), duration_seconds=1)
    for command in ("forget", "extract"):
        exit_code, _, stderr = run_cli(command, "-2FjMSPITn8", "--store", tmp_path)
        assert (exit_code, "Put -- after" in stderr) == (2, True)
    assert "Put -- after" not in run_cli("forget", "a", "--stor", tmp_path)[2]
    assert run_cli("forget", "--store", tmp_path, "--", "-2FjMSPITn8")[0] == 0
    assert store.video_ids("i3d") == []


def test_copy_status_and_forget(run_cli, tmp_path):
    source, destination = vidground.open_store(tmp_path / "a", create=True), tmp_path / "b"
    clip, slowfast = (
        FeatureSet(name, "video", settings={"imported": True}, stride_seconds=1.0)
        for name in ("clip", "slowfast")
    )
    for feature_set, video_id in [(clip, "x"), (clip, "y"), (slowfast, "x")]:
        source.add_feature_set(feature_set)
        source.write(feature_set, video_id, np.ones((1, 1)), duration_seconds=1)
    assert run_cli("copy", source.location, "--store", destination)[0] == 0
    assert f"Missing from {slowfast.id} (1):\n  y" in run_cli("status", "--store", destination)[1]
    source.write(clip, "y", np.zeros((1, 1)), duration_seconds=1)
    exit_code, stdout, _ = run_cli("copy", source.location, "--store", destination, "--json")
    assert (exit_code, list(json.loads(stdout)["failed"])) == (1, ["y"])
    assert run_cli("forget", "--store", destination)[0] == 2
    run_cli("forget", "x", "--features", "clip", "--store", destination)
    assert [s.video_count for s in vidground.status(destination).feature_sets] == [1, 1]
    run_cli("forget", "--features", "clip", "--store", destination)
    assert vidground.open_store(destination).feature_sets() == [slowfast]
