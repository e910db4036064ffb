"""Subtitles as spoken text: a video's subtitle track, and the cleanup of any subtitle's cues."""

import html
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition

from vidground.pipeline.decoding.audio import demux_stream, select_audio_stream
from vidground.pipeline.decoding.container import open_stream
from vidground.pipeline.errors import VideoError
from vidground.storage.transcripts import Cue

MAX_ROLLING_GAP_SECONDS = 0.1
HOLD_SECONDS = 0.05  # YouTube shows each finished line again for 0.01 s
MIN_ROLLING_FRACTION = 0.2  # of the cues

_TEXT_CODECS = {"ass", "mov_text", "srt", "ssa", "subrip", "text", "webvtt"}
_MARKUP = re.compile(
    r"<rt>[^<>]*</rt>|</?(?:[biusc]|v|font|span|lang|ruby|rt)(?:[ .][^<>]*)?>|<\d[\d:.]+>"
    r"|\{\\[^{}]*\}|\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1f\x7f-\x9f]",
    re.IGNORECASE,
)
_LINE_BREAK = re.compile(r"\n|\\N|<br ?/?>")
# Sound descriptions such as [Music], notes, the >> of a new speaker, and direction marks.
_NON_SPEECH = re.compile(
    r"\[[^\[\]]*\]|^[-\s]*\([^()]*\)\s*$|[♪♫\ufeff\u200e\u200f\u202a-\u202e]|>>+|\\h"
)


@dataclass(frozen=True)
class SubtitleRequest:
    """Its result is the track's cues, unprocessed. `AudioRequest` describes `origin_seconds`."""

    path: Path
    origin_seconds: float


def read_subtitle_track(request: SubtitleRequest) -> list[Cue]:
    with open_stream(request.path) as (container, _):
        if (stream := _select_subtitle_stream(container)) is None:
            return []
        cues = []
        for packet in demux_stream(container, stream):
            if packet.pts is None:
                continue
            start_seconds = float(packet.pts * packet.time_base) - request.origin_seconds
            end_seconds = start_seconds + float((packet.duration or 0) * packet.time_base)
            try:
                # An event is ReadOrder,Layer,Style,Name,MarginL,MarginR,MarginV,Effect,Text.
                texts = [event.ass.split(b",", 8)[-1] for event in stream.decode(packet)]
            except av.FFmpegError as error:
                raise VideoError(
                    f"its subtitle track is damaged or not UTF-8 at {start_seconds:.1f} s. To "
                    "ignore subtitles, pass -e transcript:subtitles=false"
                ) from error
            cues.append(Cue(start_seconds, end_seconds, b"\n".join(texts).decode(errors="ignore")))
        return cues


def _select_subtitle_stream(container: InputContainer) -> av.stream.Stream | None:
    """Prefer the audio's language. A forced track covers only foreign dialogue and signs."""
    audio = select_audio_stream(container)
    streams = [
        stream
        for stream in container.streams.subtitles
        if stream.codec_context
        and stream.codec_context.name in _TEXT_CODECS
        and not stream.disposition & (Disposition.forced | Disposition.comment)
    ]
    return max(
        streams,
        key=lambda stream: (
            bool(audio and stream.language == audio.language),
            bool(stream.disposition & Disposition.default),
        ),
        default=None,
    )


def normalize_cues(raw_cues: Iterable[Cue], duration_seconds: float) -> tuple[Cue, ...]:
    """Return each spoken line once, as plain text, sorted and clipped to the video."""
    cues = sorted(dict.fromkeys(raw_cues), key=lambda cue: cue.start_seconds)
    lines_by_cue = [_split_lines(cue.text) for cue in cues]
    repeated_counts = [0, *_count_repeated_lines(cues, lines_by_cue)][: len(cues)]
    # Rolling captions repeat a line above its successor, or alone for an instant. Any other
    # repetition was spoken.
    scroll_count = sum(
        0 < count < len(lines) or (count > 0 and cue.end_seconds - cue.start_seconds < HOLD_SECONDS)
        for cue, lines, count in zip(cues, lines_by_cue, repeated_counts, strict=True)
    )
    is_rolling = scroll_count >= MIN_ROLLING_FRACTION * len(cues)
    normalized_cues = []
    for cue, lines, count in zip(cues, lines_by_cue, repeated_counts, strict=True):
        new_lines = lines[count:] if is_rolling else lines
        text = " ".join(" ".join(_NON_SPEECH.sub(" ", line) for line in new_lines).split())
        start_seconds = round(max(cue.start_seconds, 0.0), 3)
        end_seconds = min(round(cue.end_seconds, 3), duration_seconds)
        if start_seconds < end_seconds and any(map(str.isalnum, text)):
            normalized_cues.append(Cue(start_seconds, end_seconds, text))
    return tuple(normalized_cues)


def _split_lines(text: str) -> list[str]:
    lines = (html.unescape(line).strip() for line in _LINE_BREAK.split(_MARKUP.sub("", text)))
    return [" ".join(line.split()) for line in lines if line]


def _count_repeated_lines(cues: list[Cue], lines_by_cue: list[list[str]]) -> Iterator[int]:
    """For each cue but the first, how many of its first lines end the cue that it continues."""
    for (previous, previous_lines), (cue, lines) in pairwise(zip(cues, lines_by_cue, strict=True)):
        is_adjacent = cue.start_seconds - previous.end_seconds <= MAX_ROLLING_GAP_SECONDS
        counts = (count for count in (3, 2, 1) if count <= len(lines) and is_adjacent)
        yield next((count for count in counts if lines[:count] == previous_lines[-count:]), 0)
