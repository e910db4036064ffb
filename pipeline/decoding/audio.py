"""A video's audio as 16 kHz mono samples, on the timeline of its frames."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.stream import Discard, Disposition
from numpy.typing import NDArray

from vidground.extractors.sampling import SAMPLE_RATE
from vidground.pipeline.decoding.backends.pyav import DISCONTINUITY_SECONDS
from vidground.pipeline.decoding.container import REPAIR_HINT, allows_discontinuities, open_stream
from vidground.pipeline.errors import VideoError

type Samples = NDArray[np.float32]

BLOCK_SAMPLES = 2**18  # 16 s, and a multiple of the voice activity detector's frame
MAX_DRIFT_SECONDS = 0.05  # between a frame's timestamp and the end of the previous frame
# A player skips a damaged packet. Stream copies often have one at each cut.
MAX_DAMAGED_PACKETS, MAX_DAMAGED_FRACTION = 4, 0.01


@dataclass(frozen=True)
class AudioRequest:
    """`origin_seconds` is the time on the file's clock that is zero on the video's timeline."""

    path: Path
    origin_seconds: float
    duration_seconds: float


def select_audio_stream(container: InputContainer) -> av.AudioStream | None:
    """The first default stream, or else the first."""
    return max(
        container.streams.audio,
        key=lambda stream: bool(stream.disposition & Disposition.default),
        default=None,
    )


def demux_stream(container: InputContainer, stream: av.stream.Stream) -> Iterator[av.Packet]:
    """The non-empty packets of `stream`. The other streams' data is not read."""
    for other in container.streams:
        if other.index != stream.index:
            other.discard = Discard.all
    return (packet for packet in container.demux(stream) if packet.size)


def iter_audio_blocks(request: AudioRequest) -> Iterator[Samples]:
    """Yield BLOCK_SAMPLES at a time, from zero to the video's end. Gaps are filled with zeros."""
    total_count = round(request.duration_seconds * SAMPLE_RATE)
    runs = _iter_resampled(request)
    position, samples = 0, np.zeros(0, np.float32)
    for block_start in range(0, total_count, BLOCK_SAMPLES):
        block = np.zeros(min(BLOCK_SAMPLES, total_count - block_start), np.float32)
        block_end = block_start + len(block)
        while position < block_end:
            start, end = max(position, block_start), min(position + len(samples), block_end)
            if start < end:
                overlap = samples[start - position : end - position]
                block[start - block_start : end - block_start] = overlap
            if position + len(samples) > block_end:
                break
            position, samples = next(runs, (total_count, samples))
        yield np.nan_to_num(block, copy=False).clip(-1, 1)
    for _ in runs:  # the damage check follows the last packet
        pass


def _iter_resampled(request: AudioRequest) -> Iterator[tuple[int, Samples]]:
    """Yield consecutive pieces of the audio, each with the index of its first sample."""
    resampler, input_format = None, None
    position, end_seconds, origin_seconds = 0, 0.0, request.origin_seconds

    def resample(frame: av.AudioFrame | None) -> Iterator[tuple[int, Samples]]:
        nonlocal position
        outputs: list[av.AudioFrame] = resampler.resample(frame) if resampler else []
        for output in outputs:
            yield position, np.frombuffer(output.planes[0], np.float32, output.samples)
            position += output.samples

    with open_stream(request.path) as (container, _):
        if (stream := select_audio_stream(container)) is None:
            return
        may_jump = allows_discontinuities(container)
        for frame in _decode_frames(container, stream):
            start_seconds = end_seconds if frame.time is None else frame.time - origin_seconds
            step_seconds = start_seconds - end_seconds
            if resampler and may_jump and not -1 < step_seconds <= DISCONTINUITY_SECONDS:
                origin_seconds += step_seconds
                start_seconds, step_seconds = end_seconds, 0
            frame_format = frame.format.name, frame.layout.name, frame.sample_rate
            if frame_format != input_format or abs(step_seconds) > MAX_DRIFT_SECONDS:
                yield from resample(None)
                resampler, input_format = _create_resampler(), frame_format
                position, end_seconds = round(start_seconds * SAMPLE_RATE), start_seconds
            end_seconds += frame.samples / frame.sample_rate
            frame.pts = None
            yield from resample(frame)
        yield from resample(None)


def _create_resampler() -> av.AudioResampler:
    # Without the option, a float downmix is not normalized and stereo would clip.
    return av.AudioResampler("flt", "mono", SAMPLE_RATE, options={"rematrix_maxval": "1"})


def _decode_frames(container: InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    if stream.codec_context is None:
        raise VideoError("FFmpeg has no decoder for its audio codec")
    packet_count, damaged_count = 0, 0
    for packet in demux_stream(container, stream):
        packet_count += 1
        try:
            yield from packet.decode()
        except av.FFmpegError:
            damaged_count += 1
    if damaged_count > max(MAX_DAMAGED_PACKETS, MAX_DAMAGED_FRACTION * packet_count):
        raise VideoError(
            f"{damaged_count} of its {packet_count} audio packets are damaged. {REPAIR_HINT}"
        )
