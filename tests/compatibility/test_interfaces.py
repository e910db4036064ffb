"""The command line, its JSON output and the Python API of 4cb957c may grow, but not change."""

import inspect

import pytest

import vidground
from tests.compatibility.harness import (
    VOLATILE_KEYS,
    assert_compatible,
    create_api_objects,
    list_options,
    load_expected,
    run_json_command,
)

INTERFACES = load_expected("interfaces")
JSON_OUTPUTS = load_expected("json_outputs")


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize("name", JSON_OUTPUTS)
def test_json_output_keeps_its_keys_and_values(name):
    expected = JSON_OUTPUTS[name]
    for setup_command in expected["setup"]:
        run_json_command(setup_command)
    output = run_json_command(expected["command"], expected["exit_code"])
    assert_compatible(output, expected["output"], VOLATILE_KEYS | set(expected["volatile_keys"]))


def test_encoders_keep_their_settings_and_defaults():
    actual_encoders = {encoder["name"]: encoder for encoder in run_json_command("encoders")}
    for expected in load_expected("encoders"):
        name = expected["name"]
        assert name in actual_encoders
        assert_compatible(actual_encoders[name], expected, VOLATILE_KEYS | {"weights"}, name)


@pytest.mark.parametrize("command", INTERFACES["commands"])
def test_command_keeps_its_options(command):
    assert set(list_options(command)) >= set(INTERFACES["commands"][command])


@pytest.mark.parametrize("name", INTERFACES["functions"])
def test_function_keeps_its_parameters(name):
    expected = INTERFACES["functions"][name]
    assert name in vidground.__all__
    signature = inspect.signature(getattr(vidground, name))
    expected_names = expected["positional"] + expected["keyword_only"]
    assert signature.parameters.keys() >= set(expected_names)
    signature.bind_partial(**dict.fromkeys(expected_names))
    # Each positional argument is its own name, so it must bind to the parameter of that name.
    positional_arguments = signature.bind_partial(*expected["positional"]).arguments
    assert positional_arguments == {key: key for key in expected["positional"]}
    if name != "sweep":  # it took train's required `store` and `train` through **options
        signature.bind(**{key: None for key in expected_names if key not in expected["optional"]})


def test_sweep_accepts_the_keywords_of_train():
    keywords = INTERFACES["functions"]["train"]["keyword_only"]
    inspect.signature(vidground.sweep).bind("mml", **dict.fromkeys(keywords))


@pytest.mark.parametrize("name", INTERFACES["errors"])
def test_error_keeps_its_base_classes(name):
    assert name in vidground.__all__
    for base_name in INTERFACES["errors"][name]:
        assert issubclass(getattr(vidground, name), getattr(vidground, base_name))


@pytest.mark.usefixtures("workspace")
def test_results_keep_their_members():
    api_objects = create_api_objects()
    missing_members = [
        f"{type_name}.{member}"
        for type_name, members in INTERFACES["members"].items()
        for member in members
        if not hasattr(api_objects[type_name], member)
    ]
    assert missing_members == []
