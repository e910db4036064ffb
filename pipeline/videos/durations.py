"""Videos' durations and other properties, read in decoder processes that may crash or hang."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from queue import SimpleQueue

from vidground.pipeline.decoding.worker.client import DecoderProcess
from vidground.pipeline.errors import NoVideoStreamError, VideoError
from vidground.pipeline.videos.discovery import VideoFile

HEADER_TIMEOUT_SECONDS = 10
VIDEOS_PER_PROCESS = 64  # amortizes a process's start
MAX_PROCESSES = 8
TOLERANCE_SECONDS, RELATIVE_TOLERANCE = 2.0, 0.05  # of an annotated duration; the larger applies


def map_with_decoders[Item, Result](
    function: Callable[[DecoderProcess, Item], Result],
    items: Sequence[Item],
    timeout_seconds: float,
    items_per_process: int = VIDEOS_PER_PROCESS,
) -> list[Result]:
    """Apply `function` to `items` concurrently, each time with an idle decoder process."""
    if not items:
        return []
    process_count = min(len(items) // items_per_process + 1, MAX_PROCESSES)
    idle_decoders: SimpleQueue[DecoderProcess] = SimpleQueue()

    def call_with_decoder(item: Item) -> Result:
        decoder = idle_decoders.get()
        try:
            return function(decoder, item)
        finally:
            idle_decoders.put(decoder)

    with ExitStack() as stack:
        for _ in range(process_count):
            idle_decoders.put(stack.enter_context(closing(DecoderProcess(timeout_seconds))))
        with ThreadPoolExecutor(process_count) as pool:
            return list(pool.map(call_with_decoder, items))


def read_durations(videos: Sequence[VideoFile]) -> tuple[dict[str, float], dict[str, str]]:
    """Return seconds by video id, and the reason for each video whose header is unreadable."""
    results = map_with_decoders(_read_header_seconds, videos, HEADER_TIMEOUT_SECONDS)
    seconds_by_id: dict[str, float] = {}
    reasons_by_id: dict[str, str] = {}
    for video, result in zip(videos, results, strict=True):
        if isinstance(result, VideoError):
            reasons_by_id[video.id] = str(result)
        else:
            seconds_by_id[video.id] = result
    return seconds_by_id, dict(sorted(reasons_by_id.items()))


def find_audio_only(videos: Sequence[VideoFile]) -> list[VideoFile]:
    """Return those of `videos` that open, but have no video stream."""
    results = map_with_decoders(_read_header_seconds, videos, HEADER_TIMEOUT_SECONDS)
    return [
        video
        for video, result in zip(videos, results, strict=True)
        if isinstance(result, NoVideoStreamError)
    ]


def describe_duration_mismatch(seconds: float, annotated_seconds: float | None) -> str | None:
    """Return None unless the durations differ by more than rounding and re-encoding explain."""
    if not annotated_seconds or math.isclose(
        seconds, annotated_seconds, rel_tol=RELATIVE_TOLERANCE, abs_tol=TOLERANCE_SECONDS
    ):
        return None
    return f"it lasts {seconds:.1f} s, but is annotated as {annotated_seconds:.1f} s"


def validate_annotated_duration(seconds: float, annotated_seconds: float | None) -> None:
    """Raise VideoError if the video lacks part of its annotated duration."""
    mismatch = describe_duration_mismatch(seconds, annotated_seconds)
    if mismatch and seconds < (annotated_seconds or 0):
        raise VideoError(
            f"{mismatch}, so it is truncated or another edit. Download it again, correct the "
            "annotations, or extract it without them"
        )


def _read_header_seconds(decoder: DecoderProcess, video: VideoFile) -> float | VideoError:
    try:
        return decoder.read_header_seconds(video.path, video.frame_rate)
    except VideoError as error:
        return error
