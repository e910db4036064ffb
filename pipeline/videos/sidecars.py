"""Subtitle files beside a video: NAME.srt, NAME.vtt, or yt-dlp's NAME.LANGUAGE.vtt."""

import codecs
import os
import re
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from blake3 import blake3

from vidground.pipeline.errors import VideoError
from vidground.pipeline.videos.discovery import EXTENSIONS
from vidground.storage.records import Entry, FeatureSet
from vidground.storage.transcripts import TRANSCRIPT_SET_NAME, Cue

MAX_SIDECAR_BYTES = 32 << 20
MIN_CACHED_LISTING_AGE_SECONDS = 2  # within its clock's tick, a directory's mtime may not change

CHAPTERS_HEADER = "WEBVTT - chapters by vidground"  # the first line of `segment --out`

_SUFFIXES = (".srt", ".vtt")
_TAGGED_STEM = re.compile(r"(.+?)\.([a-z]{2,3}(?:[-_][\w-]+)?)(?:\.(?:sdh|cc))?", re.IGNORECASE)
_TIME = r"(?:(\d{1,4}):)?([0-5]?\d):([0-5]?\d)(?:[.,](\d{1,6}))?"
_TIMING_LINE = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}(?:\s|$)")
_TIMING_LINE_START = re.compile(r"\s*-?\d+[:.,]\d.*-->|\s*\d+:\d\d:\d\d[.,]\d+\s*[-\u2013\u2014]")
_IGNORE_HINT = "or pass -e transcript:subtitles=false"


@dataclass(frozen=True)
class Sidecar:
    """`tag` is the file name's language tag in lower case, such as en-us."""

    path: Path
    tag: str | None

    @property
    def language(self) -> str | None:
        return self.tag and re.split("[-_]", self.tag)[0]

    def has_chapters(self) -> bool:
        with suppress(OSError), self.path.open("rb") as file:  # `read_bytes` reports the error
            return CHAPTERS_HEADER.encode() in file.readline(100)
        return False

    def read_bytes(self) -> bytes:
        try:
            if self.path.stat().st_size > MAX_SIDECAR_BYTES:
                raise VideoError(
                    f"{self.path} exceeds {MAX_SIDECAR_BYTES >> 20} MB. Remove it, {_IGNORE_HINT}"
                )
            return self.path.read_bytes()
        except OSError as error:
            raise VideoError(f"{self.path} cannot be read ({error.strerror})") from error


def find_sidecar(video_path: Path, feature_set: FeatureSet) -> Sidecar | None:
    """Return the file that `feature_set` reads: in its language, or else the likeliest original."""
    if feature_set.name != TRANSCRIPT_SET_NAME or not feature_set.settings.get("subtitles"):
        return None
    language, directory = feature_set.settings.get("language"), video_path.parent
    try:
        modified_seconds = directory.stat().st_mtime
        is_recent = time.time() - modified_seconds < MIN_CACHED_LISTING_AGE_SECONDS
        list_sidecars = _list_sidecars.__wrapped__ if is_recent else _list_sidecars
        sidecars_by_stem = list_sidecars(directory, modified_seconds)
    except OSError as error:
        raise VideoError(f"its directory cannot be listed ({error.strerror})") from error
    sidecars = sidecars_by_stem.get(video_path.name if video_path.is_dir() else video_path.stem, [])

    def get_rank(sidecar: Sidecar) -> tuple[object, ...]:
        is_original = (sidecar.tag or "").endswith("-orig")  # YouTube's untranslated captions
        return (
            sidecar.language != language,
            not is_original,
            sidecar.language != "en",
            len(sidecar.path.name),
            sidecar.path.name,
        )

    candidates = (s for s in sidecars if not language or s.language in (language, None))
    return next((s for s in sorted(candidates, key=get_rank) if not s.has_chapters()), None)


@lru_cache(maxsize=64)
def _list_sidecars(directory: Path, modified_seconds: float) -> dict[str, list[Sidecar]]:
    """Return the sidecars by their video's stem. `modified_seconds` is part of the cache key."""
    with os.scandir(directory) as entries:
        names = [os.path.splitext(e.name) for e in entries if e.is_file()]  # noqa: PTH122 (faster)
    video_stems = {stem for stem, suffix in names if suffix.lower() in EXTENSIONS}
    sidecars_by_stem = defaultdict(list)
    for stem, suffix in names:
        if suffix.lower() in _SUFFIXES:
            match = None if stem in video_stems else _TAGGED_STEM.fullmatch(stem)
            video_stem, tag = (match[1], match[2].lower()) if match else (stem, None)
            sidecars_by_stem[video_stem].append(Sidecar(directory / (stem + suffix), tag))
    return dict(sidecars_by_stem)


def has_changed_sidecar(entry: Entry, video_path: Path, feature_set: FeatureSet) -> bool:
    """Whether the video has another sidecar than `entry` read. A removed one is no change."""
    try:
        if (sidecar := find_sidecar(video_path, feature_set)) is None:
            return False
        stored_digest = (entry.transcript or {}).get("sidecar_digest")
        return compute_sidecar_digest(sidecar.read_bytes()) != stored_digest
    except VideoError:  # the engine gets the same error, and records it
        return True


def compute_sidecar_digest(data: bytes) -> str:
    return blake3(data).hexdigest()


def parse_sidecar(data: bytes, path: Path) -> list[Cue]:
    """Parse SubRip or WebVTT into unprocessed cues.

    FFmpeg's demuxers are not used, since they drop the cues after a malformed line silently.
    """
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        lines = re.split(r"\r*\n|\r", data.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise VideoError(f"{path} is not UTF-8. Save it as UTF-8, {_IGNORE_HINT}") from error
    is_webvtt = lines[0].startswith("WEBVTT")
    blocks: list[tuple[float, float, list[str]]] = []
    for number, line in enumerate(lines, 1):
        if match := _TIMING_LINE.match(line):
            start, end = _parse_time(*match.groups()[:4]), _parse_time(*match.groups()[4:])
            if end < start:
                raise VideoError(f"line {number} of {path} ends before it starts: {line!r:.80}")
            if not is_webvtt and blocks and "".join(blocks[-1][2][-1:]).strip().isdecimal():
                blocks[-1][2].pop()  # this cue's number
            blocks.append((start, end, []))
        elif _TIMING_LINE_START.match(line[:80]):
            raise VideoError(
                f"line {number} of {path} is not a time range such as "
                f"00:01:02.500 --> 00:01:04.000: {line!r:.80}"
            )
        elif blocks:
            blocks[-1][2].append(line)
    if not blocks and not is_webvtt and any(map(str.strip, lines)):
        raise VideoError(f"{path} is not a SubRip or WebVTT file. Remove it, {_IGNORE_HINT}")
    return [
        Cue(start, end, "\n".join(_select_text_lines(block, is_webvtt)))
        for start, end, block in blocks
    ]


def _select_text_lines(lines: list[str], is_webvtt: bool) -> list[str]:
    """In WebVTT, a comment or the next cue's identifier may follow the text and an empty line."""
    if not is_webvtt:
        return lines
    is_padded = bool(lines) and lines[0].isspace()  # as in YouTube's automatic captions
    return list(takewhile(str.strip, lines[is_padded:]))


def _parse_time(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> float:
    return 3600 * int(hours or 0) + 60 * int(minutes) + float(f"{seconds}.{fraction or 0}")
