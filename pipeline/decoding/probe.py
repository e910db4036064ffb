"""A video's geometry, times and integrity, from its first frame and its packets."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import av
import av.logging
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from vidground.pipeline.decoding.bitstream import BitstreamInspector
from vidground.pipeline.decoding.container import (
    REPAIR_HINT,
    allows_discontinuities,
    decode_stream,
    get_container_crop,
    get_format_name,
    get_frame_period_seconds,
    list_video_streams,
    open_stream,
)
from vidground.pipeline.decoding.frames import Geometry, validate_duration, validate_frame_size
from vidground.pipeline.decoding.segments import Segment
from vidground.pipeline.errors import VideoError

MAX_SHORTFALL_SECONDS = 0.5  # between the last frame's end and the header's duration
AUDIO_TOLERANCE_SECONDS = 0.5  # audio that extends further moves the start or the end
MAX_REORDER_SECONDS = 1  # a timestamp that goes back further is a discontinuity
HDR_TRANSFERS = {16, 18}  # AVColorTransferCharacteristic: PQ, HLG
# Stored with each entry. 2 follows the audio's start and end, selects the default stream, applies
# the container's crop and ignores HDR mastering metadata.
DECODING_REVISION = 2
_TONE_MAPPING_SIDE_DATA = {"MASTERING_DISPLAY_METADATA", "DYNAMIC_HDR_PLUS"}
_FORMATS_WITH_DURATION = {"mov", "matroska", "avi", "flv", "asf", "mxf"}


@dataclass(frozen=True)
class StreamProperties:
    """What decides whether a decoder backend reads a stream correctly."""

    codec: str
    pixel_format: str
    color_space: int
    is_hdr: bool
    has_odd_size: bool
    has_unaligned_crop: bool  # by the container, or of the left edge
    has_header_duration: bool
    video_stream_count: int
    unsegmentable_reason: str | None


@dataclass(frozen=True)
class Probe:
    """`segment` is the whole video, or None if it can only be decoded in one sequential pass.

    `expected_seconds` is an estimate unless `has_packet_times`. An image sequence has no `stream`.
    The first frame is also displayed for `lead_seconds` before its start, and the last one for
    `tail_seconds` after its end. `min_decoding_revision` is the first to decode it correctly.
    `origin_seconds` is the time on the file's clock that is zero on the video's timeline.
    """

    format_name: str
    geometry: Geometry
    expected_seconds: float
    has_packet_times: bool = False
    stream: StreamProperties | None = None
    segment: Segment | None = None
    lead_seconds: float = 0
    tail_seconds: float = 0
    min_decoding_revision: int = 1
    origin_seconds: float = 0
    has_audio: bool = False
    has_subtitles: bool = False


@dataclass
class _PacketScan:
    """The video stream's displayed packets, in stored order."""

    timestamps: list[int | None] = field(default_factory=list)
    is_entry_point: list[bool] = field(default_factory=list)
    is_disposable: list[bool] = field(default_factory=list)
    last_duration: int = 0
    has_hidden_frames: bool = False
    is_well_formed: bool = True
    # These are on the file's clock.
    file_end_seconds: float = 0  # over all streams
    audio_start_seconds: float = math.inf
    audio_end_seconds: float = -math.inf
    video_end_seconds: float = 0
    repeat_end_seconds: float = 0  # of empty packets, which repeat the previous frame

    def build_segment(self, edges_seconds: NDArray[np.float64]) -> Segment:
        timestamps = np.array(self.timestamps, dtype=np.int64)
        order = np.argsort(timestamps)
        # No frame may be reordered across an entry point.
        is_entry_point = np.array(self.is_entry_point)
        is_entry_point &= timestamps == np.maximum.accumulate(timestamps)
        is_entry_point &= timestamps == np.minimum.accumulate(timestamps[::-1])[::-1]
        entry_points = np.flatnonzero(is_entry_point[1:]) + 1
        is_disposable = np.array(self.is_disposable)[order]
        return Segment(timestamps[order], edges_seconds, is_disposable, entry_points)


def probe_file(path: Path) -> Probe:
    with open_stream(path) as (container, stream):
        if stream.codec_context.width:
            validate_frame_size(stream.codec_context.height, stream.codec_context.width)
        first_frame = next(decode_stream(container, stream), None)
        if first_frame is None:
            raise VideoError("its video stream holds no frame")
        geometry = get_geometry(first_frame, stream)
    with open_stream(path) as (container, stream):
        format_name = get_format_name(container)
        header_seconds = _get_guaranteed_seconds(container, stream)
        validate_duration(header_seconds - (container.start_time or 0) / av.time_base)
        scan = _scan_packets(container, stream)
        ends_early = scan.file_end_seconds < header_seconds - MAX_SHORTFALL_SECONDS
        if ends_early or (format_name == "mov" and _index_exceeds_file(container)):
            raise VideoError(
                f"it is truncated: its header declares more than the "
                f"{scan.file_end_seconds:.1f} s that are present. {REPAIR_HINT}"
            )
        edges = _get_edges_seconds(container, stream, scan, first_frame)
        lead_seconds, tail_seconds = _get_held_seconds(format_name, stream, scan, first_frame)
        start_seconds = _get_start_seconds(format_name, stream, scan, first_frame) or 0
        has_audio, has_subtitles = bool(container.streams.audio), bool(container.streams.subtitles)
        frame_seconds = len(scan.timestamps) * get_frame_period_seconds(stream)
        expected_seconds = lead_seconds + frame_seconds + tail_seconds
        if edges is not None:
            edges += lead_seconds
            edges[-1] += tail_seconds
            expected_seconds = float(edges[-1])
        has_container_crop = get_container_crop(stream) is not None
        is_hdr = first_frame.color_trc in HDR_TRANSFERS
        needs_revision_2 = (
            bool(lead_seconds or tail_seconds)
            or has_container_crop
            or stream.index != list_video_streams(container)[0].index
            or (
                is_hdr
                and any(kind.name in _TONE_MAPPING_SIDE_DATA for kind in first_frame.side_data)
            )
        )
        validate_duration(expected_seconds)
        properties = StreamProperties(
            codec=stream.codec_context.codec.canonical_name,
            pixel_format=first_frame.format.name,
            color_space=first_frame.colorspace,
            is_hdr=is_hdr,
            has_odd_size=bool(first_frame.width % 2 or first_frame.height % 2),
            has_unaligned_crop=has_container_crop
            or any(plane.buffer_ptr % 32 for plane in first_frame.planes),
            has_header_duration=bool(container.duration),
            video_stream_count=len(container.streams.video),
            unsegmentable_reason=_get_unsegmentable_reason(
                format_name, stream, first_frame, scan, edges
            ),
        )
    is_segmentable = not properties.unsegmentable_reason
    segment = scan.build_segment(edges) if is_segmentable and edges is not None else None
    return Probe(
        format_name,
        geometry,
        expected_seconds,
        edges is not None,
        properties,
        segment,
        lead_seconds,
        tail_seconds,
        2 if needs_revision_2 else 1,
        start_seconds - lead_seconds,
        has_audio,
        has_subtitles,
    )


def read_lead_seconds(path: Path, first_frame: av.VideoFrame) -> float:
    """`probe_file(path).lead_seconds`, in a time that is independent of the duration."""
    with open_stream(path) as (container, stream):
        scan = _scan_packets(container, stream, head_only=True)
        return _get_held_seconds(get_format_name(container), stream, scan, first_frame)[0]


def get_first_reason(conditions: dict[str, bool]) -> str | None:
    """The first key whose condition holds."""
    return next((reason for reason, holds in conditions.items() if holds), None)


def get_geometry(frame: av.VideoFrame, stream: av.VideoStream) -> Geometry:
    validate_frame_size(frame.height, frame.width)
    height, width = frame.height, round(frame.width * (stream.sample_aspect_ratio or 1))
    validate_frame_size(height, width)
    matrix = frame.side_data.get("DISPLAYMATRIX")
    # A stored point (x, y) is displayed at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    if abs(b) > abs(a):
        return Geometry(width, height, True, flipped_vertically=b < 0, flipped_horizontally=c < 0)
    return Geometry(height, width, False, flipped_vertically=d < 0, flipped_horizontally=a < 0)


def _get_guaranteed_seconds(container: InputContainer, stream: av.VideoStream) -> float:
    """The duration that the header declares, or 0 where FFmpeg only estimates it."""
    format_name = get_format_name(container)
    # FFmpeg reduces a truncated avi's duration, but not its frame count.
    if format_name == "avi" and stream.time_base:
        return float(stream.frames * stream.time_base) if stream.frames < 2**30 else 0
    if format_name == "mov" and stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / av.time_base if format_name in _FORMATS_WITH_DURATION else 0


def _index_exceeds_file(container: InputContainer) -> bool:
    entries = [s.index_entries[-1] for s in container.streams if len(s.index_entries)]
    return any(entry.pos + entry.size > (container.size or math.inf) for entry in entries)


def _scan_packets(
    container: InputContainer, stream: av.VideoStream, head_only: bool = False
) -> _PacketScan:
    """`head_only` stops once the video stream and each audio stream have started."""
    audio_indices = {audio.index for audio in container.streams.audio}
    scan, inspector, max_timestamp = _PacketScan(), BitstreamInspector(stream), None
    start_by_stream: dict[int, float] = {}
    end_by_stream: dict[int, float] = {}
    tick_by_stream = [float(each.time_base or 0) for each in container.streams]
    max_reorder_seconds = MAX_REORDER_SECONDS if allows_discontinuities(container) else math.inf
    is_avi, is_vp8 = get_format_name(container) == "avi", stream.codec_context.name == "vp8"
    with _capture_error_log() as log_records:
        for packet in container.demux():
            if head_only and scan.timestamps and audio_indices <= start_by_stream.keys():
                break
            timestamp = packet.dts if is_avi else packet.pts  # avi stores no display times
            index, duration = packet.stream_index, packet.duration or 0
            if timestamp is not None and index < len(tick_by_stream):
                end_seconds = (timestamp + duration) * tick_by_stream[index]
                scan.file_end_seconds = max(scan.file_end_seconds, end_seconds)
                if not packet.size and index == stream.index:
                    scan.repeat_end_seconds = end_seconds
                elif packet.size and not packet.is_discard:
                    start_by_stream.setdefault(index, timestamp * tick_by_stream[index])
                    if (
                        not 0
                        < end_by_stream.get(index, end_seconds) - end_seconds
                        < max_reorder_seconds
                    ):
                        end_by_stream[index] = end_seconds
            if index != stream.index or not packet.size:
                continue
            if not scan.timestamps and not packet.is_keyframe:
                scan.has_hidden_frames = True
            if packet.is_discard or (is_vp8 and not memoryview(packet)[0] & 0x10):  # show_frame
                scan.has_hidden_frames = True
                continue
            is_entry_point, is_disposable = inspector.classify_packet(packet)
            scan.timestamps.append(timestamp)
            scan.is_entry_point.append(is_entry_point)
            scan.is_disposable.append(is_disposable)
            if timestamp is not None and (max_timestamp is None or timestamp >= max_timestamp):
                max_timestamp, scan.last_duration = timestamp, duration
    scan.is_well_formed = inspector.is_well_formed
    scan.video_end_seconds = end_by_stream.get(stream.index, math.inf)
    for index in end_by_stream.keys() & audio_indices:
        scan.audio_start_seconds = min(scan.audio_start_seconds, start_by_stream[index])
        scan.audio_end_seconds = max(scan.audio_end_seconds, end_by_stream[index])
    # The Matroska demuxer skips damaged ranges, which would look like a pause. It only logs them.
    for _, source, message in log_records:
        if source.startswith("matroska"):
            raise VideoError(f"it is damaged or truncated ({message.strip()}). {REPAIR_HINT}")
    return scan


@contextmanager
def _capture_error_log() -> Iterator[list[tuple[int, str, str]]]:
    """FFmpeg's error log. Do not decode inside: logging from decoder threads can deadlock."""
    level, skip_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as records:
            yield records
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skip_repeated)


def _get_edges_seconds(
    container: InputContainer, stream: av.VideoStream, scan: _PacketScan, first_frame: av.VideoFrame
) -> NDArray[np.float64] | None:
    """Each frame's start from zero, then the last one's end. None if only decoding can tell."""
    if not scan.timestamps or None in scan.timestamps or allows_discontinuities(container):
        return None
    timestamps = np.sort(np.array(scan.timestamps, dtype=np.int64))
    if get_format_name(container) != "avi" and first_frame.pts in timestamps:
        timestamps = timestamps[
            np.argmax(timestamps == first_frame.pts) :
        ]  # others lack a keyframe
    tick_seconds = float(stream.time_base or 0)
    starts = (timestamps - timestamps[0]) * tick_seconds
    last_seconds = scan.last_duration * tick_seconds or get_frame_period_seconds(stream)
    return np.append(starts, starts[-1] + last_seconds)


def _get_start_seconds(
    format_name: str, stream: av.VideoStream, scan: _PacketScan, first_frame: av.VideoFrame
) -> float | None:
    """The first frame's time on the file's clock."""
    timestamp = scan.timestamps[0] if format_name == "avi" else first_frame.pts
    return None if timestamp is None else float(timestamp * (stream.time_base or 0))


def _get_held_seconds(
    format_name: str, stream: av.VideoStream, scan: _PacketScan, first_frame: av.VideoFrame
) -> tuple[float, float]:
    """How long a player holds the first frame before its start, and the last after its end."""
    if (start_seconds := _get_start_seconds(format_name, stream, scan, first_frame)) is None:
        return 0, 0
    lead_seconds = start_seconds - scan.audio_start_seconds
    video_end_seconds = scan.video_end_seconds
    if not scan.last_duration:
        video_end_seconds += get_frame_period_seconds(stream)
    end_seconds = max(video_end_seconds, scan.repeat_end_seconds)
    if scan.audio_end_seconds > end_seconds + AUDIO_TOLERANCE_SECONDS:
        end_seconds = scan.audio_end_seconds
    tail_seconds = end_seconds - video_end_seconds if end_seconds > video_end_seconds else 0
    return lead_seconds if lead_seconds > AUDIO_TOLERANCE_SECONDS else 0, tail_seconds


def _get_unsegmentable_reason(
    format_name: str,
    stream: av.VideoStream,
    first_frame: av.VideoFrame,
    scan: _PacketScan,
    edges: NDArray[np.float64] | None,
) -> str | None:
    codec, pixel_format = stream.codec_context.codec.canonical_name, first_frame.format.name
    return get_first_reason(
        {
            f"the {format_name} container": format_name not in {"mov", "matroska"},
            f"the {codec} codec": codec not in {"h264", "hevc", "vp8", "vp9", "av1"},
            # Old x264 4:4:4 streams decode correctly only after their first packet's version tag.
            f"{pixel_format} pixels": not pixel_format.startswith(("yuv420p", "yuvj420p")),
            "interlacing": first_frame.interlaced_frame,
            "missing or repeated times": edges is None or not np.all(np.diff(edges) > 0),
            "hidden frames": scan.has_hidden_frames or scan.timestamps[:1] != [first_frame.pts],
            "leading frames": edges is not None and len(edges) != len(scan.timestamps) + 1,
            "malformed packets": not scan.is_well_formed,
        }
    )
