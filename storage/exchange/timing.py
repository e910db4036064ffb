"""The times of imported rows: validation of the stride, and alignment to the store's rows."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vidground.storage.errors import InvalidFeaturesError, StoreError
from vidground.storage.exchange.readers import SourceArray
from vidground.storage.records import TIME_TOLERANCE_SECONDS, get_row_count

_MIN_STRIDE_SECONDS, _MAX_STRIDE_SECONDS = TIME_TOLERANCE_SECONDS, 86_400
_MEDIAN_RATIO_RANGE = (0.8, 1.25)
# Extractors drop or pad their last windows, and annotated durations are rounded. The largest of
# these tolerances applies. 25 fps in place of 30 is an error of 17%.
_TOLERANCE_ROWS, _TOLERANCE_SECONDS, _TOLERANCE_FRACTION = 3, 1.0, 0.05
_FRAME_RATE_TOLERANCE = 0.01  # accepts 29.97 for 30
_SPREAD_HINT = "omit it to spread each video's rows evenly over its duration in --annotations"


@dataclass(frozen=True)
class Timing:
    """The stored rows of one video. `row_count` differs from the source's only with a window."""

    row_count: int
    stride_seconds: float
    duration_seconds: float
    duration_known: bool = True


@dataclass(frozen=True)
class SourceTimeline:
    """What is stated about a source's rows. Window i starts at i * `stride_seconds`."""

    stride_seconds: float | None
    window_seconds: float | None
    durations_seconds: Mapping[str, float]
    frame_rate: float | None  # the most common one among the arrays that record theirs

    def resolve_timing(self, video_id: str, array: SourceArray) -> Timing:
        """Return the video's timing. Raises InvalidFeaturesError if its rows contradict it."""
        exported, duration = array.exported, self.durations_seconds.get(video_id)
        stride = self.stride_seconds or (exported.stride_seconds if exported else None)
        if exported and exported.row_count == array.row_count:
            timing = Timing(array.row_count, exported.stride_seconds, exported.duration_seconds)
        elif stride:
            timing = self._resolve_strided_timing(array, stride, duration)
        elif duration:
            timing = Timing(array.row_count, duration / array.row_count, duration)
        else:
            raise InvalidFeaturesError(
                f"{array.location} has no annotated duration. Pass --stride."
            )
        if not _MIN_STRIDE_SECONDS <= timing.stride_seconds <= _MAX_STRIDE_SECONDS:
            raise InvalidFeaturesError(
                f"The rows of {array.location} would be {timing.stride_seconds:g} s apart. "
                "Correct the video's duration."
            )
        return timing

    def align_rows(self, values: NDArray[Any], timing: Timing) -> NDArray[Any]:
        """Interpolate (T, D) windows linearly at the stored rows' centers, holding both ends."""
        if self.window_seconds is None:
            return values
        offset_rows = round((self.window_seconds / timing.stride_seconds - 1) / 2, 3)
        positions = np.clip(np.arange(timing.row_count) - offset_rows, 0, len(values) - 1)
        lower, upper = np.floor(positions).astype(int), np.ceil(positions).astype(int)
        weights = (positions - lower)[:, None]
        return values[lower] * (1 - weights) + values[upper] * weights

    def get_covered_seconds(self, row_count: int, stride_seconds: float) -> float:
        return (row_count - 1) * stride_seconds + max(self.window_seconds or 0, stride_seconds)

    def _resolve_strided_timing(
        self, array: SourceArray, stride: float, duration: float | None
    ) -> Timing:
        if (
            array.frame_rate
            and self.frame_rate
            and not math.isclose(array.frame_rate, self.frame_rate, rel_tol=_FRAME_RATE_TOLERANCE)
        ):
            raise InvalidFeaturesError(
                f"{array.location} was extracted at {array.frame_rate:.4g} fps and most others at "
                f"{self.frame_rate:.4g} fps, so one --stride cannot fit both: {_SPREAD_HINT}."
            )
        covered = self.get_covered_seconds(array.row_count, stride)
        row_count = get_row_count(covered, stride) if self.window_seconds else array.row_count
        if duration is not None:
            tolerance = max(
                _TOLERANCE_ROWS * stride, _TOLERANCE_SECONDS, _TOLERANCE_FRACTION * duration
            )
            if abs(covered - duration) > tolerance:
                raise InvalidFeaturesError(
                    f"The {array.row_count} rows of {array.location} cover {covered:.1f} s at a "
                    f"stride of {stride:g} s, but the annotated duration is {duration:g} s. If "
                    f"windows overlap, pass --window. If --stride varies, {_SPREAD_HINT}."
                )
            if get_row_count(duration, stride) == row_count:
                return Timing(row_count, stride, duration)
        # The extractor dropped or padded a last clip. Every row is kept, and keeps its full span.
        return Timing(row_count, stride, covered, duration_known=False)


def create_timeline(
    arrays: Mapping[str, SourceArray],
    stride_seconds: float | None,
    window_seconds: float | None,
    durations_seconds: Mapping[str, float],
) -> SourceTimeline:
    """Return the timeline. Raises StoreError if the options contradict the source as a whole."""
    exported_strides = [
        array.exported.stride_seconds for array in arrays.values() if array.exported
    ]
    annotated_ids = [video_id for video_id in arrays if video_id in durations_seconds]
    for option, seconds in {"--stride": stride_seconds, "--window": window_seconds}.items():
        if seconds is not None and not _MIN_STRIDE_SECONDS <= seconds <= _MAX_STRIDE_SECONDS:
            raise StoreError(
                f"{option} must be a positive number of seconds, from {_MIN_STRIDE_SECONDS} to "
                f"{_MAX_STRIDE_SECONDS}, not {seconds}."
            )
    if window_seconds and exported_strides:
        raise StoreError("The rows of a vidground export are aligned already. Omit --window.")
    if window_seconds and not stride_seconds:
        raise StoreError("--window needs --stride, the time from one window's start to the next.")
    frame_rates = [round(array.frame_rate, 3) for array in arrays.values() if array.frame_rate]
    timeline = SourceTimeline(
        stride_seconds,
        None if window_seconds == stride_seconds else window_seconds,
        durations_seconds,
        statistics.mode(frame_rates) if frame_rates else None,
    )
    if stride_seconds is None:
        if not (exported_strides or annotated_ids):
            raise StoreError(
                "These files do not specify their stride. Pass --stride in seconds, "
                "or --annotations with durations to spread each video's rows evenly over it."
            )
        return timeline
    for exported_stride in exported_strides:
        if not math.isclose(exported_stride, stride_seconds):
            raise StoreError(
                f"These features were exported with a stride of {exported_stride:g} s, not "
                f"{stride_seconds:g} s. Omit --stride."
            )
    if annotated_ids and not exported_strides:
        median_ratio = statistics.median(
            timeline.get_covered_seconds(arrays[video_id].row_count, stride_seconds)
            / durations_seconds[video_id]
            for video_id in annotated_ids
        )
        if not _MEDIAN_RATIO_RANGE[0] <= median_ratio <= _MEDIAN_RATIO_RANGE[1]:
            raise StoreError(
                "By the annotated durations the rows are about "
                f"{stride_seconds / median_ratio:.3g} s apart, not {stride_seconds:g} s. "
                f"Correct --stride, or {_SPREAD_HINT}."
            )
    return timeline
