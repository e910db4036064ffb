"""`vidground view`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from vidground.cli.commands.search import FeaturesOption, GroundTruthOption, RunOption
from vidground.cli.console import print_stderr, print_stdout
from vidground.cli.options import DeviceOption, StoreOption
from vidground.cli.plugins import EncoderClassesOption, RunModelOption, load_plugins

app = typer.Typer()


@app.command("view")
def run_view(
    store: StoreOption,
    run: RunOption = None,
    model: RunModelOption = None,
    encoders: EncoderClassesOption = None,
    annotations: GroundTruthOption = None,
    predictions: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Predictions to show beside the --annotations."),
    ] = None,
    video_features: FeaturesOption = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 selects a free port.")
    ] = 8642,
    device: DeviceOption = "auto",
) -> None:
    """Browse and search a store in a web browser on this machine."""
    from vidground.storage.store import open_store
    from vidground.viewer.query_index import QueryIndex

    feature_store, query_index = open_store(store), QueryIndex(annotations, predictions)
    from vidground.grounding.search.searcher import Search
    from vidground.viewer.authentication import create_token
    from vidground.viewer.server import build_url, create_listener, create_server
    from vidground.viewer.service import ViewerService, open_tolerant_store

    search = Search(
        open_tolerant_store(feature_store),
        run=load_plugins(run, model, encoders, device),
        features=video_features,
        device=device,
        skip_damaged=True,
    )
    if run or video_features:
        search.describe_model()  # an explicit run or set must be usable; the default may be absent
    service = ViewerService(search, query_index)
    token = create_token()
    with create_listener(port) as listener, suppress(KeyboardInterrupt):
        print_stdout(build_url(listener, token))
        print_stderr(f"Showing {feature_store.location}. Press Ctrl-C to stop.")
        create_server(service, token).run([listener])
