"""Decoding with decord: forwards only, with the probe's times, on files that the probe admits.

decord decodes ahead of its reader without limit: behind a network, 1080p accumulates gigabytes a
minute. So it is given short segments, remuxed in memory, and cannot read past the current one.
"""

import gc
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import partial
from importlib.util import find_spec
from io import BytesIO
from itertools import islice
from typing import Any

import av
import numpy as np

from vidground.pipeline.decoding.backends.base import DecodeRequest
from vidground.pipeline.decoding.container import get_frame_period_seconds, open_stream
from vidground.pipeline.decoding.frames import DecodedFrame, Geometry
from vidground.pipeline.decoding.probe import Probe, get_first_reason
from vidground.pipeline.errors import VideoError

MAX_READ_AHEAD_BYTES = 512 << 20  # in each decoder process
MAX_EXPLICIT_READ_AHEAD_BYTES = 4096 << 20
_COLOR_SPACES = {1, 2, 5, 6}  # AVColorSpace: BT.709, untagged, and BT.601 twice
_HARMLESS_LOG_LINE = re.compile("deprecated pixel format|Last message repeated")


def is_installed() -> bool:
    return find_spec("decord") is not None


def get_unsupported_reason(probe: Probe, is_explicit: bool) -> str | None:
    stream, geometry = probe.stream, probe.geometry
    if not stream or not probe.segment:
        return stream.unsegmentable_reason if stream else "an image sequence"
    max_bytes = MAX_EXPLICIT_READ_AHEAD_BYTES if is_explicit else MAX_READ_AHEAD_BYTES
    max_frames = max(map(len, probe.segment.iter_shortest_segments()))
    return get_first_reason(
        {
            "this platform": not is_installed(),
            f"the {stream.codec} codec": stream.codec == "av1",
            f"{stream.pixel_format} pixels": stream.pixel_format not in {"yuv420p", "yuvj420p"},
            "its color space": stream.color_space not in _COLOR_SPACES or stream.is_hdr,
            "an odd frame size": stream.has_odd_size,
            "cropping": stream.has_unaligned_crop,
            "rotation": geometry != Geometry(geometry.height, geometry.width),
            "a header without a duration": not stream.has_header_duration,
            "more than one video stream": stream.video_stream_count > 1,
            f"keyframes so far apart that it may hold over {max_bytes >> 20} MiB of frames": (
                max_frames * geometry.height * geometry.width * 3 > max_bytes
            ),
        }
    )


def iter_frames(request: DecodeRequest) -> Iterator[DecodedFrame]:
    """Call this in a decoder process only: it redirects the process's stderr."""
    import decord

    decord.logging.set_level(decord.logging.INFO)  # the level that reports a change of frame size
    assert request.probe.segment
    with open_stream(request.path) as (container, stream), _capture_stderr() as read_log_line:
        packets = request.probe.segment.iter_packets(container, stream)
        try:
            for segment in request.probe.segment.iter_shortest_segments():
                file = _remux_packets(stream, islice(packets, len(segment)))
                reader = decord.VideoReader(file, num_threads=request.thread_count, fault_tol=0)
                gc.collect()  # decord leaves its copy of each file in a reference cycle
                if len(reader) != len(segment):
                    raise VideoError(f"decord counts {len(reader)} frames of {len(segment)}")
                for times in segment.iter_frame_times():
                    frame = reader.next()
                    # decord conceals damage and rescales frames whose size has changed. It
                    # reports both only in FFmpeg's log.
                    if log_line := read_log_line():
                        raise VideoError(f"decord may have misread it ({log_line})")
                    if frame.shape[2] != 3:  # it reports the padding of narrow rows as channels
                        raise VideoError("decord misreads frames of this width")
                    yield DecodedFrame(*times, partial(np.from_dlpack, _DlpackFrame(frame)))
        except (
            decord.DECORDError,
            decord.DECORDLimitReachedError,
            RuntimeError,
            StopIteration,
            AssertionError,
            UnicodeError,
        ) as error:
            raise VideoError(f"decord cannot read it ({read_log_line() or error})") from error
        finally:
            reader = None  # its threads must stop before stderr is restored


class _DlpackFrame:
    """Adapts decord's legacy DLPack export, so that NumPy views a frame without copying it."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame

    def __dlpack__(self, **_: Any) -> Any:
        return self._frame.to_dlpack()


def _remux_packets(stream: av.VideoStream, packets: Iterable[av.Packet]) -> BytesIO:
    # decord needs a duration of at least one frame at the stream's rate.
    file, time_base = BytesIO(), Fraction(math.ceil(get_frame_period_seconds(stream)))
    with av.open(file, "w", "matroska") as writer:
        output_stream = writer.add_stream_from_template(stream, opaque=True)
        for index, packet in enumerate(packets):
            packet.stream = output_stream
            # Frames are output in the bitstream's order, and the probe has their times.
            packet.time_base, packet.duration = time_base, 1
            packet.pts = packet.dts = index
            writer.mux(packet)
    file.seek(0)
    return file


@contextmanager
def _capture_stderr() -> Iterator[Callable[[], str]]:
    """Yields a function that returns the first relevant stderr line since its previous call."""
    original_stderr, (read_end, write_end) = os.dup(2), os.pipe()
    for descriptor in (read_end, write_end):
        os.set_blocking(descriptor, False)

    def read_log_line() -> str:
        with suppress(BlockingIOError):
            lines = os.read(read_end, 1 << 16).decode(errors="replace").splitlines()
            return next(
                (line for line in lines if line and not _HARMLESS_LOG_LINE.search(line)), ""
            )
        return ""

    os.dup2(write_end, 2)
    try:
        yield read_log_line
    finally:
        os.dup2(original_stderr, 2)
        for descriptor in (original_stderr, read_end, write_end):
            os.close(descriptor)
