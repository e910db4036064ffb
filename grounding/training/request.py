"""The arguments of a training run, and the command that is equivalent to them."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vidground.grounding.data.roles import FeatureSpecs, group_specs_by_role
from vidground.grounding.models.registry import ModelLike
from vidground.grounding.models.settings import SENTENCE, VIDEO, Settings, SettingValue
from vidground.grounding.training.trackers import validate_trackers
from vidground.pipeline.annotations import Annotations, AnnotationsLike
from vidground.pipeline.errors import InputError
from vidground.storage.backends.base import PathLike
from vidground.storage.records import FeatureSet
from vidground.storage.store import Store, StoreLike


@dataclass(frozen=True, kw_only=True)
class TrainingRequest:
    """The fields are the arguments of `train`."""

    store: StoreLike
    train: AnnotationsLike
    out: PathLike
    model: ModelLike | None = None
    val: AnnotationsLike | None = None
    preset: str | None = None
    settings: Mapping[str, SettingValue] = field(default_factory=dict)
    video_features: FeatureSpecs = ()
    text_features: FeatureSpecs = ()
    device: str = "auto"
    cache_gigabytes: float = 4
    init_from: PathLike | None = None
    early_stopping: int | None = None
    no_validation: bool = False
    trackers: Sequence[str] = ()

    def __post_init__(self) -> None:
        trackers = [self.trackers] if isinstance(self.trackers, str) else self.trackers or ()
        vars(self).update(
            settings=dict(self.settings or {}),
            video_features=self.video_features or (),
            text_features=self.text_features or (),
            trackers=list(dict.fromkeys(trackers)),
        )
        validate_trackers(self.trackers)
        if self.early_stopping is not None and self.early_stopping < 1:
            raise InputError(f"--early-stopping must be 1 or more, not {self.early_stopping}.")
        if self.no_validation and (self.val or self.early_stopping):
            raise InputError(
                "--no-validation excludes --val and --early-stopping. To train on the validation "
                "file too, pass it as a second --train."
            )

    def format_command(
        self,
        model_name: str,
        settings: Settings,
        subcommand: str = "train",
        extra_options: Sequence[tuple[str, object]] = (),
    ) -> str:
        """It is built from the fields, since `sys.argv` may hold a calling script's secrets.

        The values of `--set` come from `settings`, whose dump masks a pydantic SecretStr.
        """
        values = settings.model_dump(mode="json")
        options: list[tuple[str, object]] = [
            ("model", model_name),
            ("store", self.store.location if isinstance(self.store, Store) else self.store),
            *(("train", path) for path in _list_paths(self.train)),
            *(("val", path) for path in _list_paths(self.val or [])),
            ("out", self.out),
            ("preset", self.preset),
            *(("set", f"{key}={format_setting(values[key])}") for key in self.settings),
            *(("video-features", spec) for spec in _list_specs(self.video_features, VIDEO)),
            *(("text-features", spec) for spec in _list_specs(self.text_features, SENTENCE)),
            ("device", None if self.device == "auto" else self.device),
            ("init-from", self.init_from),
            ("early-stopping", self.early_stopping),
            *(("tracker", name) for name in self.trackers),
            *extra_options,
        ]
        arguments = ["vidground", subcommand]
        for name, value in options:
            if value is not None:
                text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
                arguments += [f"--{name}", text]
        return shlex.join([*arguments, "--no-validation"] if self.no_validation else arguments)


def format_setting(value: Any) -> str:
    """Format a setting's JSON value as `--set` parses it."""
    return (",".join(map(str, value)) or "none") if isinstance(value, list) else str(value)


def _list_paths(source: AnnotationsLike) -> list[object]:
    if isinstance(source, Annotations):
        return [file.path for file in source.files] or ["<in memory>"]
    if isinstance(source, str | os.PathLike):
        return [source]
    return [path for item in source for path in _list_paths(item)]


def _list_specs(specs: FeatureSpecs, main_role: str) -> list[str]:
    return [
        f"{role}=" * (role != main_role)
        + (selector.id if isinstance(selector, FeatureSet) else selector)
        for role, selectors in group_specs_by_role(specs, main_role).items()
        for selector in selectors
    ]
