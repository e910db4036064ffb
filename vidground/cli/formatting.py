"""Text formatting of counts, durations and extraction results."""

from typing import TYPE_CHECKING

import typer

from vidground.cli.console import print_json, print_stderr, print_stdout
from vidground.json_output import serialize_extraction_report

if TYPE_CHECKING:
    from vidground.pipeline.extraction.dry_run import ExtractionEstimate
    from vidground.pipeline.extraction.runner import ExtractionReport


def format_count(count: int, noun: str) -> str:
    plural = f"{noun[:-1]}ies" if noun.endswith("ry") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def print_report_and_exit(report: "ExtractionReport", as_json: bool) -> None:
    """Print `report`, and exit with code 1 unless the run succeeded."""
    if as_json:
        print_json(serialize_extraction_report(report))
    else:
        parts = [f"Extracted {format_count(len(report.extracted), 'video')}"]
        if report.extracted:
            parts[0] += f" ({format_duration(report.video_seconds)})"
        if report.sentences:
            parts[0] += f" and {format_count(report.sentences, 'sentence')}"
        parts[0] += f" in {format_duration(report.elapsed_seconds)}"
        ids_by_status = {
            "done before": report.skipped,
            "failed": report.failed,
            "missing": report.missing,
        }
        parts += [f"{len(ids):,} {status}" for status, ids in ids_by_status.items() if ids]
        print_stdout("; ".join(parts) + ".")
        print_stdout(f"Feature sets in {report.store}: {', '.join(map(str, report.feature_sets))}")
        for video_id, reason in report.failed.items():
            print_stdout(f"Failed: {video_id}: {reason}")
        for video_id, mismatch in report.duration_mismatches.items():
            print_stdout(f"Check: {video_id}: {mismatch}")
        for warning in report.warnings:
            print_stdout(f"Check: {warning}")
        for set_id, sentences in report.truncated_sentences.items():
            count = format_count(len(sentences), "sentence")
            print_stdout(f"Check: {set_id} truncated {count}, such as {sentences[0]!r:.60}...")
    if report.stopped:
        print_stderr(f"Error: {report.stopped}\nStored features are kept. Run again to resume.")
    if not report.ok:
        raise typer.Exit(1)


def print_estimate(estimate: "ExtractionEstimate") -> None:
    from rich.filesize import decimal

    print_stdout(f"Videos:        {estimate.videos:,} ({format_duration(estimate.hours * 3600)})")
    print_stdout(f"Already done:  {estimate.videos_done:,}")
    videos = format_count(estimate.videos_left, "video")
    sentences = format_count(estimate.sentences_left, "sentence")
    print_stdout(
        f"Remaining:     {videos} ({format_duration(estimate.hours_left * 3600)}), {sentences}"
    )
    disk_space = decimal(estimate.disk_bytes)
    print_stdout(f"Disk space:    about {disk_space} in {estimate.files:,} files and directories")
    if estimate.missing:
        print_stdout(f"Missing:       {format_count(len(estimate.missing), 'annotated video')}")
    if estimate.weights_to_download:
        print_stdout(f"To download:   the weights of {', '.join(estimate.weights_to_download)}")
    for video_id, reason in estimate.unreadable.items():
        print_stdout(f"Unreadable:    {video_id}: {reason}")
    for video_id, reason in estimate.collisions.items():
        print_stdout(f"Id collision:  {video_id}: {reason}")
