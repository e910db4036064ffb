"""`vidground search`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from vidground.cli.console import print_json, print_stderr, print_table
from vidground.cli.options import DeviceOption, FrameRateOption, JsonOption
from vidground.cli.plugins import EncoderClassesOption, RunModelOption, load_plugins
from vidground.json_output import serialize_search_results
from vidground.pipeline.errors import InputError

if TYPE_CHECKING:
    from vidground.grounding.search.moments import Moment

app = typer.Typer()

OptionalStoreOption = Annotated[
    str | None,
    typer.Option("--store", metavar="DIR", help="The feature store. A file needs none."),
]
RunOption = Annotated[
    str | None, typer.Option("--run", metavar="RUN", help="A trained run. Default: zero-shot.")
]
FeaturesOption = Annotated[
    str | None,
    typer.Option("--video-features", metavar="NAME", help="The set for zero-shot search."),
]
WithinOption = Annotated[
    Literal["visual", "speech"] | None,
    typer.Option("--in", help="What to match. Default: whichever the store has, merged."),
]
GroundTruthOption = Annotated[
    list[Path] | None,
    typer.Option("--annotations", metavar="FILE", help="Ground truth to show beside the results."),
]


@app.command("search")
def run_search(
    sentence: Annotated[str, typer.Argument(help="What happens in the moment.")],
    store: OptionalStoreOption = None,
    video: Annotated[
        str | None,
        typer.Option("--video", metavar="ID|FILE", help="One video. Default: the whole store."),
    ] = None,
    run: RunOption = None,
    model: RunModelOption = None,
    encoders: EncoderClassesOption = None,
    within: WithinOption = None,
    count: Annotated[int, typer.Option("--top", metavar="N", min=1, help="Moments to list.")] = 5,
    clips: Annotated[
        Path | None, typer.Option("--clips", metavar="DIR", help="Cut each moment into an mp4.")
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option("--plot", metavar="FILE", help="Save a dptmo run's 2D maps: png, pdf or svg."),
    ] = None,
    annotations: GroundTruthOption = None,
    video_features: FeaturesOption = None,
    frame_rate: FrameRateOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Find the moments that a sentence describes."""
    if plot and not (run and video):
        raise InputError("--plot draws a run's maps of one video, so it needs --run and --video.")
    if within == "speech" and (run or video_features):
        raise InputError("--in speech reads only transcripts. Omit --run and --video-features.")
    if annotations and not plot:
        raise InputError("--annotations marks the true span in a figure, so it needs --plot.")
    from vidground.grounding.evaluation.queries import warn_on_dropped_annotations
    from vidground.grounding.search.moments import cut_clips
    from vidground.grounding.search.queries import parse_sentence
    from vidground.grounding.search.score_maps import FIGURE_OUTPUT, get_figure_format
    from vidground.grounding.search.searcher import Search
    from vidground.pipeline.annotations import read_annotations

    sentence = parse_sentence(sentence)
    ground_truth = read_annotations(annotations) if annotations else None
    if ground_truth:
        warn_on_dropped_annotations(ground_truth, "the figure")
    if plot:
        from vidground.grounding.inference.run_directory import validate_not_run_file

        get_figure_format(plot)
        validate_not_run_file(plot)
        FIGURE_OUTPUT.validate_path(plot)
    loaded_run = load_plugins(run, model, encoders, device)
    searcher = Search(store, run=loaded_run, features=video_features, device=device)
    if plot and not searcher.has_maps:
        raise InputError(f"{run} has no score maps to plot. Give a run of dptmo or mmn.")
    searched_video = None if video is None else searcher.video(video, frame_rate, within)
    if searched_video and plot:
        maps = searched_video.maps(sentence, ground_truth or ())
        if annotations and not maps.true_seconds:
            print_stderr(f"This sentence has no annotated span in {searched_video.video_id}.")
        maps.save(plot)
        print_stderr(f"Saved {plot}")
    moments = (searched_video or searcher).find(sentence, count=count, within=within)
    if not searched_video:
        coverage = searcher.get_coverage(within)
        if coverage.searched_count < coverage.stored_count:
            print_stderr(
                f"Searched {coverage.searched_count} of {coverage.stored_count} videos. The others "
                f"lack {' or '.join(map(str, coverage.feature_sets))}."
            )

    clip_paths: list[str | None] = []
    failures = []
    if clips:
        for moment in moments:
            try:
                clip_paths.append(str(cut_clips([moment], clips)[0]))
            except InputError as error:  # for example, one video's file has moved
                clip_paths.append(None)
                failures.append(str(error))
    if as_json:
        print_json(serialize_search_results(sentence, moments, clip_paths if clips else None))
    else:
        _print_results(moments, clip_paths if clips else None)
    for failure in dict.fromkeys(failures):
        print_stderr(f"Error: {failure}")
    raise typer.Exit(1 if failures else 0)


def _print_results(moments: "list[Moment]", clips: list[str | None] | None) -> None:
    columns: dict[str, Sequence[object]] = {
        "Rank": range(1, len(moments) + 1),
        "Video": [moment.video_id for moment in moments],
        "Start (s)": [f"{moment.start_seconds:.1f}" for moment in moments],
        "End (s)": [f"{moment.end_seconds:.1f}" for moment in moments],
        "Score": [f"{moment.score:z.3f}" for moment in moments],
    }
    if clips is not None:
        columns["Clip"] = [clip or "" for clip in clips]
    if any(moment.quote for moment in moments):
        columns["Matched"] = ["+".join(moment.matched) for moment in moments]
        columns["Quote"] = [moment.quote or "" for moment in moments]
    print_table(list(columns), zip(*columns.values(), strict=True))
