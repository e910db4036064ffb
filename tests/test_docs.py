"""Runs the examples of README.md and docs/, each page in order in its own workspace.

tests/support/docs_workspace.py creates the files that they name. A command that cannot run there
must match PARSE_ONLY_REASONS, or its block must follow a line `<!-- parse-only: REASON -->`.
`pytest tests/test_docs.py -s` prints the counts.
"""

import json
import re
import shutil
import signal
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import vidground
from tests.support.docs_workspace import create_workspace, install_stubs
from vidground.cli import build_app
from vidground.pipeline.recipes import select_encoders

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# Each pattern is matched at the start of a command.
PARSE_ONLY_REASONS = {
    r"make\b": "installs into the checkout",
    r"(source|export|pytest|ruff)\b": "acts on the shell or the checkout",
    r"(prefect|dask)\b": "needs a server",
    r"python -m benchmarks": "takes minutes",
    r"(accelerate launch|torchrun)\b": "starts processes that lack the stubs",
    r"vidground (flow|serve|view)\b": "starts a server",
    r"vidground sbatch .*--submit": "needs SLURM",
    r"vidground .*s3://": "needs an S3 server",
    r"vidground import .*--store makeup\.zarr": "is an alternative to the preceding extraction",
}

# A fenced block, or a call of the shell function that docs/reproducing.md defines.
EXAMPLE_PATTERN = re.compile(
    r"(?P<marker>^<!-- parse-only: .+ -->\n+)?^```(?P<language>\w*)\n(?P<source>(?s:.*?))^```$"
    r"|`(?P<call>row [^`]+)`",
    re.MULTILINE,
)
# With an empty PATH, bash expands each command and writes it to descriptor 3 without running it.
RECORDING_PRELUDE = r"""
PATH=/nonexistent
command_not_found_handle() { printf '%s\0' "$@" >&3; printf '\n' >&3; }
source() { command_not_found_handle source "$@"; }
export() { command_not_found_handle export "$@"; }
"""


@dataclass(frozen=True)
class Example:
    location: str
    language: str
    source: str
    is_parse_only: bool


def read_examples(page):
    text = page.read_text()
    for match in EXAMPLE_PATTERN.finditer(text):
        line_number = text.count("\n", 0, match.start()) + 1
        language = "sh" if match["call"] else match["language"]
        source = match["call"] or match["source"]
        yield Example(f"{page.name}:{line_number}", language, source, bool(match["marker"]))


def expand_commands(source, preceding_source):
    """Return each command's arguments. `preceding_source` defines variables and functions."""
    script = f"{RECORDING_PRELUDE}\nexec 3>/dev/null\n{preceding_source}\nexec 3>&1\n{source}"
    result = subprocess.run(["bash", "-euc", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [line.split("\0")[:-1] for line in result.stdout.splitlines()]


def parse_vidground_arguments(app, arguments):
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        name, *arguments = arguments
        command = command.commands[name]
    context = command.make_context(name, arguments)
    if name == "sbatch":
        parse_vidground_arguments(app, ["extract", *context.params["arguments"]])


def validate_command(app, command):
    """Check what this repository defines in `command`, and return the name of the check."""
    match command:
        case ["vidground", *arguments]:
            parse_vidground_arguments(app, arguments)
            return "parsed"
        case ["accelerate" | "torchrun", *arguments]:
            return validate_command(app, arguments[arguments.index("-m") + 1 :])
        case ["make", *arguments]:
            makefile = (ROOT / "Makefile").read_text()
            for argument in arguments:
                name, is_variable, _ = argument.partition("=")
                pattern = rf"\b{name}\b" if is_variable else rf"^{name}:"
                assert re.search(pattern, makefile, re.MULTILINE), f"the Makefile has no {name}"
        case ["python", "-m", module, *_]:
            path = ROOT / module.replace(".", "/")
            assert path.is_dir() or path.with_suffix(".py").is_file()
        case ["prefect", "deployment", "run", deployment, *_]:
            assert f"name: {deployment.split('/')[1]}\n" in (ROOT / "prefect.yaml").read_text()
    return "other programs"


def run_command(app, command, is_parse_only):
    command_line = " ".join(command)
    if is_parse_only or any(re.match(pattern, command_line) for pattern in PARSE_ONLY_REASONS):
        return validate_command(app, command)
    assert command[0] == "vidground", f"add `{command_line}` to PARSE_ONLY_REASONS"
    result = CliRunner().invoke(app, command[1:], catch_exceptions=False)
    assert result.exit_code == 0, f"{command_line}\n{result.output}"
    return "executed"


def run_block(example, namespace):
    match example.language:
        case "python":
            code = compile(example.source, example.location, "exec")
            if example.is_parse_only:
                return "parsed"
            exec(code, namespace)
        case "csv":
            Path("example.csv").write_text(example.source)
            assert not vidground.read_annotations("example.csv").issues
        case "toml":
            Path("example.toml").write_text(example.source)
            assert select_encoders([], "example.toml")
        case "json":
            json.loads(example.source)
            return "parsed"
        case language:
            assert language == "text", f"cannot run the language {language!r}; label prose as text"
            return "not examples"
    return "executed"


@pytest.fixture(scope="module")
def workspace_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("docs")
    with pytest.MonkeyPatch.context() as monkeypatch:
        install_stubs(monkeypatch)
        create_workspace(directory)
        yield directory


@pytest.fixture(scope="module")
def example_counts():
    counts = Counter()
    yield counts
    print(f"\nExamples: {dict(sorted(counts.items()))}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, workspace_template, example_counts, tmp_path, monkeypatch):
    shutil.copytree(workspace_template, tmp_path, dirs_exist_ok=True)
    if re.search(r"--out runs/dptmo\s", page.read_text()):  # the page trains this run itself
        shutil.rmtree(tmp_path / "runs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # `extract` would replace pytest's
    app, namespace, shell_source = build_app(), {"vidground": vidground}, ""
    for example in read_examples(page):
        try:
            if example.language != "sh":
                example_counts[f"blocks {run_block(example, namespace)}"] += 1
                continue
            for command in expand_commands(example.source, shell_source):
                example_counts[f"commands {run_command(app, command, example.is_parse_only)}"] += 1
            shell_source += f"{example.source}\n"
        except Exception as error:
            error.add_note(f"In the example at {example.location}")
            raise


@pytest.mark.parametrize(
    "command_line",
    ["view --store x --no-such-option", "sbatch --shards 2 --store x --no-such-option"],
)
def test_parsing_rejects_an_unknown_option(command_line):
    with pytest.raises(Exception, match="no-such-option"):
        parse_vidground_arguments(build_app(), command_line.split())


def test_api_reference_covers_every_export():
    reference = (ROOT / "docs" / "api.md").read_text()
    documented_names = set(re.findall(r"^\| `(\w+)", reference, re.MULTILINE))
    assert sorted(set(vidground.__all__) - documented_names) == []


def test_readme_lists_every_page():
    listed_names = re.findall(r"^\| \[.+\]\(docs/(.+\.md)\)", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(listed_names) == [page.name for page in PAGES[1:]]
