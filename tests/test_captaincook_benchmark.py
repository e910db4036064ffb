"""The conversion and timing of benchmarks/captaincook.py."""

import json
import math

import numpy as np
import pytest

from benchmarks.captaincook import FEATURE_SUFFIX, accumulate_cpu_seconds, convert_dataset
from vidground import read_annotations


def test_conversion_joins_repeated_steps_and_drops_skipped_ones(tmp_path):
    rows = [
        (1, 4, "Add-Add half-fat milk"),
        (-1, -1, "Cut-Cut it"),
        (6, 9, "Add-Add half-fat milk"),
    ]
    steps = [dict(zip(("start_time", "end_time", "description"), row, strict=True)) for row in rows]
    splits = {"train": ["1_1"], "val": ["1_2"], "test": ["1_3"]}
    for name, content in {
        "annotation_json/step_annotations.json": {
            key: {"steps": steps} for [key] in splits.values()
        },
        "data_splits/recordings_data_split_combined.json": splits,
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(json.dumps(content))
    for [video_id] in splits.values():
        np.savez(tmp_path / f"{video_id}{FEATURE_SUFFIX}", np.ones((12, 4), np.float32))
    for _ in range(2):
        paths = convert_dataset(tmp_path, tmp_path, tmp_path / "output" / "cook.zarr")
        [query] = read_annotations(paths["test"]).queries
        assert (query.video_id, query.sentence) == ("1_3", "Add half-fat milk")
        assert (query.spans_seconds, query.duration_seconds) == (((1, 4), (6, 9)), 12)


def test_cpu_time_accumulates_over_interruptions_and_is_unknown_after_a_kill(tmp_path):
    path = tmp_path / "seconds"
    path.write_text("1000")
    with pytest.raises(KeyboardInterrupt), accumulate_cpu_seconds(path):
        assert math.isnan(float(path.read_text()))
        raise KeyboardInterrupt
    assert float(path.read_text()) >= 1000
