"""Options that several commands share."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from vidground.pipeline.extraction.request import Decoder, ExtractionRequest


def select_request_options(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parsed parameters of a command that are fields of the extraction request."""
    return {option.name: parameters[option.name] for option in fields(ExtractionRequest)}


StoreOption = Annotated[
    str, typer.Option("--store", metavar="DIR", help="The feature store: a directory or s3://...")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
DeviceOption = Annotated[
    str, typer.Option("--device", help="auto, cpu, cuda or cuda:N.", metavar="DEVICE")
]
VideosArgument = Annotated[
    list[Path] | None, typer.Argument(metavar="[PATH]...", help="Videos, or directories to search.")
]
EncodersOption = Annotated[
    list[str] | None,
    typer.Option(
        "--encoder",
        "-e",
        metavar="ENCODER",
        help="name, name:key=value,... or a stored set's id; repeat for more. With --recipe, "
        "picks from the recipe.  [default: every set of the store]",
    ),
]
RecipeOption = Annotated[
    str | None, typer.Option("--recipe", metavar="NAME|FILE", help="A list of encoders.")
]
AnnotationsOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--annotations", metavar="PATH", help="Take only these videos, and their sentences."
    ),
]
WeightsOption = Annotated[
    str | None,
    typer.Option("--weights", metavar="random", help="Untrained video encoders, for testing."),
]
FrameRateOption = Annotated[
    float | None,
    typer.Option(
        "--frame-rate",
        metavar="FPS",
        help="Read directories of numbered images as videos at this rate.",
    ),
]
WorkersOption = Annotated[
    int | None, typer.Option(metavar="N", help="Decoder processes.  [default: one per core]")
]
ShardOption = Annotated[
    str | None, typer.Option(metavar="I/N", help="Process shard I of N, counting from 0.")
]
IdsOption = Annotated[
    str,
    typer.Option(
        metavar="SCHEME",
        help="A video's id: stem (its name) or relative-path (with its directories below PATH).",
    ),
]
ReplaceOption = Annotated[
    bool, typer.Option("--replace", help="Replace a stored video by another file with its id.")
]
DecoderOption = Annotated[
    str, typer.Option(metavar="NAME", help=f"One of: {', '.join(get_args(Decoder))}.")
]
PrecisionOption = Annotated[
    str, typer.Option(metavar="NAME", help="auto (half where that is faster) or float32.")
]
BatchSizeOption = Annotated[
    int | None, typer.Option(metavar="N", help="Windows in a batch.  [default: per encoder]")
]
DecoderTimeoutOption = Annotated[
    float, typer.Option(metavar="SECONDS", help="Fail a video after this long without a frame.")
]


def create_option(name: str, metavar: str, description: str) -> Any:
    return typer.Option(name, metavar=metavar, help=description)


QueriesOption = Annotated[list[Path], create_option("--annotations", "FILE", "The queries.")]
