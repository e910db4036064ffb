"""`vidground status`, `vidground verify` and `vidground forget`."""

from typing import Annotated

import typer

from vidground.cli.console import print_json, print_stdout, print_table
from vidground.cli.formatting import format_count, format_duration
from vidground.cli.listing import print_list
from vidground.cli.options import JsonOption, StoreOption
from vidground.json_output import serialize_store_status, serialize_verification_report
from vidground.pipeline.errors import InputError

app = typer.Typer()


@app.command("status")
def show_status(store: StoreOption, as_json: JsonOption = False) -> None:
    """Show a store's contents, the videos that each set lacks, and which failed and why."""
    from vidground.storage.store import open_store
    from vidground.storage.summary import get_status

    summary = get_status(open_store(store))
    if as_json:
        print_json(serialize_store_status(summary, store))
        return
    rows = []
    for set_status in summary.feature_sets:
        if set_status.feature_set.kind == "video":
            duration = format_duration(set_status.video_seconds)
            contents = f"{format_count(set_status.video_count, 'video')}, {duration}"
        else:
            contents = format_count(set_status.sentence_count, "sentence")
        missing = (
            format_count(set_status.missing_video_count, "video")
            if set_status.missing_video_count
            else ""
        )
        rows.append(
            [set_status.feature_set, contents, missing, set_status.feature_set.settings_text]
        )
    print_table(["Feature set", "Contents", "Missing", "Settings"], rows)
    for set_status in summary.feature_sets:
        if missing_ids := set_status.missing_video_ids:
            print_list(f"\nMissing from {set_status.feature_set.id}", missing_ids)
    if summary.failures:
        print_stdout(f"\n{format_count(len(summary.failures), 'video')} failed:")
        for failure in summary.failures:
            print_stdout(f"  {failure.video_id} ({failure.path}): {failure.failure}")
    for reason in summary.damage_messages:
        print_stdout(reason)


@app.command("verify")
def verify_store(
    store: StoreOption,
    repair: Annotated[
        bool, typer.Option("--repair", help="Delete damaged entries and orphaned files.")
    ] = False,
    litter_age: Annotated[
        float,
        typer.Option(
            min=0, metavar="SECONDS", help="Ignore newer files, which a writer may be committing."
        ),
    ] = 600,
    as_json: JsonOption = False,
) -> None:
    """Validate every entry against its checksums."""
    from vidground.storage import integrity

    report = integrity.verify_store(store, repair=repair, litter_age_seconds=litter_age)
    if as_json:
        print_json(serialize_verification_report(report))
    else:
        for reason in report.damaged.values():
            print_stdout(reason)
        for path in report.foreign_paths:
            print_stdout(f"Not written by vidground, so never deleted: {path}")
        print_stdout(
            f"Entries checked: {report.checked_count:,}. Damaged: {len(report.damaged):,}. "
            f"Orphaned files: {len(report.orphaned_files):,}."
        )
        if report.damaged or report.orphaned_files:
            print_stdout(
                "Deleted the damaged and orphaned ones. The next extraction recomputes them."
                if repair
                else "Add --repair to delete the damaged and orphaned ones, then extract again."
            )
    if report.damaged and not repair:
        raise typer.Exit(1)


@app.command("forget")
def forget_features(
    store: StoreOption,
    video_ids: Annotated[list[str] | None, typer.Argument(metavar="[VIDEO_ID]...")] = None,
    features: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SET", help="A set to delete, or to delete the videos from. Repeatable."
        ),
    ] = None,
) -> None:
    """Delete videos or whole feature sets from a store. Video files are not touched."""
    from vidground.storage.store import open_store

    if video_ids:
        open_store(store).delete_videos(video_ids, features or ())
        scope = f" in {', '.join(features)}" if features else ""
        print_stdout(f"Forgot {format_count(len(set(video_ids)), 'video')}{scope}.")
    elif features:
        deleted_sets = open_store(store).delete_feature_sets(features)
        print_stdout(f"Forgot {', '.join(map(str, deleted_sets))}.")
    else:
        raise InputError("Name the videos to delete, or a whole set with --features SET.")
