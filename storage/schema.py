"""Serialization of records through explicit keys, so that renaming a field changes no store."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from functools import cache
from typing import Any


@dataclass(frozen=True)
class Key:
    """The stored key of a dataclass field: `row_count: Annotated[int, Key("rows")]`."""

    name: str
    omit_if_none: bool = False


def to_attributes(record: Any) -> dict[str, Any]:
    """Return the fields of the dataclass instance `record` by stored key."""
    attributes = {}
    for field in fields(record):
        (key,) = field.type.__metadata__  # type: ignore[union-attr]
        if (value := getattr(record, field.name)) is not None or not key.omit_if_none:
            attributes[key.name] = value
    return attributes


def from_attributes[Record](
    record_type: type[Record], attributes: Mapping[str, Any]
) -> Record | None:
    """Return the record, or None if a required key is missing. Unknown keys are ignored."""
    field_names_by_key, required_keys = _get_schema(record_type)  # type: ignore[arg-type]
    if not attributes.keys() >= required_keys:
        return None
    return record_type(
        **{name: attributes[key] for key, name in field_names_by_key.items() if key in attributes}
    )


def count_missing_keys(record_type: type, attributes: Mapping[str, Any]) -> int:
    """Return how many required keys of `record_type` are not in `attributes`."""
    return len(_get_schema(record_type)[1] - attributes.keys())


@cache
def _get_schema(record_type: Any) -> tuple[dict[str, str], set[str]]:
    """Return the field names by key, and the keys of the fields that have no default."""
    field_names_by_key, required_keys = {}, set()
    for field in fields(record_type):
        (key,) = field.type.__metadata__  # type: ignore[union-attr]
        field_names_by_key[key.name] = field.name
        if field.default is MISSING and field.default_factory is MISSING:
            required_keys.add(key.name)
    return field_names_by_key, required_keys
