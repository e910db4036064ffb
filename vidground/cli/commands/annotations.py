"""`vidground annotations`: the contents and validation issues of annotation files."""

from pathlib import Path
from typing import Annotated

import typer

from vidground.cli.console import print_json, print_stdout
from vidground.cli.formatting import format_count
from vidground.cli.options import JsonOption
from vidground.json_output import serialize_annotations

app = typer.Typer()

_MAX_DISPLAYED_ISSUES = 10


@app.command("annotations")
def summarize_annotations(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Annotation files.")],
    show_all: Annotated[
        bool, typer.Option("--all", help=f"List every issue, not {_MAX_DISPLAYED_ISSUES} per type.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Count the usable videos and queries in annotation files, and list their issues."""
    from vidground.pipeline.annotations import read_annotations

    annotations = read_annotations(files)
    summary = serialize_annotations(annotations)
    if as_json:
        print_json(summary)
        return
    for file in annotations.files:
        print_stdout(f"{file.path}: {file.format}")
    print_stdout(
        f"{format_count(summary['videos'], 'video')}, {format_count(summary['queries'], 'query')}"
    )
    if unlabeled_count := summary["unlabelled_queries"]:
        print_stdout(
            f"No times for {format_count(unlabeled_count, 'query')}: usable only for prediction."
        )
    if no_duration_count := summary["videos_without_duration"]:
        print_stdout(
            f"No duration for {format_count(no_duration_count, 'video')}: end times not checked."
        )
    if not annotations.issues:
        print_stdout("No issues.")
    for issue_type in dict.fromkeys(issue.kind for issue in annotations.issues):
        issues = [issue for issue in annotations.issues if issue.kind == issue_type]
        title = issue_type.replace("_", " ").capitalize()
        print_stdout(f"\n{title}: {len(issues):,} ({issue_type.resolution})")
        for issue in issues if show_all else issues[:_MAX_DISPLAYED_ISSUES]:
            prefix = f"{issue.path.name}, " if len(annotations.files) > 1 else ""
            print_stdout(f"  {prefix}{issue.location}: {issue.video_id}, {issue.detail}")
        if not show_all and len(issues) > _MAX_DISPLAYED_ISSUES:
            print_stdout(f"  and {len(issues) - _MAX_DISPLAYED_ISSUES:,} more; --all lists them")
