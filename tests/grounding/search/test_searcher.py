import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import vidground
from tests.support import color_model
from tests.support.color_model import ColorEncoder, ColorTextEncoder
from vidground.cli import build_app
from vidground.extractors.errors import EncoderError
from vidground.grounding.evaluation.metrics import compute_iou
from vidground.grounding.search.moments import cut_clips
from vidground.grounding.search.searcher import Search
from vidground.pipeline.errors import InputError
from vidground.pipeline.features.feature_sets import create_feature_set
from vidground.storage.backends.local import LocalBackend
from vidground.storage.errors import NotStoredError, StoreError
from vidground.storage.records import FeatureSet, TextFeatures
from vidground.storage.store import open_store

VIDEOS = {
    "flag": [("blue", 4), ("white", 3), ("red", 5)],
    "fruit": [("green", 6), ("orange", 4), ("blue", 3)],
}
NEW_SCENES = [("white", 3), ("green", 4), ("blue", 3)]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("search")
    with pytest.MonkeyPatch.context() as patch:
        color_model.register_encoders(patch)
        for name, scenes in VIDEOS.items():
            path = color_model.write_video(directory / f"{name}.mp4", scenes)
            color_model.add_video(directory / "store", name, scenes, path)
        (directory / "labels.json").write_text(json.dumps(color_model.build_annotations(VIDEOS)))
        yield directory


@pytest.fixture(scope="module")
def run(workspace):
    return color_model.train_run(workspace / "store", workspace / "labels.json", workspace / "run")


@pytest.fixture
def store(workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return open_store(shutil.copytree(workspace / "store", "store"))


def get_spans(moments):
    return [(moment.video_id, moment.start_seconds, moment.end_seconds) for moment in moments]


def read_objects(store):
    return {item.key: store.backend.get(item.key) for item in store.backend.walk("")}


def invoke_cli(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)


def test_video_answers_multiple_queries_without_writing_to_the_store(store):
    before, video = read_objects(store), Search("store").video("flag")
    assert get_spans(video.find("something red", 1)) == [("flag", 7, 12)]
    assert get_spans(video.find("  something blue\n", 1)) == [("flag", 0, 4)]
    assert read_objects(store) == before


def test_store_search_ranks_by_similarity(store):
    assert get_spans(Search(store).find("red", count=2)) == [("flag", 7, 12), ("fruit", 6, 10)]
    assert [m.video_id for m in Search(store).find("orange", count=2)] == ["fruit", "flag"]


def test_upper_bound_pruning_does_not_change_results(store):
    rng, search = np.random.default_rng(0), Search(store)
    for index in range(12):
        rows = rng.standard_normal((rng.integers(1, 60), 3)).cumsum(axis=0)
        store.write(store.get_feature_set("colour"), f"v{index}", rows, duration_seconds=len(rows))
    for sentence in color_model.COLORS:
        all_moments = [
            m for name in store.video_ids("colour") for m in search.find(sentence, name, 99)
        ]
        scores = [moment.score for moment in search.find(sentence, count=7)]
        assert scores == sorted((moment.score for moment in all_moments), reverse=True)[:7]


def test_search_sees_replaced_rows_and_new_videos(store):
    search = Search(store)
    search.find("green")
    color_model.add_video("store", "flag", NEW_SCENES)
    assert get_spans(search.find("green", "flag", 1)) == [("flag", 3, 7)]
    color_model.add_video("store", "later", NEW_SCENES)
    search.refresh()
    assert ("later", 3, 7) in get_spans(search.find("green"))


def test_text_features_of_other_weights_are_ignored(store):
    other = replace(create_feature_set(ColorTextEncoder()), weights_digest="other")
    blue = color_model.convert_rgb_to_features(color_model.COLORS["blue"])
    store.add_feature_set(other)
    store.write_text(other, {"red": TextFeatures(blue[None], blue)})
    assert get_spans(Search(store).find("red", "flag", 1)) == [("flag", 7, 12)]


def test_unsearchable_feature_sets_are_rejected(store):
    untrained = ColorEncoder(weights="random")
    with pytest.raises(InputError, match="random weights"):
        Search(color_model.add_video("untrained", "a", NEW_SCENES, encoder=untrained)).find("red")
    color_model.add_video("store", "a", NEW_SCENES, encoder=untrained)
    assert get_spans(Search(store).find("red", count=1)) == [("flag", 7, 12)]

    imported = open_store("imported", create=True)
    imported.add_feature_set(FeatureSet("colour", "video", settings={"imported": True}))
    with pytest.raises(StoreError, match="extract -e siglip"):
        Search(imported).find("red")
    with pytest.raises(InputError, match="cannot be compared with a sentence"):
        Search(imported, features="colour").find("red")

    color_model.add_video("store", "a", NEW_SCENES, encoder=ColorEncoder(stride=2))
    with pytest.raises(InputError, match="--video-features"):
        Search(store).find("red")
    assert Search(store, features="colour:stride=2").find("red")[0].video_id == "a"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((" ",), "empty"),
        (("caf\udce9",), "UTF-8"),
        (("red", None, 0), "1 or more"),
        (("red", "flog"), "no file at 'flog', and no stored video"),
        (("red", "flog.mp4"), "no file at 'flog.mp4', and no stored video"),
        ((["red", "blue"],), "one string at a time"),
        (("red", ""), "no file at ''"),
        (("red", "typo/flag.mp4"), "no file at"),
        (("red", "store"), "holds 0 videos"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(store, arguments, message):
    with pytest.raises((InputError, NotStoredError), match=message):
        Search(store).find(*arguments)


def test_video_id_accepts_the_annotation_prefix(store):
    assert get_spans(Search(store).find("red", "v_flag", 1)) == [("flag", 7, 12)]


def test_unreadable_file_does_not_modify_the_store(store):
    before = read_objects(store)
    Path("bad.mp4").write_text("<html>")
    with pytest.raises(InputError, match="web page"):
        Search(store).find("red", "bad.mp4")
    assert read_objects(store) == before


def test_new_file_extracts_only_the_required_features_once(store, run, monkeypatch):
    color_model.add_video("store", "other", NEW_SCENES, encoder=ColorEncoder(stride=2))
    path = color_model.write_video(Path("new.mp4"), NEW_SCENES)
    moments = Search(store, run=run).find("green", path)
    assert [s.stride_seconds for s in store.feature_sets() if "new" in store.video_ids(s)] == [1]
    assert all(0 <= m.start_seconds < m.end_seconds <= 10 for m in moments)
    monkeypatch.delattr("vidground.grounding.search.ingestion.run_plan")
    assert Search(store, run=run).find("green", path) == moments
    zero_shot = Search(store, features="colour:stride=1")
    assert get_spans(zero_shot.find("green", path, 1)) == [("new", 3, 7)]


def test_id_collision_does_not_replace_the_stored_video(store):
    before, search = read_objects(store), Search(store)
    path = color_model.write_video(Path("elsewhere/flag.mp4").absolute(), NEW_SCENES)
    [moment] = search.find("blue", path, 1)
    assert (get_spans([moment]), moment.path) == ([("flag", 7, 10)], str(path))
    assert get_spans(search.find("blue", "flag", 1)) == [("flag", 0, 4)]
    assert read_objects(store) == before


def test_file_is_not_registered_under_the_id_of_imported_features(store):
    color_model.add_video("store", "new", VIDEOS["flag"])
    before, path = read_objects(store), color_model.write_video(Path("new.mp4"), NEW_SCENES)
    assert get_spans(Search(store).find("green", path, 1)) == [("new", 3, 7)]
    assert read_objects(store) == before


def test_file_stored_under_a_relative_path_is_not_extracted_again(store):
    path = color_model.write_video(Path("2024/new.mp4").absolute(), NEW_SCENES)
    color_model.add_video("store", "2024/new", NEW_SCENES, path)
    assert get_spans(Search(store).find("green", path, 1)) == [("2024/new", 3, 7)]
    assert "new" not in store.video_ids("colour")


def test_file_is_searchable_with_a_read_only_store(store, monkeypatch):
    put = LocalBackend.put

    def put_unless_read_only(objects, key, data):
        if objects.location == store.location:
            raise StoreError("Read-only file system.")
        put(objects, key, data)

    monkeypatch.setattr(LocalBackend, "put", put_unless_read_only)
    path = color_model.write_video(Path("new.mp4"), NEW_SCENES)
    assert get_spans(Search(store).find("green", path, 1)) == [("new", 3, 7)]


def test_run_ranks_across_videos_and_rejects_mismatched_features(store, run):
    search = Search(store, run=run)
    all_moments = [moment.score for name in VIDEOS for moment in search.find("red", name)]
    assert [moment.score for moment in search.find("red")] == sorted(all_moments, reverse=True)[:5]
    with pytest.raises(InputError, match="stride"):
        Search(
            color_model.add_video("other", "a", NEW_SCENES, encoder=ColorEncoder(stride=2)), run=run
        ).find("red")


def test_objects_are_accepted_in_place_of_paths_and_names(store, run, workspace):
    feature_set, labels = store.get_feature_set("colour"), workspace / "labels.json"
    assert Search(store, features=feature_set).find("red") == Search("store").find("red")
    assert Search(store, run=vidground.load_run(run)).find("red") == Search("store", run=run).find(
        "red"
    )
    [moment] = Search(features=feature_set).find("red", workspace / "flag.mp4", 1)
    assert get_spans([moment]) == [("flag", 7, 12)]
    annotations = vidground.read_annotations(labels)
    predictions = vidground.predict(annotations, store=store, video_features=feature_set)
    assert predictions == vidground.predict(labels, store="store", video_features="colour")


@pytest.mark.parametrize("is_zero_shot", [True, False])
def test_out_of_memory_error_names_the_device_option(
    store, run, workspace, monkeypatch, is_zero_shot
):
    options = {"store": store, "run": None if is_zero_shot else run}
    operator = "mv" if is_zero_shot else "einsum"
    monkeypatch.setattr(torch, operator, Mock(side_effect=torch.OutOfMemoryError))
    for operation in (
        lambda: Search(**options).find("red"),
        lambda: Search(**options).find("red", "flag"),
        lambda: vidground.predict(workspace / "labels.json", **options),
    ):
        with pytest.raises(EncoderError, match=r"ran out of memory\. Use a --device"):
            operation()


def test_lgi_rejects_search_across_videos(store, workspace):
    search = Search(
        store, run=color_model.train_run(store, workspace / "labels.json", "lgi", "lgi")
    )
    assert len(search.find("red", "flag")) == 1
    with pytest.raises(InputError, match="--video"):
        search.find("red")


def test_score_maps_are_aligned_with_spans(store, run, workspace):
    queries = vidground.read_annotations(workspace / "labels.json").queries
    maps = Search(store, run=run).video("flag").maps("Something blue", queries)
    assert maps.true_seconds == [(0, 4)]
    from_file = (
        Search(store, run=run).video("flag").maps("something blue.", workspace / "labels.json")
    )
    assert from_file.true_seconds == [(0, 4)]
    ground_truth, _, _, joint = maps.get_panels().values()

    def get_best_span(cells):
        first, last = np.unravel_index(np.nanargmax(cells), cells.shape)
        return np.array([first, last + 1]) * 12 / len(cells)

    assert compute_iou(get_best_span(ground_truth), (0, 4)) > 0.85
    assert get_best_span(joint) == pytest.approx(maps.predicted_seconds)


def test_cli_saves_the_score_map_plot(store, run, workspace):
    options = ["--store", "store", "--video", "flag", "--annotations", workspace / "labels.json"]
    assert (
        invoke_cli("search", r"red $\x$ 化", *options, "--run", run, "--plot", "f.png").exit_code
        == 0
    )
    with Image.open("f.png") as figure:
        assert figure.width > 2 * figure.height
    with pytest.raises(InputError, match=r"\.png"):
        invoke_cli("search", "red", *options, "--run", run, "--plot", workspace / "labels.json")
    with pytest.raises(InputError, match="belongs to the run"):
        invoke_cli("search", "red", *options, "--run", run, "--plot", Path(run, "curves.png"))
    with pytest.raises(InputError, match="--run"):
        invoke_cli("search", "red", *options, "--plot", "f.png")


def test_cli_skips_clips_of_videos_without_a_file(store):
    color_model.add_video("store", "no file", [("blue", 3), ("red", 3)])
    result = invoke_cli("search", "red", "--store", "store", "--top", 2, "--clips", "out", "--json")
    clips = {moment["video_id"]: moment["clip"] for moment in json.loads(result.stdout)["results"]}
    assert (result.exit_code, clips) == (1, {"flag": "out/flag_7.00-12.00.mp4", "no file": None})
    end_colors = vidground.sample_frames(clips["flag"], [0, 99]).mean(axis=(1, 2))
    assert np.abs(end_colors - color_model.COLORS["red"]).max() < 12
    table = invoke_cli("search", "red", "--store", "store", "--video", "flag").stdout
    assert table.splitlines()[1].split()[:4] == ["1", "flag", "7.0", "12.0"]


def test_cut_clips_does_not_overwrite_other_files(store):
    moments = Search(store).find("red", count=1)
    Path("flag_7.00-12.00.mp4").write_text("user data")
    assert cut_clips(moments, ".") == cut_clips(moments, ".") == [Path("flag_7.00-12.00_2.mp4")]
    assert Path("flag_7.00-12.00.mp4").read_text() == "user data"


def test_predict_without_run_uses_zero_shot_search(store, workspace):
    labels = ["--annotations", workspace / "labels.json"]
    assert invoke_cli("predict", "--store", "store", *labels, "--out", "p.json").exit_code == 0
    assert json.loads(invoke_cli("evaluate", "p.json", *labels, "--json").stdout)["R1@0.7"] == 100
