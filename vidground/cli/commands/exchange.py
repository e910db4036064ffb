"""`vidground import` and `vidground export`: feature files of other tools."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import typer

from vidground.cli.console import print_json, print_stdout
from vidground.cli.formatting import format_count
from vidground.cli.listing import print_list, track_progress
from vidground.cli.options import DeviceOption, JsonOption, StoreOption
from vidground.json_output import serialize_export_report, serialize_import_report

app = typer.Typer()

_LIGHTHOUSE_HINTS = {
    "t_feat_dir": "export with --annotations and --text-features",
    "train_path": "export with --annotations TRAIN --annotations VAL",
    "eval_path": "export with --annotations TRAIN --annotations VAL",
}

_AnnotationsOption = Annotated[
    list[Path] | None,
    typer.Option("--annotations", metavar="FILE", help="Take only these videos. Repeatable."),
]
_KeyOption = Annotated[
    str | None,
    typer.Option(help="The array's name in a video's group, .npz file or ID_KEY.npy file."),
]


@app.command("import")
def run_import(
    path: Annotated[
        Path,
        typer.Argument(help="An HDF5 or .pt file, a directory of .npy, .npz or .pt, or a .pkl."),
    ],
    store: StoreOption,
    name: Annotated[
        str | None,
        typer.Option(help="The feature set to create. A vidground export has a default."),
    ] = None,
    kind: Annotated[
        Literal["video", "text"] | None,
        typer.Option(
            help="text: keyed by sentence, or by the query ids of --annotations. "
            "Lighthouse's and MAC's text features are detected."
        ),
    ] = None,
    stride: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="The time from one row to the next. Leave it out for vidground's own exports, or "
            "to spread each video's rows evenly over its duration in --annotations.",
        ),
    ] = None,
    window: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="The length of the window that each row was computed from, if the first starts "
            "at 0 s and the length differs from --stride. Rows are aligned by their centers.",
        ),
    ] = None,
    annotations: _AnnotationsOption = None,
    key: _KeyOption = None,
    dtype: Annotated[str | None, typer.Option(help="float16 (the default) or float32.")] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace stored features that differ.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Import existing feature files into a store."""
    from vidground.pipeline.features.exchange import import_features

    report = import_features(
        path,
        store=store,
        name=name,
        kind=kind,
        stride_seconds=stride,
        window_seconds=window,
        annotations=annotations,
        key=key,
        dtype=dtype,
        replace=replace,
        progress=track_progress,
    )
    if as_json:
        print_json(serialize_import_report(report))
    else:
        noun = "video" if report.feature_set.kind == "video" else "sentence"
        print_stdout(
            f"{report.feature_set}: {format_count(len(report.imported), noun)} imported, "
            f"{len(report.unchanged):,} unchanged, {len(report.failed):,} failed"
        )
        print_list(
            "Failed", [f"{video_id}: {reason}" for video_id, reason in report.failed.items()]
        )
        print_list(f"Annotated, but not in {path}", report.missing)
    raise typer.Exit(1 if report.failed or report.missing else 0)


@app.command("export")
def run_export(
    store: StoreOption,
    format_name: Annotated[
        str,
        typer.Option(
            "--format",
            metavar="FORMAT",
            help="An HDF5 file: mmn, mmn-activitynet or youmakeup. "
            "A directory: lighthouse, lighthouse-tacos, npy or npz.",
        ),
    ],
    out: Annotated[
        str, typer.Option(metavar="PATH", help="A file or directory that does not exist yet.")
    ],
    features: Annotated[
        str | None,
        typer.Option(
            "--features",
            "--video-features",
            metavar="NAME",
            help="The video feature set, if the store has several.",
        ),
    ] = None,
    annotations: _AnnotationsOption = None,
    text_features: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The text set or encoder for Lighthouse's queries, or none."
        ),
    ] = None,
    key: _KeyOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Write features in a layout that MMN, Lighthouse or LGI reads.

    With --annotations, videos are named by their annotation ids, and the Lighthouse formats also
    get a text file for each query.
    """
    from vidground.pipeline.features.exchange import export_features
    from vidground.pipeline.features.lighthouse import QUERIES_FILE

    report = export_features(
        store,
        format=format_name,
        out=out,
        features=features,
        annotations=annotations,
        text_features=text_features,
        key=key,
        device=device,
        progress=track_progress,
    )
    if as_json:
        print_json(serialize_export_report(report))
    else:
        print_stdout(
            f"{report.out}: {format_count(len(report.videos), 'video')} of {report.feature_set}"
        )
        if report.text_set:
            print_stdout(
                f"{format_count(report.queries, 'query')} of {report.text_set}, "
                f"under the qids in {QUERIES_FILE}"
            )
        if report.lighthouse_settings:
            _print_lighthouse_settings(report.lighthouse_settings)
        print_list(f"Annotated, but not in {report.feature_set}", report.missing)
    raise typer.Exit(1 if report.missing else 0)


def _print_lighthouse_settings(settings: Mapping[str, object]) -> None:
    print_stdout("Lighthouse settings (its defaults truncate videos to 75 rows):")
    for name, value in settings.items():
        comment = f"  # {_LIGHTHOUSE_HINTS[name]}" if value is None else ""
        print_stdout(f"  {name}: {json.dumps(value, ensure_ascii=False)}{comment}")
