"""Run directories with missing files, and outputs that would overwrite their files."""

import errno
import json
import shutil
from unittest.mock import Mock

import pytest
import torch

from tests.support.synthetic_dataset import I3D, create_synthetic_dataset
from vidground.extractors.errors import EncoderError
from vidground.grounding.inference.grounder import load_run
from vidground.grounding.inference.prediction import predict
from vidground.grounding.inference.run_directory import RUN_FILES, RunDirectory
from vidground.pipeline.errors import InputError

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def run(dataset, tmp_path, no_plots):
    return dataset.train("tall", tmp_path / "run").run


def read_files(run):
    return {path.name: path.read_bytes() for path in run.iterdir() if path.name != ".lock"}


def test_run_without_last_checkpoint_is_not_restarted(dataset, run):
    (run / "last.pt").unlink()
    assert dataset.train("tall", run).epochs == 1
    for _ in range(2):  # with its log, and without
        before = read_files(run)
        with pytest.raises(InputError, match="cannot resume to epoch 3"):
            dataset.train("tall", run, settings={"epochs": 3})
        assert read_files(run) == before
        (run / "metrics.jsonl").unlink(missing_ok=True)


def test_missing_best_checkpoint_is_restored_or_reported(dataset, run):
    directory = RunDirectory(run)
    weights, last = directory.load_checkpoint("best.pt"), directory.load_checkpoint("last.pt")
    (run / "best.pt").unlink()
    torch.testing.assert_close(directory.load_best_weights(), weights, rtol=0, atol=0)
    with pytest.raises(InputError, match="holds another run"):
        dataset.train("tall", run, settings={"seed": 1})
    dataset.train("tall", run)
    torch.testing.assert_close(directory.load_checkpoint("best.pt"), weights, rtol=0, atol=0)

    (run / "best.pt").unlink()
    worse_epoch = last["history"][0] | {"epoch": 2, "R1@0.5": -1}
    directory.save_checkpoint("last.pt", last | {"history": [*last["history"], worse_epoch]})
    for _ in range(2):  # with a later last.pt, and with none
        for operation in (lambda: load_run(run), lambda: dataset.train("tall", run)):
            with pytest.raises(InputError, match=r"best epoch \(1\) are lost"):
                operation()
        (run / "last.pt").unlink(missing_ok=True)


def test_unknown_keys_are_ignored_and_kept(dataset, run, caplog):
    expected_predictions = predict(dataset.val_file, store=dataset.store, run=run)
    record = json.loads((run / "run.json").read_text())
    inputs = record["inputs"]
    feature_sets = inputs["video_sets"]["video"][0], inputs["text_sets"]["sentence"]
    for item in (record, record["settings"], inputs, *feature_sets):
        item["future_key"] = [1]
    (run / "run.json").write_text(json.dumps(record))
    epoch = json.loads((run / "metrics.jsonl").read_text()) | {"mAP@0.5": 1.0}
    (run / "metrics.jsonl").write_text(json.dumps(epoch))

    assert predict(dataset.val_file, store=dataset.store, run=run) == expected_predictions
    assert "Ignoring unknown settings" in caplog.text
    assert "mAP@0.5" not in dataset.train("tall", run).scores
    dataset.train("tall", run, settings={"epochs": 2})
    record["settings"]["epochs"] = 2
    actual = json.loads((run / "run.json").read_text())
    assert actual == record | {key: actual[key] for key in ("command", "experiment_digest")}
    first_epoch, second_epoch = RunDirectory(run).read_history()
    assert (first_epoch, second_epoch["epoch"]) == (epoch, 2)


def test_malformed_record_raises_input_error(run):
    record = json.loads((run / "run.json").read_text())
    for document, message in [
        (record | {"format": 2}, "format is 2, not 1"),
        ({}, "'inputs' is missing"),
        ([], "wrong structure"),
        (record | {"settings": 3}, "valid dictionary"),
        (record | {"inputs": record["inputs"] | {"widths": {"video": "x"}}}, "valid integer"),
    ]:
        (run / "run.json").write_text(json.dumps(document))
        with pytest.raises(InputError, match=f"run.json is damaged.*{message}"):
            load_run(run)


def test_predict_does_not_overwrite_run_or_store_files(dataset, run, tmp_path):
    options, before = {"store": dataset.store, "run": run}, read_files(run)
    other = shutil.copytree(run, tmp_path / "other")
    (tmp_path / "link.json").symlink_to(run / "run.json")
    for path in [*(run / name for name in RUN_FILES), other / "best.pt", tmp_path / "link.json"]:
        for option in ("out", "submission"):
            with pytest.raises(InputError, match="belongs to the run"):
                predict(dataset.val_file, **options, **{option: path})
    with pytest.raises(InputError, match="inside the store"):
        predict(dataset.val_file, **options, out=f"{dataset.store.location}/zarr.json")
    predict(dataset.val_file, **options, out=run / "val.json")
    assert read_files(run).items() > before.items()


def test_replaced_features_are_detected(tmp_path, caplog):
    dataset, run = create_synthetic_dataset(tmp_path), tmp_path / "run"
    dataset.train("tall", run)
    features, before = dataset.store.read(I3D, "train0").features, read_files(run)
    seconds = dataset.store.entry(I3D, "train0").duration_seconds
    dataset.store.write(I3D, "train0", -features, duration_seconds=seconds)
    for epochs in (1, 2):
        with pytest.raises(InputError, match="have been replaced for train0"):
            dataset.train("tall", run, settings={"epochs": epochs})
    assert read_files(run) == before
    load_run(run).open(dataset.store)
    assert "not those that" in caplog.text
    dataset.store.write(I3D, "train0", features, duration_seconds=seconds)
    assert dataset.train("tall", run, settings={"epochs": 2}).epochs == 2


def test_run_json_of_another_program_is_not_replaced(dataset, tmp_path):
    (tmp_path / "run.json").write_text('{"status": "COMPLETED"}')
    with pytest.raises(InputError, match="another program"):
        dataset.train("tall", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"status": "COMPLETED"}']


@pytest.mark.filterwarnings("ignore:.*flock")
@pytest.mark.parametrize(
    ("error_number", "name"), [(errno.ENOSYS, ".lock"), (errno.ENOLCK, ".lock.marker")]
)
def test_stale_lock_without_flock_names_its_file_and_host(
    tmp_path, monkeypatch, error_number, name
):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(error_number, "no flock")))
    directory, lock_path = RunDirectory(tmp_path), tmp_path / name
    with directory.lock():
        marker_lines = lock_path.read_text().splitlines()
    lock_path.write_text("\n".join([marker_lines[0], "node17", *marker_lines[2:], ""]))
    with pytest.raises(InputError, match=f"host node17.*delete {lock_path}"), directory.lock():
        pass
    lock_path.unlink()
    with directory.lock():
        pass


@pytest.mark.parametrize(
    ("function", "error"),
    [
        ("save", RuntimeError("std::bad_alloc")),
        ("load", RuntimeError("DefaultCPUAllocator: can't allocate memory")),
    ],
)
def test_checkpoint_that_exceeds_memory_names_the_settings(
    dataset, run, monkeypatch, function, error
):
    before = read_files(run)
    monkeypatch.setattr(torch, function, Mock(side_effect=error))
    with pytest.raises(EncoderError, match=r"width=16.* ran out of memory"):
        dataset.train("tall", run, settings={"epochs": 2})
    assert read_files(run) | {"run.json": b""} == before | {"run.json": b""}
