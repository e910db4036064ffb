import io
import sys

import pytest
import typer
from typer.core import TyperGroup, TyperOption

from vidground.cli import build_app


def iter_commands(command, names=()):
    if not isinstance(command, TyperGroup):
        yield names, command
        return
    for name, subcommand in command.commands.items():
        yield from iter_commands(subcommand, (*names, name))


def test_every_command_rejects_every_repeated_single_valued_option():
    root = typer.main.get_command(build_app())
    checked_options = set()
    for names, command in iter_commands(root):
        for option in command.params:
            if isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                arguments = [*names, option.opts[0], "1", option.opts[-1], "2"]
                with pytest.raises(typer.TyperException, match="takes one value, but was given 2"):
                    root.resolve_command(typer.Context(root), arguments)
                checked_options.add((*names, option.opts[0]))
    assert checked_options >= {("export", "--features"), ("weights", "download", "--recipe")}


def test_repeated_option_exits_2_but_a_repeated_flag_is_accepted(run_cli):
    exit_code, _, stderr = run_cli("status", "--store", "a", "--store=b")
    assert (exit_code, "--store takes one value" in stderr) == (2, True)
    assert run_cli("encoders", "--help", "--help")[0] == 0


def test_argument_with_a_leading_dash_gets_a_hint(run_cli):
    exit_code, _, stderr = run_cli("annotations", "-2FjMSPITn8.csv")
    assert (exit_code, "Put -- after the options" in stderr) == (2, True)


def test_output_is_escaped_in_an_ascii_locale(run_cli, tmp_path, monkeypatch):
    path = tmp_path / "labels.csv"
    path.write_text("video,start,end,sentence\nkë,9,4,x\nk,1,2,y\n", encoding="utf-8")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
        assert run_cli("annotations", path)[0] == 0
    assert rb"line 2: k\xeb" in stdout.buffer.getvalue()
