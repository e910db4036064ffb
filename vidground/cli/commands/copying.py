"""`vidground copy`."""

from pathlib import Path
from typing import Annotated

import typer

from vidground.cli.console import print_json, print_stderr, print_stdout
from vidground.cli.formatting import format_count
from vidground.cli.listing import print_list, track_progress
from vidground.cli.options import JsonOption, create_option
from vidground.json_output import serialize_copy_report

app = typer.Typer()


@app.command("copy")
def run_copy(
    source: Annotated[str, typer.Argument(help="The store to read: a directory or s3://...")],
    store: Annotated[str, create_option("--store", "DIR", "The store to create or add to.")],
    features: Annotated[
        list[str] | None, create_option("--features", "SET", "Take only this set. Repeatable.")
    ] = None,
    videos: Annotated[
        list[str] | None, create_option("--video", "ID", "Take only this video. Repeatable.")
    ] = None,
    annotations: Annotated[
        list[Path] | None,
        create_option("--annotations", "FILE", "Take only these videos and sentences. Repeatable."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Copy a store, or part of it, into a new or existing store. Nothing is overwritten."""
    from vidground.pipeline.extraction.copying import copy_store

    report = copy_store(
        source,
        store=store,
        features=features or (),
        videos=videos or None,
        annotations=annotations,
        progress=track_progress,
    )
    if as_json:
        print_json(serialize_copy_report(report))
    else:
        print_stdout(
            f"Copied {format_count(len(report.copied), 'video')} and "
            f"{format_count(report.sentences, 'sentence')} to {store}; "
            f"{len(report.unchanged):,} unchanged, {len(report.failed):,} failed."
        )
        print_stdout(f"Feature sets: {', '.join(map(str, report.feature_sets))}")
        print_list("Failed", [f"{id_}: {reason}" for id_, reason in report.failed.items()])
        print_list(f"Requested, but not in {source}", report.missing)
        for set_id, sentences in report.colliding_sentences.items():
            print_list(f"Kept, since {set_id} has other features for them", sentences)
        print_list("Damaged, so not copied", report.damage_messages)
    if report.stopped:
        print_stderr(f"Error: {report.stopped}\nCopied features are kept. Run again to resume.")
    raise typer.Exit(0 if report.ok else 1)
