"""The JSON schemas of results, for the command line and the viewer.

The keys are a public interface. They are spelled out so that renaming a field cannot change them.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vidground.extractors.base import Encoder
    from vidground.grounding.evaluation.prediction_files import Prediction
    from vidground.grounding.search.moments import Moment
    from vidground.grounding.search.segmentation import Segment
    from vidground.grounding.training.runner import TrainingReport
    from vidground.pipeline.annotations import Annotations
    from vidground.pipeline.extraction.copying import CopyReport
    from vidground.pipeline.extraction.dry_run import ExtractionEstimate
    from vidground.pipeline.extraction.runner import ExtractionReport
    from vidground.pipeline.features.classification import TopClasses
    from vidground.pipeline.features.exchange import ExportReport
    from vidground.storage.exchange.importer import ImportReport
    from vidground.storage.integrity import VerificationReport
    from vidground.storage.records import Entry, FeatureSet
    from vidground.storage.summary import FeatureSetStatus, StoreStatus

type Json = dict[str, Any]


def serialize_feature_set(feature_set: "FeatureSet") -> Json:
    return {
        "id": feature_set.id,
        "name": feature_set.name,
        "kind": feature_set.kind,
        "revision": feature_set.revision,
        "settings": feature_set.settings,
        "weights_digest": feature_set.weights_digest,
        "dtype": feature_set.dtype,
        "stride_seconds": feature_set.stride_seconds,
        "untrained": feature_set.untrained,
        "weights": feature_set.weights,
        "details": feature_set.details,
    }


def serialize_entry(entry: "Entry") -> Json:
    return {
        "rows": entry.rows,
        "width": entry.width,
        "duration_seconds": entry.duration_seconds,
        "stride_seconds": entry.stride_seconds,
        "provenance": entry.provenance,
    }


def serialize_feature_set_status(status: "FeatureSetStatus") -> Json:
    return serialize_feature_set(status.feature_set) | {
        "videos": status.video_count,
        "rows": status.row_count,
        "video_seconds": status.video_seconds,
        "sentences": status.sentence_count,
        "lacking": status.missing_video_count,
        "lacking_videos": status.missing_video_ids,
        "decoders": status.decoders,
    }


def serialize_store_status(status: "StoreStatus", location: str) -> Json:
    return {
        "store": location,
        "feature_sets": [
            serialize_feature_set_status(set_status) for set_status in status.feature_sets
        ],
        "failures": [
            {
                "video_id": record.video_id,
                "path": record.path,
                "cause": record.failure,
                "sets": record.failed_sets,
            }
            for record in status.failures
        ],
        "damage": status.damage_messages,
    }


def serialize_verification_report(report: "VerificationReport") -> Json:
    return {
        "checked": report.checked_count,
        "damaged": report.damaged,
        "litter": report.orphaned_files,
        "repaired": report.repaired,
        "foreign": report.foreign_paths,
    }


def serialize_extraction_report(report: "ExtractionReport") -> Json:
    return {
        "store": report.store,
        "feature_sets": [serialize_feature_set(feature_set) for feature_set in report.feature_sets],
        "skipped": report.skipped,
        "missing": report.missing,
        "extracted": report.extracted,
        "failed": report.failed,
        "sentences": report.sentences,
        "video_seconds": report.video_seconds,
        "elapsed_seconds": report.elapsed_seconds,
        "stopped": report.stopped,
        "duration_mismatches": report.duration_mismatches,
        "warnings": report.warnings,
        "truncated_sentences": report.truncated_sentences,
        "skipped_sets": report.skipped_sets,
    }


def serialize_estimate(estimate: "ExtractionEstimate") -> Json:
    return {
        "videos": estimate.videos,
        "hours": estimate.hours,
        "videos_done": estimate.videos_done,
        "videos_left": estimate.videos_left,
        "hours_left": estimate.hours_left,
        "sentences_left": estimate.sentences_left,
        "disk_bytes": estimate.disk_bytes,
        "files": estimate.files,
        "missing": estimate.missing,
        "unreadable": estimate.unreadable,
        "weights_to_download": estimate.weights_to_download,
        "collisions": estimate.collisions,
        "skipped_sets": estimate.skipped_sets,
        "warnings": estimate.warnings,
    }


def serialize_import_report(report: "ImportReport") -> Json:
    return {
        "feature_set": report.feature_set.id,
        "imported": report.imported,
        "unchanged": report.unchanged,
        "failed": report.failed,
        "missing": report.missing,
    }


def serialize_copy_report(report: "CopyReport") -> Json:
    return {
        "store": report.store,
        "feature_sets": [feature_set.id for feature_set in report.feature_sets],
        "copied": report.copied,
        "unchanged": report.unchanged,
        "failed": report.failed,
        "missing": report.missing,
        "sentences": report.sentences,
        "colliding_sentences": report.colliding_sentences,
        "damage": report.damage_messages,
        "stopped": report.stopped,
    }


def serialize_export_report(report: "ExportReport") -> Json:
    return {
        "out": str(report.out),
        "feature_set": report.feature_set.id,
        "videos": report.videos,
        "missing": report.missing,
        "text_set": report.text_set.id if report.text_set else None,
        "queries": report.queries,
        "lighthouse_settings": report.lighthouse_settings,
    }


def serialize_annotations(annotations: "Annotations") -> Json:
    queries = annotations.queries
    ids_with_duration = {query.video_id for query in queries if query.duration_seconds}
    return {
        "files": [{"path": str(file.path), "format": file.format} for file in annotations.files],
        "videos": len(annotations.video_ids),
        "queries": len(queries),
        "unlabelled_queries": sum(not query.spans_seconds for query in queries),
        "spans": sum(len(query.spans_seconds) for query in queries),
        "videos_without_duration": len(annotations.video_ids) - len(ids_with_duration),
        "fault_counts": annotations.issue_counts,
        "faults": [
            {
                "kind": issue.kind,
                "path": str(issue.path),
                "place": issue.location,
                "video_id": issue.video_id,
                "detail": issue.detail,
            }
            for issue in annotations.issues
        ],
    }


def serialize_encoder_class(encoder_class: "type[Encoder]") -> Json:
    source = encoder_class.default_weights if hasattr(encoder_class, "default_weights") else None
    return {
        "name": encoder_class.name,
        "kind": encoder_class.kind,
        "summary": encoder_class.summary,
        "weights": source.origin if source else "those of the model that you name",
        "licence": source.license if source else "the model's own",
        "settings": {
            name: {
                "default": "(required)" if field.is_required() else field.default,
                "meaning": field.description or "",
            }
            for name, field in encoder_class.model_fields.items()
        },
    }


def serialize_top_classes(result: "TopClasses", video_id: str) -> Json:
    columns = result.spans_seconds.tolist(), result.labels, result.probabilities.tolist()
    return {
        "video_id": video_id,
        "feature_set": result.feature_set.id,
        "untrained": result.feature_set.untrained,
        "rows": [
            {"span_seconds": span, "labels": labels, "probabilities": probabilities}
            for span, labels, probabilities in zip(*columns, strict=True)
        ],
    }


def serialize_training_report(report: "TrainingReport") -> Json:
    return {
        "run": str(report.run),
        "model": report.model,
        "epochs": report.epochs,
        "best_epoch": report.best_epoch,
        "scores": report.scores,
        "queries": report.queries,
        "fixed_span": report.fixed_span,
        "missing_videos": report.missing_videos,
        "peak_memory_gigabytes": report.peak_memory_gigabytes,
        "queries_dropped": report.dropped_query_count,
    }


def serialize_prediction_summary(predictions: "Sequence[Prediction]", output_path: Path) -> Json:
    # A blank sentence has no spans, but its video is not missing.
    missing_ids = [p.video_id for p in predictions if p.sentence and not p.spans_seconds]
    return {
        "out": str(output_path),
        "queries": len(predictions),
        "missing_videos": list(dict.fromkeys(missing_ids)),
        "queries_without_sentence": sum(not p.sentence for p in predictions),
    }


def serialize_segment(segment: "Segment") -> Json:
    return {
        "label": segment.label,
        "start_seconds": segment.start_seconds,
        "end_seconds": segment.end_seconds,
        "score": segment.score,
    }


def serialize_segments(video: str, segments: "Sequence[Segment]") -> Json:
    return {"video": video, "segments": list(map(serialize_segment, segments))}


def serialize_moment(moment: "Moment") -> Json:
    return {
        "video_id": moment.video_id,
        "start_seconds": moment.start_seconds,
        "end_seconds": moment.end_seconds,
        "score": moment.score,
        "path": moment.path,
        "matched": list(moment.matched),
        "quote": moment.quote,
    }


def serialize_search_results(
    sentence: str, moments: "Sequence[Moment]", clip_paths: Sequence[str | None] | None
) -> Json:
    """`clip_paths` is None without --clips, and has None for a clip that could not be cut."""
    results = list(map(serialize_moment, moments))
    if clip_paths is not None:
        results = [item | {"clip": path} for item, path in zip(results, clip_paths, strict=True)]
    return {"sentence": sentence, "results": results}
