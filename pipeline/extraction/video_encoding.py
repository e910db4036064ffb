"""One video's path from batches of decoded frames to each feature set's rows."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial

import numpy as np
import torch

from vidground.extractors.base import VideoEncoder
from vidground.extractors.runtime.devices import (
    copy_to_device,
    get_launch_lock,
    translate_memory_errors,
)
from vidground.extractors.runtime.runner import Features, Runner
from vidground.extractors.sampling import Resize
from vidground.pipeline.decoding.frames import Geometry
from vidground.pipeline.decoding.timeline import WindowAssembler, assign_samples
from vidground.pipeline.decoding.transforms import (
    FramesByResize,
    FrameTransform,
    transform_batch,
    transform_each_frame,
)
from vidground.pipeline.decoding.worker.messages import FrameBatch
from vidground.pipeline.extraction.batching import Batcher
from vidground.storage.records import FeatureSet, get_row_count


def prefers_yuv(device: torch.device) -> bool:
    """Whether frames are converted and resized in batches on `device`, instead of one by one."""
    return device.type != "cpu"


class _SetState:
    def __init__(self, runner: Runner) -> None:
        assert isinstance(runner.encoder, VideoEncoder)
        self.runner = runner
        self.window, self.resize = runner.encoder.get_window(), runner.encoder.get_resize()
        self.assembler = WindowAssembler[torch.Tensor](self.window)
        self.rows_by_window: dict[int, Future[Features]] = {}


class VideoEncoding:
    """Resizes a video's frames, assembles its windows and submits them to `batcher`."""

    def __init__(
        self,
        runners: Mapping[FeatureSet, Runner],
        batcher: Batcher,
        geometry: Geometry,
        device: torch.device,
        resize_dtype: torch.dtype,
    ) -> None:
        self._states = {feature_set: _SetState(runner) for feature_set, runner in runners.items()}
        self._batcher, self._geometry, self._device = batcher, geometry, device
        self._transform: FrameTransform = transform_each_frame
        if prefers_yuv(device):
            self._transform = partial(transform_batch, dtype=resize_dtype)
        self._assembly_lock = threading.Lock()
        self.windows = tuple(state.window for state in self._states.values())
        self.duration_seconds = 0.0

    def add_batch(self, batch: FrameBatch) -> None:
        """Threads may add the batches of different segments at once, in any order."""
        if batch.times.includes_last:
            self.duration_seconds = round(float(batch.times.ends_seconds[-1]), 9)
        assignments = {window: assign_samples(window, batch.times) for window in set(self.windows)}
        indices_by_resize: dict[Resize, set[int]] = defaultdict(set)
        for state in self._states.values():
            for samples in assignments[state.window]:
                indices_by_resize[state.resize].update(samples.frame_indices)
        with translate_memory_errors(
            f"Resizing {batch.layout.width}x{batch.layout.height} frames on {self._device}",
            "Lower --workers or --batch-size",
        ):
            frames_by_resize = self._transform_frames(batch, indices_by_resize)
        for state in self._states.values():
            frames = frames_by_resize.get(state.resize, {})
            with self._assembly_lock:
                windows = list(state.assembler.add_samples(assignments[state.window], frames))
            for index, window_frames in windows:
                state.rows_by_window[index] = self._batcher.submit(state.runner, window_frames)

    def collect_rows(self, feature_set: FeatureSet) -> Features:
        """Waits for the last batch. Call it once for each set, after decoding has finished."""
        state = self._states.pop(feature_set)
        futures = state.rows_by_window
        rows = np.concatenate([futures[index].result() for index in range(len(futures))])
        return rows[: get_row_count(self.duration_seconds, state.window.stride_seconds)]

    def _transform_frames(
        self, batch: FrameBatch, indices_by_resize: Mapping[Resize, set[int]]
    ) -> FramesByResize:
        assert batch.pixels is not None
        pixels = copy_to_device(torch.from_numpy(batch.pixels), self._device)
        selection = {resize: sorted(indices) for resize, indices in indices_by_resize.items()}
        with get_launch_lock(self._device):
            return self._transform(pixels, batch.layout, self._geometry, selection)
