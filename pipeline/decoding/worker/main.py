"""The decoder process: requests on stdin, events on stdout, frames in shared memory.

It imports no torch, so it starts quickly and holds little memory.
"""

import os
import pickle
import signal
import sys
import time

import numpy as np

from vidground.extractors.runtime.allocator import configure_allocator
from vidground.pipeline.decoding.audio import AudioRequest, iter_audio_blocks
from vidground.pipeline.decoding.backends.base import DecodeRequest
from vidground.pipeline.decoding.frames import DecodedFrame, PixelLayout
from vidground.pipeline.decoding.reader import BACKENDS, probe_video, read_header_seconds
from vidground.pipeline.decoding.subtitles import SubtitleRequest, read_subtitle_track
from vidground.pipeline.decoding.timeline import FrameTimes, SampleSchedule
from vidground.pipeline.decoding.worker.messages import (
    DecodeProgress,
    FrameBatch,
    Request,
    Result,
)
from vidground.pipeline.decoding.worker.shared_memory import SLOT_COUNT, map_slots
from vidground.pipeline.errors import VideoError

HEARTBEAT_SECONDS = 0.25
MAX_BATCH_FRAMES = 32


class _Connection:
    def __init__(self, slot_descriptor: int | None) -> None:
        self.slots = map_slots(slot_descriptor)
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # so that a library's prints cannot corrupt the events

    def send(self, event: object) -> None:
        pickle.dump(event, self._output, protocol=5)
        self._output.flush()

    def receive(self) -> Request | None:
        return pickle.load(sys.stdin.buffer)


class _BatchWriter:
    """Packs the frames of one request into batches, using the slots in rotation."""

    def __init__(self, connection: _Connection, prefer_yuv: bool) -> None:
        self._connection, self._prefer_yuv = connection, prefer_yuv
        self._used_slot_count = 0
        self._layout: PixelLayout | None = None
        self._intervals: list[tuple[float, float]] = []

    def add_frame(self, frame: DecodedFrame) -> None:
        image = frame.get_planes(self._prefer_yuv)
        if image.layout != self._layout:
            self.flush()
            self._start_batch(image.layout)
        destination = self._pixels[len(self._intervals)]
        for plane in image.planes:
            np.copyto(destination[: plane.size].reshape(plane.shape), plane)
            destination = destination[plane.size :]
        self._intervals.append((frame.start_seconds, frame.end_seconds))
        if frame.is_last or len(self._intervals) == len(self._pixels):
            self.flush(includes_last=frame.is_last)

    def flush(self, includes_last: bool = False) -> None:
        if self._layout is None:
            return
        starts, ends = np.array(self._intervals).T
        inline_pixels = self._pixels if self._slot_index is None else None
        times = FrameTimes(starts, ends, includes_last)
        self._connection.send(FrameBatch(self._layout, times, self._slot_index, inline_pixels))
        self._layout, self._intervals = None, []

    def _start_batch(self, layout: PixelLayout) -> None:
        self._layout, slots = layout, self._connection.slots
        capacity = min(slots.shape[1] // layout.size_bytes, MAX_BATCH_FRAMES)
        if not capacity:  # the frame exceeds a slot, so it goes through the pipe
            self._slot_index, self._pixels = None, np.empty((1, layout.size_bytes), np.uint8)
            return
        if self._used_slot_count >= SLOT_COUNT:
            self._connection.receive()  # the release of the oldest slot
        self._slot_index = self._used_slot_count % SLOT_COUNT
        self._used_slot_count += 1
        self._pixels = slots[self._slot_index, : capacity * layout.size_bytes].reshape(capacity, -1)


def _decode(request: DecodeRequest, connection: _Connection) -> None:
    schedule, writer = SampleSchedule(request.windows), _BatchWriter(connection, request.prefer_yuv)
    next_heartbeat_seconds = time.monotonic() + HEARTBEAT_SECONDS
    for frame in BACKENDS[request.backend].iter_frames(request):
        if schedule.is_required(frame.start_seconds, frame.end_seconds, frame.is_last):
            writer.add_frame(frame)
        if time.monotonic() > next_heartbeat_seconds:
            connection.send(DecodeProgress(frame.end_seconds))
            next_heartbeat_seconds = time.monotonic() + HEARTBEAT_SECONDS
    writer.flush()


def _handle_request(request: Request, connection: _Connection) -> Result | VideoError:
    try:
        if isinstance(request, DecodeRequest):
            _decode(request, connection)
            return Result()
        if isinstance(request, AudioRequest):
            for samples in iter_audio_blocks(request):
                connection.send(samples)
            return Result()
        if isinstance(request, SubtitleRequest):
            return Result(read_subtitle_track(request))
        inspect = read_header_seconds if request.header_only else probe_video
        return Result(inspect(request.path, request.frame_rate))
    except VideoError as error:
        return type(error)(str(error))  # without its cause, which may not pickle
    except OSError as error:
        return VideoError(f"it cannot be read ({error.strerror})")


def serve_requests(slot_descriptor: int | None) -> None:
    # SLURM signals every process of a job. Exiting first would be recorded as a video's failure.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    configure_allocator()
    connection = _Connection(slot_descriptor)
    try:
        while True:
            if request := connection.receive():  # otherwise a release for the previous request
                connection.send(_handle_request(request, connection))
    except (EOFError, BrokenPipeError):
        os._exit(0)
