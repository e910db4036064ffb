"""Transcoding of time ranges into clips, browser segments and thumbnails, with ffmpeg.

Times are on the store's timeline, which holds the first and last frames where audio extends it.
"""

import math
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import av
import ffmpeg
from av.stream import Disposition
from imageio_ffmpeg import get_ffmpeg_exe

from vidground.extractors.sampling import Resize
from vidground.pipeline.decoding.backends.image_sequence import (
    list_frame_files,
    probe_directory,
    read_image,
)
from vidground.pipeline.decoding.container import (
    allows_discontinuities,
    decode_stream,
    get_container_crop,
    get_format_name,
    get_frame_period_seconds,
    open_stream,
)
from vidground.pipeline.decoding.frames import Geometry
from vidground.pipeline.decoding.probe import (
    HDR_TRANSFERS,
    Probe,
    get_geometry,
    probe_file,
    read_lead_seconds,
)
from vidground.pipeline.errors import InputError, VideoError
from vidground.pipeline.videos.discovery import VideoFile
from vidground.storage.records import TIME_TOLERANCE_SECONDS, VideoRecord

_BROWSER_CODECS = {"h264", "vp8", "vp9", "av1"}
_MEDIA_TYPES = {"mov": "video/mp4", "matroska": "video/webm"}
_INDEXED_CONTAINERS = {"mov", "matroska", "avi", "flv", "asf"}
# A seek can overshoot its target: by a few frames with an index, by a keyframe interval without.
INDEXED_PREROLL_SECONDS, UNINDEXED_PREROLL_SECONDS = 0.5, 15
# ffmpeg-python cannot hash a path that is not UTF-8, so paths are inserted after compilation.
_INPUT_PLACEHOLDER, _OUTPUT_PLACEHOLDER = "{input}", "{output}"
MAX_FPS = 120
MAX_OVERRUN_SECONDS = 1  # a start this far past the end still gives the last frame


@dataclass(frozen=True)
class EncodingProfile:
    """ffmpeg output options. The output has no audio stream if `audio_options` is None."""

    video_options: dict[str, Any]
    audio_options: dict[str, Any] | None
    max_height: int | None = None


CLIP = EncodingProfile(
    {"f": "mp4", "vcodec": "libx264", "crf": 18, "preset": "veryfast", "movflags": "+faststart"},
    {"acodec": "aac"},
)
# Royalty-free codecs. FLAC frames are independent, so separately encoded segments join without a
# gap. Opus is silent for up to 40 ms at each join.
SEGMENT = EncodingProfile(
    {"f": "mp4", "movflags": "frag_keyframe+empty_moov+default_base_moof"}
    | {"vcodec": "libvpx-vp9", "deadline": "realtime", "cpu-used": 8, "b:v": "2M"},
    {"acodec": "flac", "sample_fmt": "s16", "ac": 2, "ar": 48000},
    max_height=480,
)
THUMBNAIL = EncodingProfile(
    {"f": "mjpeg", "frames:v": 1, "q:v": 4, "pix_fmt": "yuvj420p"}, None, 120
)


class Transcoder(ABC):
    """Transcodes time ranges of one video. Opening decodes only the first frame. Thread-safe.

    `media_type` is None unless a browser can play the original file on the store's timeline.
    """

    geometry: Geometry
    fps: float
    has_audio = False
    is_hdr = False
    media_type: str | None = None

    def __init__(self, path: Path) -> None:
        self.path = path

    def render(self, start_seconds: float, end_seconds: float, profile: EncodingProfile) -> bytes:
        with TemporaryDirectory() as temporary_directory:
            self.write(start_seconds, end_seconds, profile, Path(temporary_directory, "rendered"))
            return Path(temporary_directory, "rendered").read_bytes()

    def write(
        self, start_seconds: float, end_seconds: float, profile: EncodingProfile, output_path: Path
    ) -> None:
        """Encode at a constant frame rate, from the frame displayed at `start_seconds`."""
        if not 0 <= start_seconds < end_seconds:
            raise InputError(f"Cannot cut from {start_seconds} s to {end_seconds} s.")
        end_seconds = self._clip_to_duration(end_seconds)
        if start_seconds > end_seconds + MAX_OVERRUN_SECONDS:
            raise VideoError(
                f"Cannot cut {self.path} at {start_seconds:.1f} s: it ends at {end_seconds:.1f} s."
            )
        video, audio, stdin_chunks = self._create_streams(start_seconds, end_seconds)
        seconds = f"{max(end_seconds - start_seconds, 1 / self.fps):.6f}"
        scale = min(1, (profile.max_height or self.geometry.height) / self.geometry.height)
        size = (
            max(2, int(n * scale) // 2 * 2) for n in (self.geometry.width, self.geometry.height)
        )
        # tpad holds the last frame, and needs a frame rate. start_time holds the first.
        video = video.filter("fps", self.fps, round="up", eof_action="pass")
        video = video.filter("tpad", stop=-1, stop_mode="clone")
        video = video.filter("fps", self.fps, start_time=0).trim(end=seconds)
        color_options = {}
        if self.is_hdr:  # tone-mapped without mastering metadata, as the decoders do
            video = video.filter("sidedata", mode="delete")
            color_options = {"out_transfer": "bt709", "out_primaries": "bt709"}
            color_options["out_color_matrix"] = "bt470bg"  # the only one that JPEG supports
        streams = [video.filter("scale", *size, **color_options).filter("setsar", 1)]
        options = {"pix_fmt": "yuv420p", "map_metadata": -1, "map_chapters": -1}
        options |= profile.video_options
        if audio is not None and profile.audio_options:
            # Pad with silence if the audio starts late or ends early.
            audio = audio.filter("atrim", start=0).filter("aresample", first_pts=0, **{"async": 1})
            streams.append(audio.filter("apad").filter("atrim", end=seconds))
            options |= profile.audio_options
        command = ffmpeg.output(*streams, _OUTPUT_PLACEHOLDER, **options)
        command = command.global_args("-v", "error", "-abort_on", "empty_output_stream")
        urls = {_INPUT_PLACEHOLDER: f"file:{self.path}", _OUTPUT_PLACEHOLDER: f"file:{output_path}"}
        arguments = command.compile(get_ffmpeg_exe(), overwrite_output=True)
        error_message = _run_ffmpeg([urls.get(item, item) for item in arguments], stdin_chunks)
        if error_message:
            raise VideoError(f"Cannot cut {self.path} at {start_seconds:.1f} s: {error_message}")

    @abstractmethod
    def _clip_to_duration(self, seconds: float) -> float: ...

    @abstractmethod
    def _create_streams(
        self, start_seconds: float, end_seconds: float
    ) -> tuple[Any, Any, Iterable[bytes]]:
        """Return the video and audio streams, offset by `start_seconds`, and the stdin data."""


class _FileTranscoder(Transcoder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with open_stream(path) as (container, stream):
            first_frame = next(decode_stream(container, stream), None)
            if first_frame is None:
                raise VideoError("its video stream has no frames")
            self.geometry = get_geometry(first_frame, stream)
            self.fps = min(1 / get_frame_period_seconds(stream), MAX_FPS)
            self.is_hdr = first_frame.color_trc in HDR_TRANSFERS
            audio_stream = max(
                (audio for audio in container.streams.audio if audio.codec_context),
                key=lambda audio: bool(audio.disposition & Disposition.default),
                default=None,
            )
            self.has_audio = audio_stream is not None
            self._stream_indices = str(stream.index), audio_stream and str(audio_stream.index)
            self._container_format = get_format_name(container)
            self._file_start_seconds = (container.start_time or 0) / av.time_base
            is_avi = self._container_format == "avi"  # it has no pts
            timestamp = first_frame.dts if is_avi else first_frame.pts
            self._lead_seconds = read_lead_seconds(path, first_frame)
            # The timeline's zero, on the file's clock.
            self._origin_seconds = (
                float((timestamp or 0) * (stream.time_base or 0)) - self._lead_seconds
            )
            self._header_end_seconds = (container.duration or 0) / av.time_base
            self._is_seekable = self._container_format in _INDEXED_CONTAINERS
            self._video_end_seconds = math.inf
            if allows_discontinuities(container):  # only a full scan shows whether there are any
                probe = self._probe
                self._video_end_seconds = probe.expected_seconds - probe.tail_seconds
                header_seconds = float((stream.duration or 0) * (stream.time_base or 0))
                frame_seconds = self._video_end_seconds - self._lead_seconds
                self._is_seekable = abs(frame_seconds - header_seconds) < 1
            if (
                stream.codec_context.codec.canonical_name in _BROWSER_CODECS
                and first_frame.format.name in {"yuv420p", "yuvj420p"}
                and len(container.streams.video) == 1
                and get_container_crop(stream) is None  # browsers differ in applying it
                and container.duration
                and abs(self._origin_seconds) < 0.5 / self.fps  # browsers show the file's clock
            ):
                self.media_type = _MEDIA_TYPES.get(self._container_format)

    @cached_property
    def _probe(self) -> Probe:
        """It reads the whole file, so indexed containers use it only for times at their end."""
        return probe_file(self.path)

    def _clip_to_duration(self, seconds: float) -> float:
        if seconds <= self._header_end_seconds:
            return seconds
        if self._probe.has_packet_times:
            return min(seconds, self._probe.expected_seconds)
        return min(seconds, max(self._probe.expected_seconds, self._header_end_seconds))

    def _create_streams(
        self, start_seconds: float, end_seconds: float
    ) -> tuple[Any, Any, Iterable[bytes]]:
        # A new filter graph, as at a change of resolution, would reset the timestamps.
        options = {"f": self._container_format, "protocol_whitelist": "file", "reinit_filter": 0}
        offset_seconds = start_seconds + TIME_TOLERANCE_SECONDS
        relative_origin_seconds = self._origin_seconds - self._file_start_seconds
        if self._is_seekable:
            has_index = self._container_format in _INDEXED_CONTAINERS
            preroll_seconds = INDEXED_PREROLL_SECONDS if has_index else UNINDEXED_PREROLL_SECONDS
            seek_seconds = min(start_seconds, self._video_end_seconds) - preroll_seconds
            options["copyts"] = None
            if seek_seconds > self._lead_seconds + 1:  # a seek to the very first frames can fail
                options["ss"] = f"{relative_origin_seconds + seek_seconds:.6f}"
                options["noaccurate_seek"] = None
            video_pts = audio_pts = f"PTS-({self._origin_seconds + offset_seconds:.6f})/TB"
        else:  # timestamps are discontinuous or missing, so decode from the start
            video_pts = f"PTS-STARTPTS-({offset_seconds - self._lead_seconds:.6f})/TB"
            audio_pts = f"PTS-({relative_origin_seconds + offset_seconds:.6f})/TB"
        source = ffmpeg.input(_INPUT_PLACEHOLDER, **options)
        video_index, audio_index = self._stream_indices
        return (
            source[video_index].filter("settb", "AVTB").filter("setpts", video_pts),
            source[audio_index].filter("asetpts", audio_pts) if audio_index else None,
            (),
        )


class _ImageSequenceTranscoder(Transcoder):
    def __init__(self, path: Path, frame_rate: float) -> None:
        super().__init__(path)
        self.geometry, self.fps = probe_directory(path, frame_rate).geometry, frame_rate
        self._frame_files = list_frame_files(path)

    def _clip_to_duration(self, seconds: float) -> float:
        return min(seconds, len(self._frame_files) / self.fps)

    def _create_streams(
        self, start_seconds: float, end_seconds: float
    ) -> tuple[Any, Any, Iterable[bytes]]:
        first_index = int((start_seconds + TIME_TOLERANCE_SECONDS) * self.fps)
        first_index = min(first_index, len(self._frame_files) - 1)

        def iter_frames() -> Iterator[bytes]:
            for file in self._frame_files[first_index : int(end_seconds * self.fps) + 1]:
                yield self.geometry.transform_frame(read_image(file), Resize()).tobytes()

        size = f"{self.geometry.width}x{self.geometry.height}"
        source = ffmpeg.input("pipe:", f="rawvideo", pix_fmt="rgb24", s=size, framerate=self.fps)
        return source, None, iter_frames()


def open_transcoder(record: VideoRecord) -> Transcoder:
    """Open the video of `record`, after checking that its digest is unchanged."""
    path = Path(record.path)
    video = VideoFile(record.video_id, path, record.size_bytes, record.frame_rate)
    try:
        if video.create_record(record).digest != record.digest:
            raise VideoError("it has changed since its features were extracted")
        if record.frame_rate:
            return _ImageSequenceTranscoder(path, record.frame_rate)
        return _FileTranscoder(path)
    except VideoError as error:
        raise VideoError(
            f"Cannot use {path}: {error}. Run `vidground extract` on its current path."
        ) from error


def _run_ffmpeg(command: list[str], stdin_chunks: Iterable[bytes]) -> str | None:
    """Run `command`, and return the last line of its stderr if it fails."""
    with TemporaryFile() as log_file:  # a pipe could fill and block while frames are written
        with (
            suppress(BrokenPipeError),  # ffmpeg needs no more frames, or has failed
            subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log_file) as process,
        ):
            assert process.stdin
            process.stdin.writelines(stdin_chunks)
        if process.wait() == 0:
            return None
        log_file.seek(0)
        lines = log_file.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else f"ffmpeg exited with code {process.returncode}"
