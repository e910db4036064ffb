"""Resolution of a model's name, preset and overrides.

A user's model is named by its class path. Only `resolve_model_name` imports one: pass it the
caller's value, never a name from a run. The other functions load nothing but entry points.
"""

import logging
from collections.abc import Iterable
from functools import cache
from typing import Any

from pydantic import ValidationError

from vidground._core.plugins import get_class_path, import_class, is_dotted_path, load_entry_points
from vidground.extractors.errors import describe_first_error
from vidground.grounding.models.base import GroundingModel
from vidground.grounding.models.custom import CustomModel, create_adapter_type
from vidground.grounding.models.presets import MODELS, ModelSpec, SettingOverrides
from vidground.grounding.models.settings import Settings
from vidground.pipeline.errors import InputError

log = logging.getLogger("vidground.plugins")

DEFAULT_MODEL = "pyramid"
DEFAULT_PRESET = "default"  # also named paper, where the model has one
ENTRY_POINT_GROUP = "vidground.models"

# A built-in name, an entry point's name, a dotted path or a class.
ModelLike = str | type[CustomModel] | type[GroundingModel[Any]]

_custom_models: dict[str, ModelSpec] = {}  # by class path


def resolve_model_name(model: ModelLike) -> str:
    """Return the name under which runs record `model`, and register it if it is a user's."""
    if not isinstance(model, str):
        return _register_model(model)
    if model in MODELS or model in _custom_models:
        return model
    if is_dotted_path(model):
        return _register_model(import_class(model, InputError))
    if model not in _register_entry_points():
        raise InputError(
            f"There is no model {model!r}. Choose from: "
            f"{', '.join([*MODELS, *_register_entry_points()])}. Name a class of your own by its "
            "dotted path, as in my_module.MyModel."
        )
    return _register_entry_points()[model]


def get_model_spec(name: str) -> ModelSpec:
    """Look up a name that may come from a run."""
    if name in MODELS:
        return MODELS[name]
    if name not in _custom_models:
        _register_entry_points()
    if name in _custom_models:
        return _custom_models[name]
    if is_dotted_path(name):
        raise InputError(
            f"The run's model is {name}, and code that a run names is never imported. If you trust "
            f"it, pass --model {name}, or in Python, model= to vidground.load_run."
        )
    raise InputError(f"There is no model {name!r}. Choose from: {', '.join(MODELS)}.")


def select_run_model(recorded_name: str, models: Iterable[ModelLike]) -> str | None:
    """Return the name of the one of `models` that a run recorded. Its module may have moved."""
    names, class_suffix = [*map(resolve_model_name, models)], f".{recorded_name.rpartition('.')[2]}"
    if recorded_name in names:
        return recorded_name
    matches = {
        name for name in names if is_dotted_path(recorded_name) and name.endswith(class_suffix)
    }
    return matches.pop() if len(matches) == 1 else None


def resolve_run_model(recorded_name: str, model: ModelLike | None) -> str:
    """Return the name of the model that loads a run. The caller's `model` must be the run's."""
    if model is None:
        return recorded_name
    if name := select_run_model(recorded_name, [model]):
        return name
    raise InputError(f"The run's model is {recorded_name}, not {resolve_model_name(model)}.")


def get_preset(model: str, preset: str) -> SettingOverrides:
    has_paper = model in MODELS and model != DEFAULT_MODEL
    presets = {
        DEFAULT_PRESET: {},
        **({"paper": {}} if has_paper else {}),
        **get_model_spec(model).presets,
    }
    if preset not in presets:
        raise InputError(f"{model} has no preset {preset!r}. Choose from: {', '.join(presets)}.")
    return presets[preset]


def resolve_settings(
    model: str, preset: str = DEFAULT_PRESET, overrides: SettingOverrides | None = None
) -> Settings:
    """Apply the paper's settings, `preset` and `overrides` (values may be strings), in order."""
    spec, preset_settings, overrides = (
        get_model_spec(model),
        get_preset(model, preset),
        overrides or {},
    )
    settings_type = spec.network.settings_type
    if unknown_names := overrides.keys() - settings_type.model_fields.keys():
        setting_names = ", ".join(settings_type.model_fields)
        raise InputError(f"{model} has no setting {min(unknown_names)!r}. It has: {setting_names}.")
    try:
        return settings_type(**{**spec.paper_settings, **preset_settings, **overrides})
    except ValidationError as error:
        setting, reason = describe_first_error(error)
        raise InputError(f"Cannot train {model} with {setting}: {reason}.") from error


def _register_model(cls: object) -> str:
    if not (isinstance(cls, type) and issubclass(cls, CustomModel | GroundingModel)):
        raise InputError(f"{cls!r} is not a subclass of vidground.CustomModel.")
    name = get_class_path(cls)
    if cls.__abstractmethods__:
        raise InputError(f"{name} must define: {', '.join(sorted(cls.__abstractmethods__))}.")
    network = create_adapter_type(cls) if issubclass(cls, CustomModel) else cls
    _custom_models[name] = ModelSpec(network, {}, getattr(cls, "presets", {}))
    return name


@cache
def _register_entry_points() -> dict[str, str]:
    """Return each entry point's class path, by its name."""
    names = {}
    for entry_point_name, member in load_entry_points(ENTRY_POINT_GROUP).items():
        try:
            names[entry_point_name] = _register_model(member)
        except InputError as error:
            log.warning("Ignoring the plugin %s: %s", entry_point_name, error)
    return names
