"""`vidground segment`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from vidground.cli.commands.search import FeaturesOption, OptionalStoreOption, RunOption
from vidground.cli.console import print_json, print_stderr, print_table
from vidground.cli.options import DeviceOption, FrameRateOption, JsonOption, create_option
from vidground.cli.plugins import EncoderClassesOption, RunModelOption, load_plugins
from vidground.json_output import serialize_segments

app = typer.Typer()


@app.command("segment")
def run_segment(
    video: Annotated[str, create_option("--video", "ID|FILE", "The video.")],
    store: OptionalStoreOption = None,
    run: RunOption = None,
    steps: Annotated[
        Path | None,
        create_option("--steps", "FILE", "One label a line. Default: the run's sentences."),
    ] = None,
    training_sentences: Annotated[
        bool, typer.Option("--training-sentences", help="Add the run's sentences to --steps.")
    ] = False,
    ordered: Annotated[
        bool, typer.Option("--ordered", help="Each of --steps occurs once, in that order.")
    ] = False,
    out: Annotated[Path | None, create_option("--out", "FILE", "Write WebVTT chapters.")] = None,
    within: Annotated[
        Literal["visual", "speech"] | None,
        typer.Option("--in", help="What to match. Default: whichever fits the steps better."),
    ] = None,
    model: RunModelOption = None,
    encoders: EncoderClassesOption = None,
    video_features: FeaturesOption = None,
    frame_rate: FrameRateOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """List a video's steps as non-overlapping labelled spans."""
    from vidground.grounding.search.chapters import segment

    segments = segment(
        video,
        store=store,
        run=load_plugins(run, model, encoders, device),
        steps=steps,
        ordered=ordered,
        training_sentences=training_sentences,
        out=out,
        within=within,
        video_features=video_features,
        frame_rate=frame_rate,
        device=device,
    )
    if as_json:
        print_json(serialize_segments(video, segments))
    else:
        rows = [
            [f"{s.start_seconds:.1f}", f"{s.end_seconds:.1f}", f"{s.score:z.3f}", s.label]
            for s in segments
        ]
        print_table(["Start (s)", "End (s)", "Score", "Label"], rows)
    if out:
        print_stderr(f"Saved {out}")
