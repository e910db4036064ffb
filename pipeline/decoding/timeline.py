"""The time rule: which frames make each row. docs/extraction.md states it."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vidground.extractors.sampling import Window
from vidground.storage.records import TIME_TOLERANCE_SECONDS, get_row_count

# A frame takes every sample time that it starts by, within the tolerance and rounding error.
SAMPLE_LEAD_SECONDS = TIME_TOLERANCE_SECONDS + 1e-9
_SCHEDULE_BLOCK_SECONDS = 16


def count_windows(window: Window, duration_seconds: float) -> int:
    return math.ceil(get_row_count(duration_seconds, window.stride_seconds) / window.row_count)


def get_sample_times(window: Window, index: int | NDArray[np.int64]) -> NDArray[np.float64]:
    """The times of window `index`'s frames. A column of indices gives one row each."""
    center_seconds = (index + 0.5) * window.row_count * window.stride_seconds
    return (
        center_seconds + (np.arange(window.frame_count) + 0.5 - window.frame_count / 2) / window.fps
    )


def _get_candidate_windows(window: Window, start_seconds: float, end_seconds: float) -> range:
    """A superset of the windows that have a sample time in this interval."""
    period_seconds = window.row_count * window.stride_seconds
    margin_seconds = window.frame_count / window.fps / 2 + SAMPLE_LEAD_SECONDS
    first = math.floor(max((start_seconds - margin_seconds) / period_seconds - 0.5, 0))
    return range(first, math.ceil((end_seconds + margin_seconds) / period_seconds + 0.5))


class SampleSchedule:
    """Tells whether any of `windows` samples a frame. Frames must be queried in display order."""

    def __init__(self, windows: Iterable[Window]) -> None:
        self._windows = set(windows)
        self._times: list[float] = []
        self._block_end_seconds = -math.inf

    def is_required(self, start_seconds: float, end_seconds: float, is_last: bool) -> bool:
        if is_last or end_seconds - start_seconds > _SCHEDULE_BLOCK_SECONDS:
            return True  # the last frame is held; a longer one costs nothing if it goes unused
        if end_seconds > self._block_end_seconds:
            self._load_block(start_seconds)
        first = bisect_left(self._times, start_seconds - SAMPLE_LEAD_SECONDS)
        return first < len(self._times) and self._times[first] < end_seconds - SAMPLE_LEAD_SECONDS

    def _load_block(self, start_seconds: float) -> None:
        self._block_end_seconds = start_seconds + _SCHEDULE_BLOCK_SECONDS
        times: list[float] = []
        for window in self._windows:
            indices = _get_candidate_windows(window, start_seconds, self._block_end_seconds)
            times += get_sample_times(window, np.array(indices)[:, None]).ravel().tolist()
        self._times = sorted(times)


@dataclass(frozen=True)
class FrameTimes:
    """The display intervals of some frames, in order. `DecodedFrame` describes the fields."""

    starts_seconds: NDArray[np.float64]
    ends_seconds: NDArray[np.float64]
    includes_last: bool


@dataclass(frozen=True)
class WindowSamples:
    """Frame `frame_indices[k]` of a batch goes to position `positions[k]` of a window."""

    window_index: int
    positions: list[int]
    frame_indices: list[int]


def assign_samples(window: Window, times: FrameTimes) -> list[WindowSamples]:
    """Every sample of `window` that falls on one of these frames."""
    indices = _get_candidate_windows(window, times.starts_seconds[0], times.ends_seconds[-1])
    starts, ends = (t - SAMPLE_LEAD_SECONDS for t in (times.starts_seconds, times.ends_seconds))
    if times.includes_last:
        indices = range(indices.start, count_windows(window, times.ends_seconds[-1]))
        ends[-1] = math.inf
    sample_times = get_sample_times(window, np.array(indices, dtype=np.int64)[:, None])
    frame_indices = ends.searchsorted(sample_times, side="right")
    is_covered = sample_times >= np.append(starts, math.inf)[frame_indices]
    return [
        WindowSamples(
            indices[row],
            is_covered[row].nonzero()[0].tolist(),
            frame_indices[row, is_covered[row]].tolist(),
        )
        for row in is_covered.any(1).nonzero()[0]
    ]


class WindowAssembler[Frame]:
    """Collects one encoder's windows from batches of frames, which may arrive in any order.

    It holds only incomplete windows. A window that completes always belongs to a row, so the
    duration is not needed in advance.
    """

    def __init__(self, window: Window) -> None:
        self._frame_count = window.frame_count
        self._incomplete: dict[int, dict[int, Frame]] = {}

    def add_samples(
        self, assignments: Iterable[WindowSamples], frames: Sequence[Frame] | dict[int, Frame]
    ) -> Iterator[tuple[int, list[Frame]]]:
        """Yields the index and frames of each window that is now complete."""
        for samples in assignments:
            by_position = self._incomplete.setdefault(samples.window_index, {})
            for position, index in zip(samples.positions, samples.frame_indices, strict=True):
                by_position[position] = frames[index]
            if len(by_position) == self._frame_count:
                del self._incomplete[samples.window_index]
                yield samples.window_index, [by_position[p] for p in range(self._frame_count)]
