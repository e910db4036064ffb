"""Each writer replaces its own earlier output, and no other file."""

import itertools
import os

import numpy as np
import pytest

from vidground.grounding.evaluation.prediction_files import (
    Prediction,
    write_predictions,
    write_submission,
)
from vidground.grounding.search.score_maps import ScoreMaps
from vidground.pipeline.errors import InputError

PREDICTIONS = [Prediction("1", ((1.0, 2.0),), (0.5,), "a", "door")]
MAPS = ScoreMaps("a", "door", 2, {"joint": np.ones((2, 2))}, (0, 1))
WRITERS = {
    "predictions": lambda path: write_predictions(PREDICTIONS, path),
    "submission": lambda path: write_submission(PREDICTIONS, path),
    "figure": MAPS.save,
}
FOREIGN_CONTENTS = [
    b"video,start,end,sentence\nv0,1,5,opens\n",
    b'{"qid": 1, "query": "door", "vid": "a", "relevant_windows": [[1, 2]]}\n',
    b'{"qid": 1, "query": "", "vid": "", "pred_relevant_windows": [], "pred_saliency_scores": []}',
    b'{"a": [1, 2]}',
    b"[" * 100_000,
    b"\x89PNG\r\n\x1a\n",
    np.random.default_rng(0).bytes(1000),
]


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        *itertools.product(["predictions", "submission"], ["json", "jsonl"]),
        *itertools.product(["figure"], ["png", "pdf", "svg"]),
    ],
)
def test_writer_replaces_its_own_output_and_empty_files(tmp_path, name, suffix):
    path = tmp_path / f"output.{suffix}"
    path.touch()
    for _ in range(2):
        WRITERS[name](path)
    for other_name in WRITERS.keys() - {name, "figure"}:
        with pytest.raises(InputError, match="is not replaced"):
            WRITERS[other_name](path)


@pytest.mark.parametrize("name", WRITERS)
def test_writer_keeps_foreign_files(tmp_path, monkeypatch, name):
    monkeypatch.setattr(ScoreMaps, "render_figure", lambda *_: b"figure")
    path, link, pipe = (tmp_path / f"{stem}.png" for stem in ("file", "link", "pipe"))
    link.symlink_to(path)
    os.mkfifo(pipe)
    for content, output in itertools.product(FOREIGN_CONTENTS, (path, link, pipe)):
        path.write_bytes(content)
        with pytest.raises(InputError, match=f"{output} exists and is not an output"):
            WRITERS[name](output)
        assert path.read_bytes() == content
