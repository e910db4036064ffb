import json

import numpy as np
import pytest
from typer.testing import CliRunner

from vidground.cli.commands.classes import app
from vidground.extractors.registry import parse_encoder
from vidground.pipeline.errors import InputError
from vidground.pipeline.features.classification import list_classifiable_sets, top_classes
from vidground.pipeline.features.feature_sets import create_feature_set
from vidground.storage.errors import NotStoredError
from vidground.storage.records import FeatureSet
from vidground.storage.store import open_store

ARCHERY, CRICKET = 5, 227


def add_entry(store, feature_set, video_id="clip"):
    rows = np.zeros((2, 400))
    rows[:, [ARCHERY, CRICKET]] = [[0.75, 0.25], [0.125, 0.875]]
    store.add_feature_set(feature_set)
    store.write(feature_set, video_id, rows, duration_seconds=1.5)
    return feature_set


def create_random_set(spec):
    return create_feature_set(parse_encoder(f"{spec}:weights=random"))


@pytest.fixture
def store(tmp_path):
    store = open_store(tmp_path, create=True)
    add_entry(store, create_random_set("concepts"))
    add_entry(store, create_random_set("siglip"))
    add_entry(store, create_random_set("siglip"), "other")
    add_entry(store, FeatureSet("i3d", "video", settings={"imported": True}, stride_seconds=1))
    return store


def test_only_classifiable_set_is_selected_by_default(store):
    assert list_classifiable_sets(store, "clip") == [create_random_set("concepts")]
    result = top_classes(store, "clip", count=2)
    assert result.labels == [["archery", "playing cricket"], ["playing cricket", "archery"]]
    assert result.probabilities.tolist() == [[0.75, 0.25], [0.875, 0.125]]
    assert result.spans_seconds.tolist() == [[0, 1], [1, 1.5]]
    assert top_classes(store, "clip", count=999).probabilities.shape == (2, 400)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["clip", "siglip"], InputError, "no classifier"),
        (["clip", "i3d"], InputError, "imported"),
        (["clip", None, 0], InputError, "1 or more"),
        (["other"], InputError, "with a classifier"),
        (["absent"], NotStoredError, "absent"),
    ],
)
def test_invalid_arguments_are_rejected(store, arguments, error, message):
    with pytest.raises(error, match=message):
        top_classes(store, *arguments)


def test_ambiguous_set_error_lists_both_ids(store):
    second = add_entry(store, create_random_set("x3d"))
    with pytest.raises(InputError, match=f"{create_random_set('concepts').id}, {second.id}"):
        top_classes(store, "clip")


def test_classes_command_prints_table_and_json(store):
    arguments = ["clip", "--store", store.location, "-e", "concepts", "--top", "1"]
    table = CliRunner().invoke(app, arguments)
    assert table.stdout.splitlines()[2].split() == ["1.00-1.50", "88%", "playing", "cricket"]
    assert "untrained" in table.stderr
    result = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert result["untrained"]
    assert result["rows"][0] == {
        "span_seconds": [0, 1],
        "labels": ["archery"],
        "probabilities": [0.75],
    }


def test_top_classes_accepts_a_store_path_and_a_feature_set(store):
    result = top_classes(store.location, "clip", create_random_set("concepts"), count=1)
    assert result.labels == [["archery"], ["playing cricket"]]
