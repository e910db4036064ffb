"""Runs that 4cb957c trained predict the same spans, and its interrupted runs resume."""

import json
from pathlib import Path

import pytest
import torch

from tests.compatibility.harness import STORE, assert_compatible, load_expected, run_json_command

pytestmark = pytest.mark.usefixtures("workspace")

RUNS = load_expected("runs")


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


@pytest.mark.parametrize("model", RUNS)
def test_run_predicts_the_same_spans(model):
    options = f"--store {STORE} --annotations val.csv --device cpu"
    run_json_command(f"predict --run runs/{model} {options} --out new.jsonl")
    assert_compatible(read_json_lines("new.jsonl"), read_json_lines(f"predictions/{model}.jsonl"))


@pytest.mark.parametrize("model", RUNS)
def test_train_recognizes_a_finished_run(model):
    """The command must resolve to the stored settings, feature sets and data digest."""
    run_directory = Path("runs", model)
    expected_record = json.loads((run_directory / "run.json").read_bytes())
    checkpoints = {path: path.read_bytes() for path in run_directory.glob("*.pt")}
    assert_compatible(run_json_command(RUNS[model]["train_command"]), RUNS[model]["report"])
    assert_compatible(json.loads((run_directory / "run.json").read_bytes()), expected_record)
    assert {path: path.read_bytes() for path in run_directory.glob("*.pt")} == checkpoints


@pytest.mark.parametrize("model", [model for model in RUNS if "resume_command" in RUNS[model]])
def test_interrupted_run_resumes_to_the_uninterrupted_result(model):
    actual_directory, expected_directory = Path("interrupted", model), Path("runs", model)
    stored_history = torch.load(actual_directory / "last.pt", weights_only=True)["history"]
    run_json_command(RUNS[model]["resume_command"])

    actual_history = read_json_lines(actual_directory / "metrics.jsonl")
    expected_history = read_json_lines(expected_directory / "metrics.jsonl")
    # Equal durations show that the stored epochs were not repeated.
    assert [e["seconds"] for e in actual_history[:-2]] == [e["seconds"] for e in stored_history]
    # Rounding can reorder an almost untrained model's spans, so only losses are compared.
    volatile_keys = {key for key in expected_history[-1] if not key.startswith(("loss", "epoch"))}
    assert_compatible(actual_history, expected_history, volatile_keys)

    actual, expected = (
        torch.load(directory / "last.pt", weights_only=True)
        for directory in (actual_directory, expected_directory)
    )
    assert actual.keys() >= expected.keys()
    assert list(actual["model"]) == list(expected["model"])
    # Optimizer state is keyed by parameter index, so this fails if parameters are reordered.
    torch.testing.assert_close(
        actual["optimizer"]["state"], expected["optimizer"]["state"], rtol=0.02, atol=1e-4
    )
    assert (actual_directory / "curves.png").is_file()
