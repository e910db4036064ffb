import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from vidground.storage.errors import DamagedEntryError, NotStoredError
from vidground.storage.integrity import verify_store
from vidground.storage.layout import nodes
from vidground.storage.records import FeatureSet
from vidground.storage.store import open_store
from vidground.storage.transcripts import Cue, Transcript

TRANSCRIPT_SET = FeatureSet("transcript", "video", stride_seconds=1.0)
TRANSCRIPT = Transcript((Cue(0.5, 1.5, "Füll die Schüssel"),), "sidecar", "de", "digest")


def write_entry(store, transcript, value=1.0, feature_set=TRANSCRIPT_SET):
    store.add_feature_set(feature_set)
    rows = np.full((2, 3), value)
    store.write(
        feature_set, "a", rows, duration_seconds=2, source_digest="0" * 64, transcript=transcript
    )
    return Path(store.location, feature_set.id, "a", "zarr.json")


@pytest.fixture
def store(tmp_path):
    return open_store(tmp_path / "store.zarr", create=True)


@pytest.mark.parametrize("transcript", [TRANSCRIPT, Transcript((), "none")])
def test_transcript_round_trip(store, transcript):
    write_entry(store, transcript)
    assert open_store(store.location).read_transcript("a") == transcript
    report = verify_store(store, litter_age_seconds=0)
    assert (report.damaged, report.orphaned_files, report.foreign_paths) == ({}, [], [])


def test_visual_entry_has_no_transcript_key(store):
    path = write_entry(store, None, feature_set=replace(TRANSCRIPT_SET, name="i3d"))
    assert "transcript" not in json.loads(path.read_text())["attributes"]
    with pytest.raises(NotStoredError, match="no timed text"):
        store.read_transcript("a", "i3d")


def test_interrupted_replacement_keeps_previous_cues_and_rows(store, monkeypatch):
    write_entry(store, TRANSCRIPT)

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(nodes, "write_record", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_entry(store, replace(TRANSCRIPT, cues=(Cue(0, 1, "other"),)), value=2.0)
    assert store.read_transcript("a") == TRANSCRIPT
    assert (store.read("transcript", "a").features == 1).all()


def test_altered_cue_is_reported_as_damage(store):
    path = write_entry(store, TRANSCRIPT)
    path.write_text(path.read_text().replace("die", "der"))
    with pytest.raises(DamagedEntryError, match="'a'"):
        store.read_transcript("a")
    assert list(verify_store(store).damaged) == [f"{TRANSCRIPT_SET.id}/a"]
