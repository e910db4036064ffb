"""`vidground classes`: the predictions of an encoder's classifier for a stored video."""

from typing import Annotated

import typer

from vidground.cli.console import print_json, print_stderr, print_table
from vidground.cli.options import JsonOption, StoreOption
from vidground.json_output import serialize_top_classes

app = typer.Typer()


@app.command("classes")
def show_classes(
    video_id: Annotated[str, typer.Argument(help="The video's file name without its extension.")],
    store: StoreOption,
    selector: Annotated[
        str | None,
        typer.Option("-e", "--encoder", metavar="SET", help="Needed if several sets have classes."),
    ] = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Classes for each row.")] = 3,
    as_json: JsonOption = False,
) -> None:
    """Show a video's top classes over time, to validate the weights and preprocessing."""
    from vidground.pipeline.features.classification import top_classes
    from vidground.storage.store import open_store

    result = top_classes(open_store(store), video_id, selector, top)
    if as_json:
        print_json(serialize_top_classes(result, video_id))
        return
    spans, probabilities = result.spans_seconds.tolist(), result.probabilities.tolist()
    rows = zip(spans, result.labels, probabilities, strict=True)
    print_stderr(f"{video_id} in {result.feature_set}")
    rank_headers = [f"Class {rank + 1}" for rank in range(len(result.labels[0]))]
    lines = [
        [f"{start:.2f}-{end:.2f}", *map("{:4.0%} {}".format, row_probabilities, labels)]
        for (start, end), labels, row_probabilities in rows
    ]
    print_table(["Seconds", *rank_headers], lines)
