"""Recipes: TOML files that list encoders and their settings. Built-in ones are in this package."""

import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vidground.extractors.base import RANDOM_WEIGHTS, Encoder
from vidground.extractors.registry import (
    create_encoder,
    get_encoder_type,
    register_encoder,
    resolve_encoder_name,
    split_spec,
)
from vidground.pipeline.errors import InputError

EncoderConfig = tuple[str, dict[str, Any]]  # an encoder's name and settings
EncoderSpec = str | Encoder | type[Encoder]


def list_built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def _expand_home(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's method raises for "~unknown")


def read_recipe(name_or_path: str) -> list[EncoderConfig]:
    path = list_built_in_recipes().get(name_or_path, _expand_home(name_or_path))
    try:
        recipe = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(
            f"Cannot read the recipe {name_or_path!r}: {error.strerror}. Pass a TOML file or one "
            f"of: {', '.join(list_built_in_recipes())}."
        ) from error
    except ValueError as error:
        raise InputError(f"The recipe {path} is not TOML in UTF-8: {error}.") from error
    except RecursionError:
        raise InputError(f"The recipe {path} nests its arrays or tables too deeply.") from None
    tables = recipe.get("encoder")
    if (
        recipe.keys() - {"description", "encoder"}
        or not (isinstance(tables, list) and tables)
        or not all(isinstance(t, dict) and isinstance(t.get("name"), str) for t in tables)
    ):
        raise InputError(
            f"The recipe {path} must contain only a description and [[encoder]] tables, each with "
            'name = "..." and that encoder\'s settings.'
        )
    for table in tables:
        if isinstance(weights := table.get("weights"), str) and weights != RANDOM_WEIGHTS:
            table["weights"] = str(path.parent / _expand_home(weights))
    return [(resolve_encoder_name(table.pop("name").strip()), table) for table in tables]


def _get_config(spec: EncoderSpec) -> EncoderConfig:
    if isinstance(spec, str):
        return split_spec(spec)
    if isinstance(spec, Encoder):
        return register_encoder(type(spec)), spec.model_dump()
    return register_encoder(spec), {}


def select_encoders(
    specs: Sequence[EncoderSpec], recipe: str | None = None, random_weights: bool = False
) -> list[Encoder]:
    """Create a run's encoders. `specs` select from a `recipe` and override its settings."""
    recipe_configs = read_recipe(recipe) if recipe else []
    configs = recipe_configs if not specs else []
    for name, settings in map(_get_config, specs):
        base_settings = [base for recipe_name, base in recipe_configs if recipe_name == name] or [
            {}
        ]
        configs += [(name, base | settings) for base in base_settings]
    if not configs:
        raise InputError(
            "Name an encoder, as in -e i3d, or a recipe. `vidground encoders` lists both."
        )
    encoders = []
    for name, settings in configs:
        if random_weights and get_encoder_type(name).kind == "video":
            settings = settings | {"weights": RANDOM_WEIGHTS}
        encoder = create_encoder(name, settings)
        encoders += [encoder, *encoder.get_paired_encoders()]
    return [encoder for index, encoder in enumerate(encoders) if encoder not in encoders[:index]]
