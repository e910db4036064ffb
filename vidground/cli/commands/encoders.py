"""`vidground encoders` and `vidground weights download`."""

from pathlib import Path
from typing import Annotated

import typer

from vidground.cli.console import print_json, print_stderr, print_stdout, print_table
from vidground.cli.options import JsonOption, RecipeOption
from vidground.json_output import serialize_encoder_class

app = typer.Typer()
weights_app = typer.Typer(help="Manage the encoders' weights.", no_args_is_help=True)
app.add_typer(weights_app, name="weights")


@app.command("encoders")
def list_encoders(
    name: Annotated[str | None, typer.Argument(help="Show this encoder's settings.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the encoders and recipes, or one encoder's settings."""
    from vidground.extractors.registry import (
        get_encoder_type,
        get_encoder_types,
        resolve_encoder_name,
    )
    from vidground.pipeline.recipes import list_built_in_recipes

    encoder_classes = (
        [get_encoder_type(resolve_encoder_name(name))] if name else get_encoder_types().values()
    )
    descriptions = [serialize_encoder_class(encoder_class) for encoder_class in encoder_classes]
    if as_json:
        print_json(descriptions)
    elif name:
        (description,) = descriptions
        print_stdout(f"{description['name']}: {description['summary']}")
        print_stdout(f"Weights: {description['weights']}\nLicence: {description['licence']}\n")
        settings = [[key, s["default"], s["meaning"]] for key, s in description["settings"].items()]
        print_table(["Setting", "Default", "Meaning"], settings)
    else:
        print_table(
            ["Encoder", "Input", "Output"],
            [[e["name"], e["kind"], e["summary"]] for e in descriptions],
        )
        print_stdout(f"\nRecipes: {', '.join(list_built_in_recipes())}")
        print_stdout("`vidground encoders NAME` shows an encoder's settings, weights and licence.")


@weights_app.command("download")
def download_weights(
    encoders: Annotated[list[str] | None, typer.Argument(metavar="[ENCODER]...")] = None,
    recipe: RecipeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Download encoders' weights and class labels to the cache, so that later runs work offline."""
    from vidground.extractors.classifiers import LABELS_BY_ENCODER
    from vidground.extractors.errors import WeightsError
    from vidground.extractors.weights.validation import compute_sha256
    from vidground.pipeline.recipes import select_encoders

    files: dict[str, list[Path]] = {}
    for encoder in select_encoders(encoders or [], recipe):
        paths = [*files.get(encoder.name, []), *encoder.fetch_weight_files()]
        files[encoder.name] = list(dict.fromkeys(paths))
        encoder.get_weights_digest()  # cache the digest, so that no job has to hash the files
    exit_code = 0
    for name in sorted(files.keys() & LABELS_BY_ENCODER.keys()):
        try:
            files[name].append(LABELS_BY_ENCODER[name].fetch_file(alternative_hint=""))
        except WeightsError as error:
            print_stderr(f"{name} can extract features, but has no class labels. {error}")
            exit_code = 1
    if as_json:
        print_json({name: list(map(str, paths)) for name, paths in files.items()})
    else:
        rows = [[name, str(p), compute_sha256(p)] for name, paths in files.items() for p in paths]
        print_table(["Encoder", "File", "SHA-256"], rows)
    raise typer.Exit(exit_code)
