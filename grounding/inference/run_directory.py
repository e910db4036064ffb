"""The files of a run. Each is replaced atomically, so the run survives a crash at any point."""

import json
import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import BaseModel, ConfigDict, ValidationError

from vidground.grounding.inference.memory import is_out_of_memory
from vidground.grounding.inference.run_lock import LOCK_FILE, MARKER_FILE, acquire_lock
from vidground.grounding.models.base import ModelInputs
from vidground.pipeline.errors import InputError
from vidground.pipeline.videos.ids import format_ids
from vidground.storage.backends.base import PARTIAL_SUFFIX
from vidground.storage.backends.local import LocalBackend
from vidground.storage.errors import StoreError
from vidground.storage.records import FeatureSet
from vidground.storage.schema import from_attributes, to_attributes

RECORD_FILE, BEST_CHECKPOINT, LAST_CHECKPOINT = "run.json", "best.pt", "last.pt"
METRICS_FILE, CURVES_FILE = "metrics.jsonl", "curves.png"
RESULT_FILES = (BEST_CHECKPOINT, LAST_CHECKPOINT, METRICS_FILE, CURVES_FILE)
RUN_FILES = (RECORD_FILE, *RESULT_FILES, LOCK_FILE, MARKER_FILE)

FORMAT_VERSION = 1
# Optional keys of run.json that are also the names of RunRecord's fields.
PROVENANCE_KEYS = ("command", "preset", "version", "experiment_digest")
OPTION_KEYS = ("init_from", "initial_experiment_digest", "early_stopping")

EpochMetrics = dict[str, float]  # one line of the metrics log


def select_best_epoch(history: Sequence[EpochMetrics], select_by: str) -> EpochMetrics:
    """Without validation scores, the last epoch is the best."""
    if select_by not in history[-1]:
        return history[-1]
    return max(history, key=lambda epoch: (epoch[select_by], epoch["mIoU"]))


def validate_not_run_file(output: str | os.PathLike[str]) -> None:
    """Raise InputError if writing `output` would replace one of a run's RUN_FILES."""
    output_path = Path(output).expanduser()
    for path in (output_path, output_path.resolve()):
        if path.name.lower() in RUN_FILES and (path.parent / RECORD_FILE).exists():
            raise InputError(f"{output} belongs to the run in {path.parent}. Choose another name.")


class RunRecord(BaseModel):
    """The content of run.json. `to_json` and `from_json` define its keys."""

    model_config = ConfigDict(revalidate_instances="always")  # type-checks `inputs` too

    model_name: str
    settings: dict[str, Any]
    validation_video_ids: list[str]
    data_digest: str
    inputs: ModelInputs
    # By set id and stored video id. Empty in runs of releases that did not record them.
    entry_digests: dict[str, dict[str, str]] = {}
    training_sentences: list[str] = []  # distinct; also empty in those runs
    init_from: str | None = None  # the run of the initial weights, relative to this one
    initial_experiment_digest: str = ""  # of that run
    early_stopping: int | None = None  # epochs without improvement that end the run
    # These describe the call that trained the latest epoch, and never prevent resuming.
    command: str | None = None
    preset: str | None = None
    version: str | None = None
    experiment_digest: str = ""  # equal for runs that differ only in their seed

    def is_finished(self, history: Sequence[EpochMetrics]) -> bool:
        if history and self.early_stopping:
            best_epoch = select_best_epoch(history, self.settings["select_by"])["epoch"]
            if len(history) - best_epoch >= self.early_stopping:
                return True
        return len(history) >= self.settings["epochs"]

    def to_json(self) -> dict[str, Any]:
        inputs = self.inputs
        return {
            "format": FORMAT_VERSION,
            "model": self.model_name,
            **{key: getattr(self, key) for key in (*PROVENANCE_KEYS, *OPTION_KEYS)},
            "settings": self.settings,
            "validation_videos": self.validation_video_ids,
            "data_digest": self.data_digest,
            "inputs": {
                "video_sets": {
                    role: list(map(to_attributes, group))
                    for role, group in inputs.video_sets.items()
                },
                "text_sets": {role: to_attributes(item) for role, item in inputs.text_sets.items()},
                "widths": inputs.widths,
                "vocabulary": inputs.vocabulary,
            },
            "entry_digests": self.entry_digests,
            "training_sentences": self.training_sentences,
        }

    @classmethod
    def from_json(cls, document: Any) -> Self:
        """Parse `document`, ignoring unknown keys. Raises ValueError if it is malformed."""

        def decode_set(item: dict[str, Any]) -> FeatureSet:
            if feature_set := from_attributes(FeatureSet, item):
                return feature_set
            raise ValueError("a feature set lacks its name or kind")

        try:
            if (version := document.get("format", FORMAT_VERSION)) != FORMAT_VERSION:
                raise ValueError(f"format is {version!r}, not {FORMAT_VERSION}")
            inputs = document["inputs"]
            video_sets, text_sets = inputs["video_sets"].items(), inputs["text_sets"].items()
            return cls(
                model_name=document["model"],
                settings=document["settings"],
                validation_video_ids=document["validation_videos"],
                data_digest=document["data_digest"],
                entry_digests=document.get("entry_digests", {}),
                training_sentences=document.get("training_sentences", []),
                **{k: document[k] for k in (*PROVENANCE_KEYS, *OPTION_KEYS) if k in document},
                inputs=ModelInputs(
                    video_sets={role: list(map(decode_set, group)) for role, group in video_sets},
                    text_sets={role: decode_set(item) for role, item in text_sets},
                    widths=inputs["widths"],
                    vocabulary=inputs.get("vocabulary", []),
                ),
            )
        except KeyError as error:
            raise ValueError(f"the key {error} is missing") from error
        except (AttributeError, TypeError) as error:
            raise ValueError(f"it has the wrong structure ({error})") from error
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"]) from error

    def list_differences(self, new: "RunRecord") -> list[str]:
        """List the differences that prevent resuming this run as `new`. `epochs` may differ."""
        if self.model_name != new.model_name:
            return [f"the model is {self.model_name}, not {new.model_name}"]
        differences = [
            f"{key} is {value}, not {new.settings[key]}"
            for key, value in self.settings.items()
            if key != "epochs" and value != new.settings.get(key, value)
        ]
        if str(self.inputs) != str(new.inputs):
            differences.append(f"the features are {self.inputs}, not {new.inputs}")
        if self.init_from != new.init_from:
            differences.append(
                f"--init-from, relative to the run, is {self.init_from}, not {new.init_from}"
            )
        if bool(self.validation_video_ids) != bool(new.validation_video_ids):
            differences.append("--no-validation differs")
        elif self.data_digest != new.data_digest:
            differences.append("the annotations differ, or the videos that have features do")
        for set_id, digests in new.entry_digests.items():
            stored = self.entry_digests.get(set_id, {})
            if changed := [
                key for key, value in digests.items() if stored.get(key, value) != value
            ]:
                differences.append(
                    f"the rows of {set_id} have been replaced for {format_ids(changed)}"
                )
        return differences


def _keep_unknown_keys(new: Any, stored: Any) -> Any:
    """Return the JSON value `new`, plus the object keys at any depth that only `stored` has."""
    if isinstance(new, dict) and isinstance(stored, dict):
        return stored | {key: _keep_unknown_keys(new[key], stored.get(key)) for key in new}
    if isinstance(new, list) and isinstance(stored, list):
        return [*map(_keep_unknown_keys, new, stored), *new[len(stored) :]]
    return new


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(path):
            raise InputError(f"A run needs a local directory, not the URL {path}.")
        self.path = Path(path).expanduser()
        self.files = LocalBackend(str(self.path.absolute()))

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the directory exclusively. It must be new, empty or a run directory."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            partial_files = set(self.path.glob(f"*{PARTIAL_SUFFIX}"))
            lock_files = {self.path / LOCK_FILE, self.path / MARKER_FILE}
            other_files = set(self.path.iterdir()) - partial_files - lock_files
            if other_files and not self.files.exists(RECORD_FILE):
                raise InputError(
                    f"{self.path} is neither empty nor a run directory. Use a new directory."
                )
            if other_files:
                self.read_record()  # other tools write a run.json too
            lock = acquire_lock(self.path)
        except OSError as error:
            raise InputError(f"Cannot write a run to {self.path}: {error.strerror}.") from error
        with lock:
            for name in RUN_FILES:
                for orphaned_file in self.path.glob(f"{name}.*{PARTIAL_SUFFIX}"):
                    orphaned_file.unlink()
            yield

    def read_record(self) -> RunRecord:
        text = self.files.get(RECORD_FILE)
        if text is None:
            raise InputError(
                f"{self.path} is not a run. Pass the --out directory of `vidground train`."
            )
        try:
            return RunRecord.from_json(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{self.path / RECORD_FILE} is damaged, or comes from another program or a later "
                f"vidground: {error}."
            ) from error

    def has_results(self) -> bool:
        return any(map(self.files.exists, RESULT_FILES))

    def initialize_run(self, record: RunRecord) -> None:
        """Write run.json. If the directory has results, `record` must describe the same run."""
        document = record.to_json()
        if self.has_results():
            self.validate_resumable(record)
            if record.is_finished(self.read_history()):
                document = {key: document[key] for key in document if key not in PROVENANCE_KEYS}
            document = _keep_unknown_keys(document, json.loads(self.files.get(RECORD_FILE) or b""))
            weights = self.load_best_weights()
            if not self.files.exists(BEST_CHECKPOINT):
                self.save_checkpoint(BEST_CHECKPOINT, weights)
        self.files.put(RECORD_FILE, json.dumps(document, indent=1).encode())

    def validate_resumable(self, record: RunRecord) -> None:
        if differences := self.read_record().list_differences(record):
            raise InputError(
                f"{self.path} holds another run: {'; '.join(differences)}. "
                "Repeat its command to resume it, or use a new directory."
            )
        history = self.read_history()
        completed_epochs, requested_epochs = len(history), record.settings["epochs"]
        if completed_epochs > requested_epochs:
            raise InputError(
                f"{self.path} has already run {completed_epochs} epochs. "
                f"Increase epochs={requested_epochs}, or use a new directory."
            )
        # With best.pt alone, the run was killed while saving its first epoch.
        if (
            not record.is_finished(history)
            and (completed_epochs or self.files.exists(CURVES_FILE))
            and not self.files.exists(LAST_CHECKPOINT)
        ):
            raise InputError(
                f"{self.path} has no {LAST_CHECKPOINT}, so it cannot resume to epoch "
                f"{requested_epochs}, and restarting would replace its results. "
                "Use a new directory."
            )

    def load_best_weights(self) -> dict[str, Any]:
        """Load best.pt or, if it is missing, the weights of a last.pt of the same epoch."""
        if self.files.exists(BEST_CHECKPOINT):
            return self.load_checkpoint(BEST_CHECKPOINT)
        last_state = (
            self.load_checkpoint(LAST_CHECKPOINT) if self.files.exists(LAST_CHECKPOINT) else {}
        )
        if not (history := last_state.get("history") or self.read_history()):
            raise InputError(
                f"{self.path} has not finished an epoch. Repeat its `vidground train` command."
            )
        best_epoch = select_best_epoch(history, self.read_record().settings["select_by"])
        if not last_state or best_epoch is not history[-1]:
            raise InputError(
                f"{self.path / BEST_CHECKPOINT} is missing, so the weights of the best epoch "
                f"({best_epoch['epoch']}) are lost. "
                "Restore the file, or train again in a new directory."
            )
        weights: dict[str, Any] = last_state["model"]
        return weights

    def read_history(self) -> list[EpochMetrics]:
        try:
            return [json.loads(line) for line in (self.files.get(METRICS_FILE) or b"").splitlines()]
        except ValueError as error:
            raise InputError(
                f"{self.path / METRICS_FILE} is damaged. Delete it to continue."
            ) from error

    def write_history(self, history: Sequence[EpochMetrics]) -> None:
        rows = _keep_unknown_keys(list(history), self.read_history())
        self.files.put(METRICS_FILE, "".join(json.dumps(row) + "\n" for row in rows).encode())

    def save_checkpoint(self, name: str, state: dict[str, Any]) -> None:
        """Stream `state` to disk: a serialized copy in memory would double the peak."""
        temporary_path = self.path / f"{name}.{os.getpid()}{PARTIAL_SUFFIX}"
        try:
            with temporary_path.open("wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(self.path / name)
        except (OSError, RuntimeError) as error:
            # After a failed write, torch raises a RuntimeError as it closes the archive.
            cause = error if isinstance(error, OSError) else error.__context__
            if not isinstance(cause, OSError):
                raise
            raise StoreError(f"Cannot write {self.path / name}: {cause.strerror}.") from error
        finally:
            temporary_path.unlink(missing_ok=True)

    def load_checkpoint(self, name: str) -> dict[str, Any]:
        try:
            state: dict[str, Any] = torch.load(self.path / name, "cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"{self.path / name} is damaged or unreadable. Train again in a new directory."
            ) from error
        return state
