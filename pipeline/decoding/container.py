"""Opening the video stream that a player shows, and translating FFmpeg's errors."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import av
from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.stream import Disposition

from vidground.pipeline.errors import NoVideoStreamError, VideoError

# Playlists are excluded, so that a file cannot make FFmpeg open other files or URLs.
_ALLOWED_FORMATS = (
    "apng,asf,av1,avi,dv,flv,gif,h263,h264,hevc,ivf,m4v,matroska,mjpeg,mov,mpeg,mpegts,mpegvideo,"
    "mxf,nut,obu,ogg,rm,wtv,yuv4mpegpipe"
)
MIN_DURATION_FRACTION = 0.1  # of the longest video stream; a shorter one is a thumbnail
REPAIR_HINT = "Download it again, or keep the playable part with `ffmpeg -i FILE repaired.mp4`"


@contextmanager
def open_stream(
    path: Path, hwaccel: HWAccel | None = None
) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """The video stream that a player selects. FFmpeg's errors become VideoErrors."""
    options = {"protocol_whitelist": "file", "format_whitelist": _ALLOWED_FORMATS}
    try:
        container = av.open(f"file:{path}", container_options=options, hwaccel=hwaccel)
    except av.FFmpegError as error:
        raise VideoError(_describe_open_error(path, error)) from error
    with container:
        stream = _select_video_stream(container)
        if stream.codec_context is None:
            raise VideoError("FFmpeg has no decoder for its video codec")
        # Otherwise FFmpeg crops a frame's left edge only as far as keeps its rows aligned.
        stream.codec_context.flags |= av.codec.context.Flags.unaligned
        try:
            yield container, stream
        except av.FFmpegError as error:
            reason = f"its video data is damaged ({error.strerror}). {REPAIR_HINT}"
            raise VideoError(reason) from error


def list_video_streams(container: InputContainer) -> list[av.VideoStream]:
    """Those that are not cover art."""
    return [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]


def _select_video_stream(container: InputContainer) -> av.VideoStream:
    """The first default stream, or else the first, passing over thumbnail tracks."""
    if not (streams := list_video_streams(container)):
        raise NoVideoStreamError("it has no video stream, only audio or cover art")
    durations = [_get_declared_seconds(stream) for stream in streams]

    def get_rank(index: int) -> tuple[bool, ...]:
        stream = streams[index]
        return (
            not stream.disposition & (Disposition.still_image | Disposition.timed_thumbnails),
            not 0 < durations[index] < MIN_DURATION_FRACTION * max(durations),
            bool(stream.disposition & Disposition.default),
        )

    return streams[max(range(len(streams)), key=get_rank)]


def _get_declared_seconds(stream: av.VideoStream) -> float:
    """0 if unknown. Matroska states a track's duration only in a tag."""
    if match := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        return 3600 * float(match[1]) + 60 * float(match[2]) + float(match[3])
    return float((stream.duration or 0) * (stream.time_base or 0))


def get_container_crop(stream: av.VideoStream) -> tuple[int, ...] | None:
    """The pixels that the container hides at the top, bottom, left and right."""
    data = stream.codec_context.coded_side_data.get("frame_cropping")
    return struct.unpack("<4I", data[:16]) if data and any(data) else None


def apply_crop(frame: av.VideoFrame, crop: tuple[int, ...] | None) -> av.VideoFrame:
    """In place. A crop that exceeds the frame is ignored, as FFmpeg does."""
    if crop and sum(crop[:2]) < frame.height and sum(crop[2:]) < frame.width:
        frame.crop_top, frame.crop_bottom, frame.crop_left, frame.crop_right = crop
        frame.apply_cropping(unaligned=True)
    return frame


def decode_stream(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """Every frame, cropped. An empty packet repeats a frame, as in Theora, and is not decoded."""
    crop = get_container_crop(stream)
    packets = (packet for packet in container.demux(stream) if packet.size)
    for packet in chain(packets, [None]):
        for frame in stream.codec_context.decode(packet):
            yield apply_crop(frame, crop)


def _describe_open_error(path: Path, error: av.FFmpegError) -> str:
    try:
        with path.open("rb") as file:
            header = file.read(64)
    except OSError as read_error:
        return f"it cannot be read ({read_error.strerror})"
    if not header:
        return "the file is empty"
    if header.lstrip().startswith(b"<"):
        return "it is a web page, not a video"
    if header[4:8] == b"ftyp":
        return "this mp4 has no index, so it is probably an unfinished download"
    return f"it is not in a known video format ({error.strerror})"


def get_format_name(container: InputContainer) -> str:
    """The demuxer's first name: `mov` for mp4, `matroska` for mkv and webm."""
    return container.format.name.partition(",")[0]


def get_frame_period_seconds(stream: av.VideoStream) -> float:
    return float(1 / (stream.guessed_rate or stream.average_rate or 25))


def allows_discontinuities(container: InputContainer) -> bool:
    """Whether timestamps may jump, as in broadcast streams."""
    return bool(container.format.flags & av.format.Flags.ts_discont.value)
