"""Decoding through a real decoder process, to one full-size frame for each row."""

import bisect
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch

from tests.support.edge_case_videos import measure_color_error, read_frame_index
from vidground.extractors.sampling import Resize, Window
from vidground.pipeline.decoding.backends.base import DecodeRequest
from vidground.pipeline.decoding.reader import select_software_backend
from vidground.pipeline.decoding.timeline import WindowAssembler, assign_samples
from vidground.pipeline.decoding.transforms import transform_batch, transform_each_frame
from vidground.pipeline.decoding.worker.client import DecoderProcess
from vidground.pipeline.decoding.worker.messages import FrameBatch

STRIDE_SECONDS = 0.03


@dataclass
class DecodedVideo:
    backend: str
    frames: list
    duration_seconds: float
    pixel_formats: set
    segment_count: int


class FrameDecoder(AbstractContextManager):
    def __init__(self):
        self.process = DecoderProcess(timeout_seconds=60)

    def __exit__(self, *_):
        self.process.close()

    def decode(
        self,
        path,
        decoder="pyav",
        stride=STRIDE_SECONDS,
        frame_rate=None,
        mode="sequential",
        prefer_yuv=False,
        thread_count=1,
    ):
        """`mode` is sequential, whole (one segment) or split (the shortest, last one first)."""
        probe, window = self.process.probe_video(path, frame_rate), Window(1, 1, stride)
        backend = select_software_backend(probe, decoder, prefer_yuv)
        segments = [probe.segment if mode != "sequential" or backend == "decord" else None]
        if mode == "split" and probe.segment:
            segments = list(probe.segment.iter_shortest_segments())[::-1]
        transform = transform_batch if prefer_yuv else transform_each_frame
        video = DecodedVideo(backend, [], 0, set(), len(segments))
        assembler, windows = WindowAssembler(window), {}
        for segment in segments:
            request = DecodeRequest(
                path,
                frame_rate,
                replace(probe, segment=segment),
                backend,
                (window,),
                prefer_yuv,
                thread_count,
            )
            for batch in self.process.decode(request):
                if isinstance(batch, FrameBatch):
                    pixels = torch.from_numpy(batch.pixels)
                    selection = {Resize(): range(len(pixels))}
                    frames = transform(pixels, batch.layout, probe.geometry, selection)[Resize()]
                    windows.update(
                        assembler.add_samples(assign_samples(window, batch.times), frames)
                    )
                    video.pixel_formats.add(batch.layout.pixel_format)
                    video.duration_seconds = max(
                        video.duration_seconds, batch.times.ends_seconds[-1]
                    )
        video.frames = [windows[index][0].numpy() for index in range(len(windows))]
        return video


def describe_mismatch(expected, frames, duration_seconds):
    """How frames at STRIDE_SECONDS differ from an edge-case video's expected result, if they do."""
    starts = expected["timestamps"]
    end = starts[-1] + (starts[-1] - starts[-2] if len(starts) > 1 else 0.04)
    end = expected.get("duration_seconds", end)  # where audio extends it
    if abs(duration_seconds - end) > (0.03 if "duration_seconds" in expected else 0.0015):
        return f"lasts {duration_seconds}, not {end}"
    if frames[0].shape[1::-1] != tuple(expected["display_size"]):
        return f"has shape {frames[0].shape}"
    for row, frame in enumerate(frames):
        time = (row + 0.5) * STRIDE_SECONDS + 0.001
        # mkv and webm round their times, so a tie may go either way.
        indices = {
            expected["indices"][bisect.bisect_right(starts, time + e) - 1] for e in (-6e-4, 6e-4)
        }
        if read_frame_index(frame) not in indices:
            return f"shows {read_frame_index(frame)} at {time}, not {indices}"
        if row % 20 == 0 and measure_color_error(frame) > 6:
            return f"has a color error of {measure_color_error(frame)}"
    return None
