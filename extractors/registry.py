"""The registry of encoders, and the parser of `name:key=value,...` specs.

It holds those of `extractors/encoders`, those of entry points, and the classes that the caller has
named. Only `split_spec` and `resolve_encoder_name` import a dotted path: pass them the caller's
text, never a name from a store. `get_encoder_type` and `create_encoder` import nothing.
"""

import logging
import pkgutil
import re
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any

from pydantic import ValidationError

from vidground._core.plugins import get_class_path, import_class, is_dotted_path, load_entry_points
from vidground._core.spec_parser import parse_spec
from vidground.extractors import encoders
from vidground.extractors.base import Encoder
from vidground.extractors.errors import EncoderError, describe_first_error

log = logging.getLogger("vidground.plugins")

ENTRY_POINT_GROUP = "vidground.encoders"

_names_by_entry_point: dict[str, str] = {}


@cache
def get_encoder_types() -> dict[str, type[Encoder]]:
    types_by_name = {}
    for module in pkgutil.iter_modules(encoders.__path__):
        for member in vars(import_module(f"{encoders.__name__}.{module.name}")).values():
            if isinstance(member, type) and issubclass(member, Encoder) and "name" in vars(member):
                types_by_name[member.name] = member
    for entry_point_name, member in load_entry_points(ENTRY_POINT_GROUP).items():
        try:
            _names_by_entry_point[entry_point_name.lower()] = _add_type(types_by_name, member)
        except EncoderError as error:
            log.warning("Ignoring the plugin %s: %s", entry_point_name, error)
    return dict(sorted(types_by_name.items()))


def register_encoder(encoder_type: object) -> str:
    """Make a user's class available in this process, and return its name."""
    return _add_type(get_encoder_types(), encoder_type)


def _add_type(types_by_name: dict[str, type[Encoder]], cls: object) -> str:
    if not (isinstance(cls, type) and issubclass(cls, Encoder) and hasattr(cls, "kind")):
        raise EncoderError(
            f"{cls!r} is not a subclass of vidground.VideoEncoder or vidground.TextEncoder."
        )
    path, missing_members = get_class_path(cls), sorted(cls.__abstractmethods__)
    if cls.get_feature_width is Encoder.get_feature_width and not hasattr(cls, "width"):
        missing_members.append("width")
    if missing_members:
        raise EncoderError(f"{path} must define: {', '.join(missing_members)}.")
    if "name" not in vars(cls):  # an inherited name would mix its rows into another class's set
        cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "-", cls.__name__).lower()
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,99}", cls.name):
        raise EncoderError(
            f"{path} has name={cls.name!r}. Use lower-case letters, digits, - and _."
        )
    # The same path is a redefinition, as in a notebook.
    if (other_path := get_class_path(types_by_name.get(cls.name, cls))) != path:
        raise EncoderError(
            f"{path} has name={cls.name!r}, like {other_path}. Give it another name."
        )
    types_by_name[cls.name] = cls
    return cls.name


def resolve_encoder_name(text: str) -> str:
    """Return the registered name for a name, an entry point or a dotted path, which it imports."""
    if is_dotted_path(text):
        return register_encoder(import_class(text, EncoderError))
    name = text.lower()
    return name if name in get_encoder_types() else _names_by_entry_point.get(name, name)


def split_spec(spec: str) -> tuple[str, dict[str, str]]:
    """The encoder's registered name, and its settings."""
    name, settings = parse_spec(spec, EncoderError)
    return resolve_encoder_name(name), settings


def get_encoder_type(name: str) -> type[Encoder]:
    if name not in get_encoder_types():
        raise EncoderError(
            f"There is no encoder {name!r}. Choose from: {', '.join(get_encoder_types())}. "
            "Name a class of your own by its dotted path, as in my_module.MyEncoder."
        )
    return get_encoder_types()[name]


def create_encoder(name: str, settings: Mapping[str, Any]) -> Encoder:
    encoder_class = get_encoder_type(name)
    if unknown_keys := settings.keys() - encoder_class.model_fields.keys():
        valid_keys = ", ".join(encoder_class.model_fields)
        raise EncoderError(
            f"{name} has no setting {min(unknown_keys)!r}. Valid settings: {valid_keys}."
        )
    try:
        encoder = encoder_class(**settings)
    except ValidationError as error:
        setting, reason = describe_first_error(error)
        raise EncoderError(f"Cannot run {name} with {setting}: {reason}.") from error
    if not encoder_class.__module__.startswith("vidground."):
        for paired_encoder in encoder.get_paired_encoders():
            register_encoder(type(paired_encoder))
    return encoder


def parse_encoder(spec: str) -> Encoder:
    return create_encoder(*split_spec(spec))
