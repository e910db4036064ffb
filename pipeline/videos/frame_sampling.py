"""Reading a video's frames at given times, by the same time rule as extraction."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vidground.extractors.sampling import Resize
from vidground.pipeline.decoding.frames import Pixels
from vidground.pipeline.decoding.reader import iter_all_frames, probe_video
from vidground.pipeline.decoding.timeline import SAMPLE_LEAD_SECONDS
from vidground.pipeline.errors import InputError, VideoError


def sample_frames(
    path: str | os.PathLike[str],
    times_seconds: Sequence[float],
    *,
    frame_rate: float | None = None,
    short_side: int | None = None,
) -> Pixels:
    """Return the upright RGB frames displayed at these times, uint8 (N, H, W, 3).

    Times may be in any order. The video is decoded from its start to the last of them.
    `frame_rate` is for a directory of images; `short_side` scales the frames.
    """
    times = np.asarray(times_seconds, dtype=np.float64)
    if times.ndim != 1 or not np.isfinite(times).all():
        raise InputError(f"times_seconds must be a list of finite numbers, not {times_seconds!r}.")
    order, video_path = np.argsort(times), Path(path).expanduser()
    times, resize, filled_count = times[order], Resize(short_side), 0
    try:
        probe = probe_video(video_path, frame_rate)
        size = resize.get_scaled_size(probe.geometry.height, probe.geometry.width)
        frames = np.empty((len(times), *size, 3), dtype=np.uint8)
        for frame in iter_all_frames(video_path, frame_rate, probe):
            end_seconds = np.inf if frame.is_last else frame.end_seconds - SAMPLE_LEAD_SECONDS
            if (count := int(times.searchsorted(end_seconds))) > filled_count:
                pixels = probe.geometry.transform_frame(frame.get_rgb(), resize)
                frames[order[filled_count:count]], filled_count = pixels, count
            if filled_count == len(times):
                break
    except VideoError as error:
        raise VideoError(f"Cannot read {path}: {error}.") from error
    return frames
