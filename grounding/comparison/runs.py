"""A run as a source of predictions and training curves."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from vidground.grounding.evaluation.prediction_files import Prediction
from vidground.grounding.inference.grounder import Run, load_run
from vidground.grounding.inference.prediction import predict
from vidground.grounding.inference.run_directory import RECORD_FILE, RunDirectory
from vidground.grounding.models.registry import ModelLike, select_run_model
from vidground.pipeline.annotations import Annotations
from vidground.pipeline.errors import InputError
from vidground.pipeline.videos.ids import format_ids, match_ids
from vidground.storage.store import Store

log = logging.getLogger("vidground.comparison")


class ComparedRun:
    """A run's record and history. Its network is loaded only while it predicts."""

    def __init__(self, path: Path, loaded_run: Run | None = None) -> None:
        directory = RunDirectory(path)
        self.path, self._loaded_run = directory.path, loaded_run
        self._record = record = directory.read_record()
        self.history = directory.read_history()
        self.model_name: str = record.model_name
        self.seed: int = record.settings.get("seed", 0)
        settings = {key: value for key, value in record.settings.items() if key != "seed"}
        # Equal for runs that differ only in their seed. Older runs have no digest.
        self.experiment_key: str = record.experiment_digest or json.dumps(
            [record.model_name, settings, str(record.inputs), record.data_digest], sort_keys=True
        )

    @classmethod
    def from_loaded_run(cls, run: object) -> Self:
        if not isinstance(run, Run):
            raise InputError(f"Cannot compare {run!r:.80}, which is neither a run nor predictions.")
        return cls(run.path, run)

    def predict_spans(
        self, annotations: Annotations, store: Store, models: Sequence[ModelLike], device: str
    ) -> list[Prediction]:
        """`models` are the caller's classes, of which this run may need one."""
        model = select_run_model(self.model_name, models)
        run = self._loaded_run or load_run(self.path, device, model=model)
        if not self._record.is_finished(self.history):
            log.warning(
                "%s is unfinished, at epoch %d of %d. Repeat its `vidground train` command.",
                *(self.path, len(self.history), self._record.settings["epochs"]),
            )
        self._warn_on_training_videos(annotations)
        return predict(annotations, store=store, run=run)

    def _warn_on_training_videos(self, annotations: Annotations) -> None:
        stored_ids = {key for digests in self._record.entry_digests.values() for key in digests}
        validation_ids = match_ids(self._record.validation_video_ids, stored_ids).values()
        training_ids = stored_ids.difference(validation_ids)
        matches = match_ids(annotations.video_ids, stored_ids)
        if seen_ids := [key for key, stored_id in matches.items() if stored_id in training_ids]:
            log.warning(
                "Annotated videos that %s was trained on (%d) inflate its scores: %s",
                *(self.path, len(seen_ids), format_ids(seen_ids)),
            )


def read_runs(directory: Path) -> list[ComparedRun]:
    """Return the run in `directory`, or else those in its subdirectories, as after a sweep."""
    child_records = sorted(directory.glob(f"*/{RECORD_FILE}"))
    if (directory / RECORD_FILE).exists() or not child_records:
        return [ComparedRun(directory)]
    return [ComparedRun(record_path.parent) for record_path in child_records]
