"""What the tests and `generate_fixtures.py` share. It uses only vidground's public surface."""

import gc
import io
import json
import logging
import re
import shlex
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

FIXTURE_DIRECTORY = Path(__file__).resolve().parent / "fixtures"
GENERATION_DIRECTORY = "/data/example"
STORE = "features.zarr"

# Only the type of these keys' values is compared: times, memory, and text written for people.
VOLATILE_KEYS = frozenset(
    {"elapsed_seconds", "peak_memory_gigabytes", "summary", "meaning", "detail", "licence"}
    | {"failed", "unreadable"}
)


def load_expected(name):
    return json.loads((FIXTURE_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))


def run_command(command_line):
    """Run `vidground COMMAND_LINE` in this process, and return its exit code and stdout."""
    from vidground.cli import main

    # `main` configures the whole process, which must not affect other tests.
    logger = logging.getLogger("vidground")
    log_level, gc_threshold = logger.level, gc.get_threshold()
    signal_handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)}
    exit_code = 0
    try:
        with (
            mock.patch.object(sys, "argv", ["vidground", *shlex.split(command_line)]),
            mock.patch.object(logger, "handlers", list(logger.handlers)),
            mock.patch.object(logger, "propagate", logger.propagate),
            redirect_stdout(io.StringIO()) as stdout,
        ):
            main()
    except SystemExit as error:
        exit_code = error.code or 0
    finally:
        logger.setLevel(log_level)
        gc.set_threshold(*gc_threshold)
        for signal_number, handler in signal_handlers.items():
            signal.signal(signal_number, handler)
    return exit_code, stdout.getvalue()


def run_json_command(command_line, expected_exit_code=0):
    """Return the parsed `--json` output, with paths as if run in GENERATION_DIRECTORY."""
    exit_code, stdout = run_command(f"{command_line} --json")
    assert exit_code == expected_exit_code, f"vidground {command_line} exited with {exit_code}"
    return json.loads(stdout.replace(json.dumps(str(Path.cwd()))[1:-1], GENERATION_DIRECTORY))


def list_options(command):
    """Return the option names that `vidground COMMAND --help` defines."""
    exit_code, help_text = run_command(f"{command} --help")
    assert exit_code == 0, f"vidground {command} --help exited with {exit_code}"
    definitions = re.findall(r"^[ │*]{1,6}(-[\w-]+(?:[, /]+-[\w-]+)*)", help_text, re.MULTILINE)
    return sorted(set(re.findall(r"-[\w-]+", " ".join(definitions))))


def assert_compatible(actual, expected, volatile_keys=VOLATILE_KEYS, path="$", type_only=False):
    """Assert that `actual` has every key and value of `expected`. It may have more keys."""
    message = f"{path} is {actual!r}, expected {expected!r}"
    if isinstance(expected, dict):
        assert isinstance(actual, dict), message
        assert expected or not actual, message  # an empty mapping is a value, such as no failures
        for key, value in expected.items():
            assert key in actual, f"{path} has no key {key!r}"
            is_volatile = type_only or key in volatile_keys
            assert_compatible(actual[key], value, volatile_keys, f"{path}.{key}", is_volatile)
    elif isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected), message
        for index, (item, value) in enumerate(zip(actual, expected, strict=True)):
            assert_compatible(item, value, volatile_keys, f"{path}[{index}]", type_only)
    elif isinstance(expected, float):
        assert type(actual) in (int, float), message
        assert type_only or actual == pytest.approx(expected, rel=1e-3, abs=1e-5), message
    else:
        allowed_types = (int, float) if type(expected) is int else (type(expected),)
        assert type(actual) in allowed_types, message
        assert type_only or actual == expected, message


def create_api_objects():
    """Call the Python API as its documentation does, and return one object of each result type."""
    import vidground

    store = vidground.open_store(STORE)
    annotations = vidground.read_annotations("val.csv")
    query = annotations.queries[0]
    run = vidground.load_run("runs/dptmo", device="cpu")
    grounder = run.open(STORE)
    search = vidground.Search(STORE, run="runs/dptmo", device="cpu")
    searched_video = search.video(query.video_id)
    train_arguments = json.loads(Path("train-arguments.json").read_text())
    return {
        "Store": store,
        "FeatureSet": store.feature_sets()[0],
        "Entry": store.entry("i3d", query.video_id),
        "Rows": store.read("i3d", query.video_id),
        "TextFeatures": store.read_text("bert", [query.sentence])[0],
        "Annotations": annotations,
        "Query": query,
        "Run": run,
        "Grounder": grounder,
        "Ranking": grounder.rank(query.video_id, [query.sentence])[0],
        "Search": search,
        "SearchedVideo": searched_video,
        "Moment": search.find(query.sentence, video=query.video_id, count=1)[0],
        "ScoreMaps": searched_video.maps(query.sentence),
        "Prediction": vidground.predict("val.csv", store=STORE, run="runs/dptmo", device="cpu")[0],
        "TrainingReport": vidground.train("dptmo", **train_arguments),
        "ExtractionReport": vidground.extract(
            "videos",
            store=STORE,
            encoders=["i3d"],
            recipe=None,
            annotations="val.csv",
            weights="random",
            frame_rate=None,
            shard="0/1",
            device="cpu",
            workers=1,
            decoder="pyav",
            precision="float32",
            batch_size=1,
            decoder_timeout=60,
        ),
        "ImportReport": vidground.import_features(
            "official", store="api.zarr", name="official", stride_seconds=0.5
        ),
        "ExportReport": vidground.export_features(STORE, format="npy", out="api", features="i3d"),
    }
