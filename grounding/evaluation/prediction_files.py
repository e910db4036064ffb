"""Prediction files, in Moment-DETR's format and those of the YouMakeup, Ego4D and TVR scorers."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vidground.grounding.evaluation.outputs import MAX_FILE_BYTES, OutputType
from vidground.pipeline.annotations import parse_time
from vidground.pipeline.annotations.dataset_records import format_ego4d_query_id
from vidground.pipeline.annotations.json_stream import encode_query_id, iter_json_values
from vidground.pipeline.errors import InputError
from vidground.storage.backends.base import PathLike

WINDOWS_KEY = "pred_relevant_windows"
_WRITTEN_KEYS = ["qid", "query", "vid", WINDOWS_KEY]


@dataclass(frozen=True)
class Prediction:
    """One query's spans, best first. It has none if its video had no features.

    The challenge's files give only the id and one span.
    """

    query_id: str
    spans_seconds: tuple[tuple[float, float], ...]
    scores: tuple[float, ...] = ()
    video_id: str | None = None
    sentence: str | None = None


PredictionsLike = PathLike | Sequence[Prediction | Mapping[str, object]] | Mapping[str, object]


def _is_prediction_file(data: bytes) -> bool:
    """Other tools' predictions have other keys, such as Moment-DETR's saliency scores."""
    records = _parse_json_records(data.decode("utf-8-sig"))
    return all(isinstance(record, dict) and list(record) == _WRITTEN_KEYS for record in records)


def _is_submission_file(data: bytes) -> bool:
    results = json.loads(data)
    return isinstance(results, dict) and all(
        re.fullmatch(r'\["\d+:\d\d:\d\d", "\d+:\d\d:\d\d"\]', json.dumps(span))
        for span in results.values()
    )


PREDICTION_OUTPUT = OutputType("vidground predict --out", _is_prediction_file)
SUBMISSION_OUTPUT = OutputType("vidground predict --submission", _is_submission_file)


def write_predictions(predictions: Sequence[Prediction], path: PathLike) -> None:
    """Write a JSON array, or JSON Lines if `path` ends in .jsonl."""
    lines = [
        json.dumps(
            {
                # Moment-DETR's scorer compares these with its annotations' integers.
                "qid": encode_query_id(p.query_id),
                "query": p.sentence,
                "vid": p.video_id,
                WINDOWS_KEY: [
                    [*span, score] for span, score in zip(p.spans_seconds, p.scores, strict=True)
                ],
            }
        )
        for p in predictions
    ]
    is_json_lines = Path(path).suffix == ".jsonl"
    text = "\n".join(lines) if is_json_lines else "[\n" + ",\n".join(lines) + "\n]"
    PREDICTION_OUTPUT.write_file(path, f"{text}\n".encode())


def write_submission(predictions: Sequence[Prediction], path: PathLike) -> None:
    """Write the challenge's results.json, which needs integer seconds and a span per query."""

    def format_timestamp(seconds: int) -> str:
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"

    results = {}
    for prediction in predictions:
        start, end = map(round, next(iter(prediction.spans_seconds), (0, 0)))
        results[prediction.query_id] = [format_timestamp(start), format_timestamp(end)]
    SUBMISSION_OUTPUT.write_file(path, f"{json.dumps(results)}\n".encode())


def load_predictions(source: PredictionsLike) -> list[Prediction]:
    """Return the predictions in a file, its parsed JSON, or the result of `predict`."""
    if isinstance(source, str | os.PathLike):
        return read_predictions(source)
    return parse_prediction_records([source] if isinstance(source, Mapping) else source)


def read_predictions(path: PathLike) -> list[Prediction]:
    path = Path(path).expanduser()
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError("it is over 1 GiB. Check the path.")
        text = path.read_text(encoding="utf-8-sig")
        predictions = parse_prediction_records(_parse_json_records(text))
    except OSError as error:
        raise InputError(f"Cannot read the predictions {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except InputError as error:
        raise InputError(f"Cannot use the predictions {path}: {error}") from None
    return predictions


def _parse_json_records(text: str) -> list[Any]:
    records: list[Any] = []
    for _, value in iter_json_values(text):  # one JSON value, or one on each line
        records += value if isinstance(value, list) else [value]
    return records


def parse_prediction_records(records: Sequence[Any]) -> list[Prediction]:
    """Parse Moment-DETR's records, or the single object of a challenge submission."""
    match records:
        case [{"results": [{"predicted_times": _}, *_] as results}]:
            records = list(map(_convert_ego4d_result, results))
        case [{"SVMR": list(results), "video2idx": dict(video_indices)}]:
            video_ids = {str(index): video_id for video_id, index in video_indices.items()}
            records = [_convert_tvr_result(result, video_ids) for result in results]
    single_record = (
        records[0] if len(records) == 1 and isinstance(records[0], Mapping) else {WINDOWS_KEY: []}
    )
    if WINDOWS_KEY not in single_record and all(
        isinstance(span, list | tuple) for span in single_record.values()
    ):
        predictions = [
            Prediction(_parse_id(key), (_parse_span(key, span),))
            for key, span in single_record.items()
        ]
    else:
        predictions = [r if isinstance(r, Prediction) else _parse_record(r) for r in records]
    if not predictions:
        raise InputError("no prediction was given.")
    seen_ids = set()
    for prediction in predictions:
        if prediction.query_id in seen_ids:
            raise InputError(f"query {prediction.query_id!r} is predicted twice. Keep one.")
        seen_ids.add(prediction.query_id)
    return predictions


def _convert_ego4d_result(result: Any) -> dict[str, Any]:
    match result:
        case {"annotation_uid": uid, "query_idx": index, "predicted_times": list(windows)}:
            query_id = format_ego4d_query_id(uid, index)
            return {"qid": query_id, "vid": result.get("clip_uid"), WINDOWS_KEY: windows}
    raise InputError(
        f"{result!r:.80} is not an Ego4D result, which has annotation_uid, query_idx and "
        "predicted_times."
    )


def _convert_tvr_result(result: Any, video_ids: Mapping[str, str]) -> dict[str, Any]:
    """Convert a single-video result, whose rows are [video index, start, end, score]."""
    match result:
        case {"desc_id": query_id, "predictions": list(rows)} if all(
            isinstance(row, list) and row[:1] == rows[0][:1] != [] for row in rows
        ):
            video_id = video_ids.get(str(rows[0][0])) if rows else None
            return {"qid": query_id, "vid": video_id, WINDOWS_KEY: [row[1:] for row in rows]}
    raise InputError(
        f"{result!r:.80} is not an SVMR result, which has a desc_id and predictions in one video."
    )


def _parse_record(record: Any) -> Prediction:
    if not (
        isinstance(record, Mapping)
        and "qid" in record
        and isinstance(record.get(WINDOWS_KEY), list)
    ):
        raise InputError(
            f"{record!r:.80} is not a prediction, which has a qid and {WINDOWS_KEY}. "
            "Pass the output of `vidground predict`, Moment-DETR's, or a challenge submission, "
            "and the annotations after it."
        )
    query_id, windows = _parse_id(record["qid"]), record[WINDOWS_KEY]
    spans = tuple(_parse_span(query_id, window) for window in windows)
    scores = tuple(
        w[2] if len(w) > 2 and isinstance(w[2], int | float) else math.nan for w in windows
    )
    video_id, sentence = (record.get(key) and str(record[key]).strip() for key in ("vid", "query"))
    return Prediction(query_id, spans, scores, video_id, sentence)


def _parse_id(value: Any) -> str:
    """12.0 is "12" in parsed JSON too, as `iter_json_values` reads it from a file."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _parse_span(query_id: str, window: Any) -> tuple[float, float]:
    if not isinstance(window, list | tuple) or len(window) not in (2, 3):
        raise InputError(f"query {query_id!r} has {window!r:.80} instead of [start, end].")
    try:
        start, end = (
            time if isinstance(time, float) and math.isfinite(time) else parse_time(time)
            for time in window[:2]
        )
    except InputError as error:
        raise InputError(f"query {query_id!r}: {error}") from None
    return start, end
