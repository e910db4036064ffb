"""Decoding with PyAV: any file in one sequential pass, or one segment."""

import math
from collections.abc import Iterator
from functools import partial

import av
import numpy as np
from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.video.plane import VideoPlane
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc, VideoReformatter

from vidground.pipeline.decoding.backends.base import DecodeRequest
from vidground.pipeline.decoding.container import (
    REPAIR_HINT,
    allows_discontinuities,
    apply_crop,
    decode_stream,
    get_container_crop,
    get_frame_period_seconds,
    open_stream,
)
from vidground.pipeline.decoding.frames import (
    LUMA_WEIGHTS,
    DecodedFrame,
    FramePlanes,
    PixelLayout,
    Pixels,
    validate_duration,
    validate_frame_size,
)
from vidground.pipeline.decoding.probe import HDR_TRANSFERS, MAX_SHORTFALL_SECONDS, Probe
from vidground.pipeline.decoding.timeline import SampleSchedule
from vidground.pipeline.errors import VideoError

DISCONTINUITY_SECONDS = 10  # FFmpeg's own threshold for a timestamp jump in a broadcast stream


def get_unsupported_reason(probe: Probe, is_explicit: bool) -> str | None:
    return None if probe.stream else "an image sequence"


def iter_frames(request: DecodeRequest, hwaccel: HWAccel | None = None) -> Iterator[DecodedFrame]:
    with open_stream(request.path, hwaccel) as (container, stream):
        stream.codec_context.thread_type = "AUTO"
        stream.codec_context.thread_count = request.thread_count
        iter_timed_frames = _iter_segment if request.probe.segment else _iter_sequentially
        reformatter = VideoReformatter()
        for frame, times in iter_timed_frames(container, stream, request):
            validate_frame_size(frame.height, frame.width)
            get_yuv = partial(_get_yuv, frame) if _has_standard_yuv(frame) else None
            yield DecodedFrame(*times, partial(_convert_to_rgb, reformatter, frame), get_yuv)


type _TimedFrame = tuple[av.VideoFrame, tuple[float, float, bool]]


def _iter_segment(
    container: InputContainer, stream: av.VideoStream, request: DecodeRequest
) -> Iterator[_TimedFrame]:
    """Takes times from the probe, and does not decode disposable frames that no window samples."""
    segment, schedule = request.probe.segment, SampleSchedule(request.windows)
    assert segment
    frames = zip(
        segment.timestamps.tolist(),
        segment.iter_frame_times(),
        segment.is_disposable.tolist(),
        strict=True,
    )
    times_by_timestamp = {
        timestamp: times
        for timestamp, times, is_disposable in frames
        if not (is_disposable and request.windows) or schedule.is_required(*times)
    }

    def decode_packets() -> Iterator[av.VideoFrame]:
        for packet in segment.iter_packets(container, stream):
            if packet.pts in times_by_timestamp:
                yield from stream.codec_context.decode(packet)
        yield from stream.codec_context.decode(None)

    decoded_frames, crop = decode_packets(), get_container_crop(stream)
    for timestamp, times in times_by_timestamp.items():
        frame = next(decoded_frames, None)
        if frame is None or frame.pts != timestamp or frame.is_corrupt:
            raise VideoError(f"the frame that ends at {times[1]:.2f} s is missing or damaged")
        yield apply_crop(frame, crop), times


def _iter_sequentially(
    container: InputContainer, stream: av.VideoStream, request: DecodeRequest
) -> Iterator[_TimedFrame]:
    probe, clock = request.probe, _Clock(container, stream, request.probe.lead_seconds)
    previous, previous_start_seconds = None, -math.inf
    for frame in decode_stream(container, stream):
        # avi stores no display times: a frame is displayed with the packet that outputs it.
        timestamp = frame.dts if probe.format_name == "avi" else frame.pts
        start_seconds = clock.advance(timestamp, frame.duration)
        if frame.is_corrupt:
            raise VideoError(f"its frame is damaged at {start_seconds:.2f} s. {REPAIR_HINT}")
        validate_duration(start_seconds)
        if previous is not None:
            yield previous, (previous_start_seconds, start_seconds, False)
            previous_start_seconds = start_seconds
        previous = frame
    end_seconds = clock.end_seconds + probe.tail_seconds
    ends_early = end_seconds < probe.expected_seconds - MAX_SHORTFALL_SECONDS
    if previous is None or (probe.has_packet_times and ends_early):
        raise VideoError(f"it cannot be decoded past {clock.end_seconds:.1f} s")
    yield previous, (previous_start_seconds, end_seconds, True)


class _Clock:
    """Frame times from `start_seconds`. They continue across a missing or jumping timestamp."""

    def __init__(
        self, container: InputContainer, stream: av.VideoStream, start_seconds: float
    ) -> None:
        self._tick_seconds = float(stream.time_base or 0)
        self._period_seconds = get_frame_period_seconds(stream)
        self._allows_discontinuities = allows_discontinuities(container)
        self._origin_seconds: float | None = None
        self._start_seconds = self.end_seconds = start_seconds

    def advance(self, timestamp: int | None, duration_ticks: int) -> float:
        """The start time of the next frame."""
        start_seconds = self.end_seconds
        if timestamp is not None:
            stream_seconds = timestamp * self._tick_seconds
            if self._origin_seconds is None or self._is_discontinuity(stream_seconds):
                self._origin_seconds = stream_seconds - start_seconds
            start_seconds = max(stream_seconds - self._origin_seconds, self._start_seconds)
        self._start_seconds = start_seconds
        duration_seconds = duration_ticks * self._tick_seconds or self._period_seconds
        self.end_seconds = start_seconds + duration_seconds
        return start_seconds

    def _is_discontinuity(self, stream_seconds: float) -> bool:
        step_seconds = stream_seconds - (self._origin_seconds or 0) - self._start_seconds
        return self._allows_discontinuities and not 0 <= step_seconds <= DISCONTINUITY_SECONDS


def _has_standard_yuv(frame: av.VideoFrame) -> bool:
    """Whether a color matrix and 2 x 2 chroma replication give the RGB that FFmpeg would."""
    return (
        frame.format.name in {"yuv420p", "yuvj420p", "nv12"}
        and frame.colorspace in LUMA_WEIGHTS
        and frame.color_trc not in HDR_TRANSFERS
        and not (frame.interlaced_frame or frame.height % 2 or frame.width % 2)
    )


def _get_yuv(frame: av.VideoFrame) -> FramePlanes:
    is_interleaved = frame.format.name == "nv12"
    layout = PixelLayout(
        "nv12" if is_interleaved else "yuv420p",
        frame.height,
        frame.width,
        frame.colorspace,
        full_range=frame.format.name == "yuvj420p" or frame.color_range == ColorRange.JPEG,
    )
    planes = [_view_plane(p, frame.width if is_interleaved else p.width) for p in frame.planes]
    return FramePlanes(layout, planes)


def _convert_to_rgb(reformatter: VideoReformatter, frame: av.VideoFrame) -> Pixels:
    is_hdr = frame.color_trc in HDR_TRANSFERS  # tone-mapped, as a player on an SDR display does
    try:
        converted = reformatter.reformat(
            _copy_without_side_data(frame) if is_hdr else frame,
            format="rgb24",
            dst_color_trc=ColorTrc.BT709 if is_hdr else None,
            dst_color_primaries=ColorPrimaries.BT709 if is_hdr else None,
            threads=1,
        )
    except av.FFmpegError as error:
        raise VideoError(f"its colors cannot be converted to RGB ({error.strerror})") from error
    return converted.to_ndarray()  # type: ignore[return-value]


def _copy_without_side_data(frame: av.VideoFrame) -> av.VideoFrame:
    """swscale would scale the whole range by the mastering display's peak, which darkens it."""
    copy = av.VideoFrame(frame.width, frame.height, frame.format.name)
    copy.colorspace, copy.color_range = frame.colorspace, frame.color_range
    copy.color_trc, copy.color_primaries = frame.color_trc, frame.color_primaries
    copy.chroma_location = frame.chroma_location
    for source, target in zip(frame.planes, copy.planes, strict=True):
        # The last row of a cropped plane may lack its padding.
        last_row_bytes = source.buffer_size - (source.height - 1) * source.line_size
        row_bytes = min(last_row_bytes, target.line_size)
        np.copyto(_view_plane(target, row_bytes), _view_plane(source, row_bytes))
    return copy


def _view_plane(plane: VideoPlane, row_bytes: int) -> Pixels:
    shape, strides = (plane.height, row_bytes), (plane.line_size, 1)
    return np.ndarray(shape, np.uint8, buffer=plane, strides=strides)
