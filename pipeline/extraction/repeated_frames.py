"""Detection of videos that are slower than an encoder that requires distinct frames."""

import threading
from collections import Counter
from collections.abc import Mapping

import numpy as np

from vidground.extractors.base import Encoder, VideoEncoder
from vidground.pipeline.decoding.timeline import FrameTimes, assign_samples
from vidground.storage.records import FeatureSet

MIN_REPORTED_FRACTION = 0.01  # of the samples; a few dropped frames stay below it


class RepeatedFrameCounter:
    """Counts the samples of one video that fall on the same frame as the previous sample."""

    def __init__(self, encoders: Mapping[FeatureSet, Encoder]) -> None:
        self._windows = {
            feature_set: encoder.get_window()
            for feature_set, encoder in encoders.items()
            if isinstance(encoder, VideoEncoder) and encoder.requires_distinct_frames
        }
        self._sample_counts, self._repeat_counts = Counter[FeatureSet](), Counter[FeatureSet]()
        self._lock = threading.Lock()

    def add_frames(self, times: FrameTimes) -> None:
        """The first and last frames are held beyond the video's ends, so they are not counted."""
        if not self._windows:
            return
        is_held = ~np.isfinite(times.starts_seconds)
        is_held[-1] |= times.includes_last
        for feature_set, window in self._windows.items():
            for samples in assign_samples(window, times):
                indices = [index for index in samples.frame_indices if not is_held[index]]
                with self._lock:
                    self._sample_counts[feature_set] += len(indices)
                    self._repeat_counts[feature_set] += len(indices) - len(set(indices))

    def list_warnings(self) -> list[str]:
        warnings = []
        for feature_set, window in self._windows.items():
            fraction = self._repeat_counts[feature_set] / max(self._sample_counts[feature_set], 1)
            if fraction >= MIN_REPORTED_FRACTION:
                warnings.append(
                    f"{fraction:.0%} of the frames that {feature_set.id} samples at "
                    f"fps={window.fps:g} are repeats, which have no motion. Set fps to at most "
                    f"the video's frame rate, about {window.fps * (1 - fraction):.0f}."
                )
        return warnings
