"""Every entry point declares the options of the request class, with its defaults."""

import inspect
import pickle
from dataclasses import fields
from typing import get_args, get_overloads

import pytest
from typer.testing import CliRunner

import vidground
from vidground.cli import build_app
from vidground.cli.commands.extract import run_extract
from vidground.cli.commands.flow import run_flow_command
from vidground.flows.extract import extract as extract_flow
from vidground.pipeline.extraction.request import Decoder, ExtractionRequest

OPTION_NAMES = {option.name for option in fields(ExtractionRequest)}


@pytest.mark.parametrize(
    ("function", "extra_names"),
    [
        (vidground.extract, {"dry_run", "progress"}),
        (run_extract, {"context", "dry_run", "as_json"}),
        (run_flow_command, {"context", "cluster", "as_json", "parent"}),
        (extract_flow.fn, {"cluster"}),
    ],
)
def test_signature_has_request_options_and_defaults(function, extra_names):
    defaults = {
        "videos" if name == "paths" else name: parameter.default
        for name, parameter in inspect.signature(function).parameters.items()
    }
    assert defaults.keys() == OPTION_NAMES | extra_names
    options = {name: defaults[name] for name in OPTION_NAMES} | {"store": "store"}
    assert ExtractionRequest.parse(**options) == ExtractionRequest(store="store")


def test_overloads_match_extract():
    def get_annotations(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.annotation) for p in parameters if p.name != "dry_run"]

    overloads = get_overloads(vidground.extract)
    assert list(map(get_annotations, overloads)) == [get_annotations(vidground.extract)] * 2


def test_help_lists_decoder_choices():
    help_text = CliRunner().invoke(build_app(), ["extract", "--help"]).stdout
    assert ", ".join(get_args(Decoder)) in " ".join(help_text.split())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("store", ""),
        ("decoder", "vlc"),
        ("precision", "int8"),
        ("batch_size", 4097),
        ("frame_rate", float("nan")),
        ("decoder_timeout", 0),
        ("videos", [5]),
    ],
)
def test_invalid_value_raises_input_error_naming_option(name, value):
    with pytest.raises(vidground.InputError, match=f"Cannot use {name}="):
        ExtractionRequest.parse(**{"store": "store", name: value})


def test_request_normalizes_shorthand_and_is_picklable(tmp_path):
    request = ExtractionRequest.parse(
        store=tmp_path, videos=str(tmp_path), shard="1/4", workers="2"
    )
    assert (request.store, request.videos) == (str(tmp_path), [tmp_path])
    assert (request.shard, request.workers) == ((1, 4), 2)
    assert pickle.loads(pickle.dumps(request)) == request
