"""Probing a video of either kind, and selecting the backend that decodes it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import av

from vidground.pipeline.decoding.backends import decord, image_sequence, pyav
from vidground.pipeline.decoding.backends.base import Backend, DecodeRequest
from vidground.pipeline.decoding.container import open_stream
from vidground.pipeline.decoding.frames import DecodedFrame
from vidground.pipeline.decoding.probe import AUDIO_TOLERANCE_SECONDS, Probe, probe_file
from vidground.pipeline.errors import VideoError

BACKENDS: dict[str, Backend] = {"decord": decord, "pyav": pyav, "pillow": image_sequence}


def probe_video(path: Path, frame_rate: float | None) -> Probe:
    """`frame_rate` is for a directory of images."""
    if not path.is_dir():
        return probe_file(path)
    if frame_rate is None:
        raise VideoError("it is a directory of images, which needs a frame rate")
    return image_sequence.probe_directory(path, frame_rate)


def read_header_seconds(path: Path, frame_rate: float | None) -> float:
    """The duration from the header, or from the probe if the header has none."""
    if not frame_rate:
        if not path.is_file():
            raise VideoError("it is missing, or not a regular file")
        with open_stream(path) as (container, stream):
            file_seconds = (container.duration or 0) / av.time_base
            stream_seconds = float((stream.duration or 0) * (stream.time_base or 0)) or file_seconds
            has_longer_audio = (
                container.streams.audio and file_seconds > stream_seconds + AUDIO_TOLERANCE_SECONDS
            )
            if stream_seconds:
                return file_seconds if has_longer_audio else stream_seconds
    return probe_video(path, frame_rate).expected_seconds


def select_software_backend(probe: Probe, decoder: str, prefer_yuv: bool) -> str:
    """The backend for the user's `decoder` option. decord provides only RGB."""
    if not probe.stream:
        return "pillow"
    if decoder == "decord":
        if reason := decord.get_unsupported_reason(probe, is_explicit=True):
            raise VideoError(f"decord is unsafe with {reason}. Use the decoder auto")
        return "decord"
    prefers_decord = decoder == "auto" and not prefer_yuv
    return (
        "decord" if prefers_decord and not decord.get_unsupported_reason(probe, False) else "pyav"
    )


def iter_all_frames(path: Path, frame_rate: float | None, probe: Probe) -> Iterator[DecodedFrame]:
    """Every frame, decoded sequentially in this process."""
    backend = select_software_backend(probe, "pyav", prefer_yuv=False)
    request = DecodeRequest(path, frame_rate, replace(probe, segment=None), backend)
    return BACKENDS[backend].iter_frames(request)
