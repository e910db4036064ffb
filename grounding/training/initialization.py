"""`--init-from`: a run that supplies initial weights, and the defaults that fit them."""

import logging
import os
from dataclasses import dataclass, replace
from typing import Any

from vidground.grounding.data.feature_cache import VideoIndex
from vidground.grounding.data.splits import Splits
from vidground.grounding.inference.run_directory import (
    LAST_CHECKPOINT,
    RunDirectory,
    RunRecord,
)
from vidground.grounding.models.base import GroundingModel
from vidground.grounding.models.pyramid.settings import PAIRED_TEXT
from vidground.grounding.models.registry import get_model_spec
from vidground.grounding.models.settings import FeatureRoles, Settings
from vidground.grounding.training.request import TrainingRequest, format_setting
from vidground.pipeline.errors import InputError
from vidground.pipeline.videos.ids import format_ids, match_ids
from vidground.storage.store import Store

log = logging.getLogger("vidground.training")


@dataclass(frozen=True)
class InitialRun:
    directory: RunDirectory
    record: RunRecord
    relative_path: str  # from the new run, so that the two can move together
    is_resumed: bool  # then `record` is the new run's own, and `directory` need not exist

    @property
    def experiment_digest(self) -> str:
        if self.is_resumed:
            return self.record.initial_experiment_digest
        return self.record.experiment_digest or self.record.data_digest

    def get_settings(self, model_name: str, preset: str | None) -> dict[str, Any]:
        """The run's settings. With a `preset`, without those in which the presets differ."""
        spec = get_model_spec(model_name)
        inherited_keys = set(spec.network.settings_type.model_fields)
        if preset is not None and not self.is_resumed:
            inherited_keys.difference_update(*spec.presets.values())
        return {key: value for key, value in self.record.settings.items() if key in inherited_keys}

    def fill_features(
        self, request: TrainingRequest, store: Store, roles: FeatureRoles
    ) -> TrainingRequest:
        """Use the run's feature sets where `request` names none."""
        video_sets = {
            role: [store.find_equivalent_set(expected) or expected for expected in group]
            for role, group in self.record.inputs.video_sets.items()
            if role in roles.video
        }
        text_sets = {
            role: text_set
            for role, text_set in self.record.inputs.text_sets.items()
            if role in roles.text and not (role == PAIRED_TEXT and request.video_features)
        }
        return replace(
            request,
            video_features=request.video_features or video_sets,
            text_features=request.text_features or text_sets,
        )

    def warn_on_leakage(self, index: VideoIndex, splits: Splits) -> None:
        used_ids = {video_id for ids in self.record.entry_digests.values() for video_id in ids}
        used_ids -= {*match_ids(self.record.validation_video_ids, used_ids).values()}
        if not self.is_resumed and (
            leaked_ids := used_ids & {index.get_stored_id(q.video_id) for q in splits.validation}
        ):
            log.warning(
                "Validation videos that %s was trained on (%d) inflate the scores: %s",
                *(self.directory.path, len(leaked_ids), format_ids(sorted(leaked_ids))),
            )

    def load_weights(self, model: GroundingModel[Any]) -> None:
        """Load the run's best weights into `model`, whose tensors must all have their shapes."""
        weights = self.directory.load_best_weights()
        actual, expected = (
            {key: tuple(getattr(value, "shape", ())) for key, value in state.items()}
            for state in (weights, model.state_dict())
        )
        for key in expected | actual:
            if actual.get(key) != expected.get(key):
                raise InputError(
                    f"The weights of {self.directory.path} do not fit this model: {key} is "
                    f"{actual.get(key, 'absent')} there and {expected.get(key, 'absent')} here. "
                    "Keep that run's architecture settings and feature widths."
                    + self._describe_changed_settings(model.settings)
                )
        if str(model.inputs) != str(self.record.inputs):
            log.warning("The initial weights were trained on %s.", self.record.inputs)
        model.load_state_dict(weights)

    def _describe_changed_settings(self, settings: Settings) -> str:
        """Of the settings that all models have, only `standardize` changes the weights."""
        ignored_keys = Settings.model_fields.keys() - {"standardize"}
        changes = [
            f"{key}={format_setting(self.record.settings[key])}"
            for key, value in settings.model_dump(mode="json", exclude=ignored_keys).items()
            if self.record.settings.get(key, value) != value
        ]
        return f" Unlike this run, it has {', '.join(changes)}." if changes else ""


def open_initial_run(request: TrainingRequest) -> InitialRun | None:
    if request.init_from is None:
        return None
    source, output = RunDirectory(request.init_from), RunDirectory(request.out)
    relative_path = os.path.relpath(source.path.resolve(), output.path.resolve())
    if relative_path == os.curdir:
        raise InputError(
            f"--init-from and --out are both {output.path}. Use a new --out, or omit --init-from "
            "to resume or extend that run."
        )
    has_results = output.files.exists(LAST_CHECKPOINT) or output.read_history()
    if has_results and (record := output.read_record()).init_from == relative_path:
        return InitialRun(source, record, relative_path, is_resumed=True)
    return InitialRun(source, source.read_record(), relative_path, is_resumed=False)
