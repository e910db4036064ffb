"""The `vidground` command."""

import atexit
import gc
import logging
import pkgutil
import sys
from collections import Counter
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperGroup, TyperOption

import vidground
from vidground._core.errors import VidgroundError
from vidground.cli import commands
from vidground.cli.console import configure_streams, print_stderr, print_stdout


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_stdout(f"vidground {vidground.__version__}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


class _ValidatingGroup(TyperGroup):
    """The root command, which validates the options of every subcommand before it runs."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        _validate_options(ctx, name, command, arguments)
        return name, command, arguments


def _validate_options(parent: Any, name: str | None, command: Any, arguments: list[str]) -> None:
    """Reject a repeated single-valued option, of which the parser keeps only the last value."""
    context = typer.Context(command, parent, name, **command.context_settings)
    try:
        _, remaining, parameters = command.make_parser(context).parse_args(list(arguments))
    except typer.TyperException as error:
        is_short_option = len(getattr(error, "option_name", "")) == len("-x")
        if is_short_option and any(isinstance(p, TyperArgument) for p in command.params):
            error.message += "\nPut -- after the options and before an argument that starts with -."
        raise
    for option, count in Counter(parameters).items():
        if (
            count > 1
            and isinstance(option, TyperOption)
            and not (option.multiple or option.count)
            and (option.secondary_opts or not option.is_flag)
        ):
            names = " / ".join([*option.opts, *option.secondary_opts])
            context.fail(f"{names} takes one value, but was given {count} times.")
    if isinstance(command, TyperGroup) and remaining:
        _validate_options(context, *command.resolve_command(context, remaining))


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Extract features from videos, train grounding models and find moments.",
        cls=_ValidatingGroup,
        no_args_is_help=True,
        callback=_declare_global_options,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for module in pkgutil.iter_modules(commands.__path__):
        app.add_typer(import_module(f"{commands.__name__}.{module.name}").app)
    return app


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_stderr(record.getMessage())


def _skip_final_collection() -> None:
    # triton reports its frozen objects on stderr as leaks.
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    # Importing torch allocates a million long-lived objects. Scanning them for garbage, during the
    # import and again at exit, would take half a second.
    gc.set_threshold(50_000)
    atexit.register(_skip_final_collection)
    configure_streams()
    log = logging.getLogger("vidground")
    log.addHandler(_StderrHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        build_app()(prog_name="vidground")
    except VidgroundError as error:
        print_stderr(f"Error: {error}")
        sys.exit(2)
