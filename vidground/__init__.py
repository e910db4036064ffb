"""Feature extraction, training and search for temporal video grounding.

Each name is imported when it is first used, so reading a store never loads torch.
"""

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

# Libraries read these as they are imported, so they are set first.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
if Path("/sys/kernel/mm/transparent_hugepage").exists():  # fewer page faults for large tensors
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

if TYPE_CHECKING:
    from vidground._core.errors import VidgroundError
    from vidground.extractors.base import TextEncoder, VideoEncoder
    from vidground.extractors.errors import EncoderError
    from vidground.extractors.registry import register_encoder
    from vidground.extractors.sampling import Resize, Window
    from vidground.grounding.comparison.results import Comparison
    from vidground.grounding.comparison.runner import compare
    from vidground.grounding.data.dataset import GroundingDataset
    from vidground.grounding.evaluation.evaluator import EvaluationReport, FixedSpanScores, evaluate
    from vidground.grounding.evaluation.metrics import Ranking
    from vidground.grounding.evaluation.prediction_files import Prediction
    from vidground.grounding.inference.grounder import Grounder, Run, load_run
    from vidground.grounding.inference.prediction import predict
    from vidground.grounding.models.batch import GroundingBatch, GroundingItem, collate_batch
    from vidground.grounding.models.custom import CustomModel, ModelSettings
    from vidground.grounding.search.chapters import segment, write_chapters
    from vidground.grounding.search.moments import Coverage, Moment, ScoreCurve, cut_clips
    from vidground.grounding.search.score_maps import ScoreMaps
    from vidground.grounding.search.searcher import Search, SearchedVideo
    from vidground.grounding.search.segmentation import Segment
    from vidground.grounding.training.runner import TrainingReport, train
    from vidground.grounding.training.sweep import SweepResult, sweep
    from vidground.pipeline.annotations import Annotations, Query, read_annotations
    from vidground.pipeline.errors import InputError, VideoError
    from vidground.pipeline.extraction.copying import CopyReport, copy_store
    from vidground.pipeline.extraction.dry_run import ExtractionEstimate
    from vidground.pipeline.extraction.runner import ExtractionReport, extract
    from vidground.pipeline.features.classification import TopClasses, top_classes
    from vidground.pipeline.features.exchange import ExportReport, export_features, import_features
    from vidground.pipeline.videos.frame_sampling import sample_frames
    from vidground.pipeline.videos.ids import match_ids
    from vidground.storage.errors import DamagedEntryError, NotStoredError, StoreError
    from vidground.storage.exchange.importer import ImportReport
    from vidground.storage.integrity import VerificationReport
    from vidground.storage.integrity import verify_store as verify
    from vidground.storage.records import Entry, FeatureSet, Rows, TextFeatures
    from vidground.storage.store import Store, open_store
    from vidground.storage.summary import FeatureSetStatus, StoreStatus
    from vidground.storage.summary import get_status as status

    __version__: str

__all__ = [
    "Annotations",
    "Comparison",
    "CopyReport",
    "Coverage",
    "CustomModel",
    "DamagedEntryError",
    "EncoderError",
    "Entry",
    "EvaluationReport",
    "ExportReport",
    "ExtractionEstimate",
    "ExtractionReport",
    "FeatureSet",
    "FeatureSetStatus",
    "FixedSpanScores",
    "Grounder",
    "GroundingBatch",
    "GroundingDataset",
    "GroundingItem",
    "ImportReport",
    "InputError",
    "ModelSettings",
    "Moment",
    "NotStoredError",
    "Prediction",
    "Query",
    "Ranking",
    "Resize",
    "Rows",
    "Run",
    "ScoreCurve",
    "ScoreMaps",
    "Search",
    "SearchedVideo",
    "Segment",
    "Store",
    "StoreError",
    "StoreStatus",
    "SweepResult",
    "TextEncoder",
    "TextFeatures",
    "TopClasses",
    "TrainingReport",
    "VerificationReport",
    "VideoEncoder",
    "VideoError",
    "VidgroundError",
    "Window",
    "collate_batch",
    "compare",
    "copy_store",
    "cut_clips",
    "evaluate",
    "export_features",
    "extract",
    "import_features",
    "load_run",
    "match_ids",
    "open_store",
    "predict",
    "read_annotations",
    "register_encoder",
    "sample_frames",
    "segment",
    "status",
    "sweep",
    "top_classes",
    "train",
    "verify",
    "write_chapters",
]

_EXPORT_MODULES = {
    "_core.errors": ["VidgroundError"],
    "extractors.base": ["TextEncoder", "VideoEncoder"],
    "extractors.errors": ["EncoderError"],
    "grounding.comparison.results": ["Comparison"],
    "grounding.comparison.runner": ["compare"],
    "extractors.registry": ["register_encoder"],
    "extractors.sampling": ["Resize", "Window"],
    "grounding.data.dataset": ["GroundingDataset"],
    "grounding.evaluation.evaluator": ["EvaluationReport", "FixedSpanScores", "evaluate"],
    "grounding.evaluation.metrics": ["Ranking"],
    "grounding.evaluation.prediction_files": ["Prediction"],
    "grounding.inference.grounder": ["Grounder", "Run", "load_run"],
    "grounding.inference.prediction": ["predict"],
    "grounding.models.batch": ["GroundingBatch", "GroundingItem", "collate_batch"],
    "grounding.models.custom": ["CustomModel", "ModelSettings"],
    "grounding.search.chapters": ["segment", "write_chapters"],
    "grounding.search.moments": ["Coverage", "Moment", "ScoreCurve", "cut_clips"],
    "grounding.search.segmentation": ["Segment"],
    "grounding.search.score_maps": ["ScoreMaps"],
    "grounding.search.searcher": ["Search", "SearchedVideo"],
    "grounding.training.runner": ["TrainingReport", "train"],
    "grounding.training.sweep": ["SweepResult", "sweep"],
    "pipeline.annotations": ["Annotations", "Query", "read_annotations"],
    "pipeline.errors": ["InputError", "VideoError"],
    "pipeline.extraction.copying": ["CopyReport", "copy_store"],
    "pipeline.extraction.dry_run": ["ExtractionEstimate"],
    "pipeline.extraction.runner": ["ExtractionReport", "extract"],
    "pipeline.features.classification": ["TopClasses", "top_classes"],
    "pipeline.features.exchange": ["ExportReport", "export_features", "import_features"],
    "pipeline.videos.frame_sampling": ["sample_frames"],
    "pipeline.videos.ids": ["match_ids"],
    "storage.errors": ["DamagedEntryError", "NotStoredError", "StoreError"],
    "storage.exchange.importer": ["ImportReport"],
    "storage.integrity": ["VerificationReport", "verify"],
    "storage.records": ["Entry", "FeatureSet", "Rows", "TextFeatures"],
    "storage.store": ["Store", "open_store"],
    "storage.summary": ["FeatureSetStatus", "StoreStatus", "status"],
}
_ALIASES = {"status": "get_status", "verify": "verify_store"}


def _load_export(name: str) -> object:
    if name == "__version__":
        return import_module("vidground._core.version").get_version()
    for module_name, names in _EXPORT_MODULES.items():
        if name in names:
            module = import_module(f"vidground.{module_name}")
            globals()[name] = getattr(module, _ALIASES.get(name, name))
            return globals()[name]
    raise AttributeError(f"module 'vidground' has no attribute {name!r}")


if not TYPE_CHECKING:  # so that type checkers report a misspelled name
    __getattr__ = _load_export


def __dir__() -> list[str]:
    return sorted(__all__)
