"""The options of an extraction, validated and picklable.

The command line takes its defaults and choices from here, so this module imports nothing slow.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from vidground.pipeline.errors import InputError

Decoder = Literal["auto", "decord", "pyav"]
IdScheme = Literal["stem", "relative-path"]
Precision = Literal["auto", "float32"]

DEFAULT_STORE = "features.zarr"  # of the flows only


@dataclass(frozen=True, kw_only=True)
class ExtractionRequest:
    """docs/extraction.md describes each field. `metadata` holds its pydantic constraints."""

    store: str = field(metadata={"min_length": 1})
    videos: list[Path] = field(default_factory=list)
    encoders: list[Any] = field(default_factory=list)  # specs, or Encoder classes or instances
    recipe: str | None = None
    annotations: list[Path] = field(default_factory=list)
    weights: Literal["random"] | None = None
    frame_rate: float | None = field(default=None, metadata={"ge": 0.01, "le": 1000})
    shard: tuple[int, int] = (0, 1)
    ids: IdScheme = "stem"
    replace: bool = False

    device: str = "auto"
    workers: int | None = field(default=None, metadata={"ge": 1, "le": 256})
    decoder: Decoder = "auto"
    precision: Precision = "auto"
    batch_size: int | None = field(default=None, metadata={"ge": 1, "le": 4096})
    decoder_timeout: float = field(default=60, metadata={"ge": 1, "le": 86400})

    def __post_init__(self) -> None:
        """Normalize shorthand values: one item for a list, a path for a string, "I/N"."""
        vars(self).update(
            store=_convert_to_string(self.store),
            videos=_convert_to_paths(self.videos),
            encoders=_convert_to_list(self.encoders),
            recipe=_convert_to_string(self.recipe),
            annotations=_convert_to_paths(self.annotations),
            shard=parse_shard(self.shard),
        )

    @classmethod
    def parse(cls, **options: Any) -> Self:
        """Create a request from user input. Raises InputError for an invalid value."""
        from pydantic import TypeAdapter, ValidationError

        from vidground.extractors.errors import describe_first_error

        if (weights := options.get("weights")) not in (None, "random"):
            raise InputError(
                f"Cannot use weights={weights}: the only valid value is random. Pass a file as a "
                f"setting of its encoder: i3d:weights={weights}."
            )
        try:
            return TypeAdapter(cls).validate_python(vars(cls(**options)))
        except ValidationError as error:
            setting, reason = describe_first_error(error)
            raise InputError(f"Cannot use {setting}: {reason}.") from error


def _convert_to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    # An Encoder is iterable, over its settings.
    is_single = isinstance(value, str | os.PathLike | type) or hasattr(value, "model_dump")
    return [value] if is_single else list(value)


def _convert_to_paths(value: Any) -> list[Any]:
    return [Path(item) if isinstance(item, str) else item for item in _convert_to_list(value)]


def _convert_to_string(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def parse_shard(value: Any) -> tuple[int, int]:
    if value is None:
        return ExtractionRequest.shard
    text = "/".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"Cannot use shard={text}: write I/N with I from 0 to N-1, as in 0/8.")
    return int(match[1]), int(match[2])
