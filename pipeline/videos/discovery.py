"""Discovery of the videos under input paths, and digests of their content."""

import heapq
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from blake3 import blake3

from vidground.extractors import digests
from vidground.pipeline.decoding.backends.image_sequence import is_frame_name, list_frame_files
from vidground.pipeline.errors import InputError, VideoError
from vidground.storage.records import VideoRecord

log = logging.getLogger("vidground.videos")

EXTENSIONS = frozenset(
    ".3g2 .3gp .264 .265 .asf .avi .divx .dv .f4v .flv .gif .h264 .h265 .hevc .ivf .m2t .m2ts .m2v "  # noqa: SIM905
    ".m4v .mjpeg .mkv .mod .mov .mp4 .mpeg .mpg .mts .mxf .nut .ogv .qt .rm .rmvb .ts .vob .webm "
    ".wmv .y4m".split()
)
# Hidden files such as macOS's ._clip.mp4, but not the title "...Baby One More Time".
_HIDDEN_NAME = re.compile(r"\.[^.]")


@dataclass(frozen=True)
class VideoFile:
    """A video file or, if `frame_rate` is set, a directory of numbered images.

    `cached_record` is an earlier result of `create_record`, so that the file is hashed only once.
    """

    id: str
    path: Path
    size_bytes: int
    frame_rate: float | None = None
    cached_record: VideoRecord | None = field(default=None, compare=False, repr=False)

    def create_record(self, stored_record: VideoRecord | None) -> VideoRecord:
        """Return the current record. The content is hashed only if the signature has changed."""
        try:
            files = list_frame_files(self.path) if self.frame_rate else [self.path]
            if not files[0].is_file():
                raise VideoError("it is missing, or not a regular file")
            signature = digests.compute_stat_signature(files)
            cached_digests = (
                record.digest
                for record in (stored_record, self.cached_record)
                if record and (record.signature, record.frame_rate) == (signature, self.frame_rate)
            )
            digest = next(cached_digests, None) or self._compute_digest(files)
        except OSError as error:
            raise VideoError(f"it cannot be read ({error.strerror})") from error
        return VideoRecord(
            self.id, str(self.path), digest, signature, self.size_bytes, self.frame_rate
        )

    def _compute_digest(self, files: list[Path]) -> str:
        digest = digests.compute_content_digest(files)
        if self.frame_rate:  # the same images at another rate are another video
            return blake3(f"{digest}@{self.frame_rate}".encode()).hexdigest()
        return digest


def find_videos(
    paths: Iterable[Path], frame_rate: float | None = None, use_relative_ids: bool = False
) -> list[VideoFile]:
    """Return the files in `paths` and the videos under its directories, without duplicates.

    With `use_relative_ids`, an id includes the path from the deepest directory that contains all
    of `paths`.
    """
    videos, directories = [], set()
    for input_path in paths:
        path = Path(os.path.abspath(input_path.expanduser()))  # noqa: PTH100 (keeps symlink names)
        if not os.path.lexists(path):
            raise InputError(f"There is no file or directory at {input_path}.")
        path_videos = (
            list(_walk_videos(path, frame_rate)) if path.is_dir() else [_create_video(path)]
        )
        directories.add(path.parent if any(video.path == path for video in path_videos) else path)
        videos += path_videos
    if use_relative_ids and videos:
        root = os.path.commonpath(directories)
        videos = [
            replace(video, id=(video.path.parent.relative_to(root) / video.id).as_posix())
            for video in videos
        ]
    videos_by_key: dict[tuple[str, str], VideoFile] = {}
    for video in videos:
        videos_by_key.setdefault((video.id, os.path.realpath(video.path)), video)
    return sorted(videos_by_key.values(), key=lambda video: (video.id, video.path))


def _create_video(path: Path) -> VideoFile:
    return VideoFile(path.stem, path, _get_size_bytes(path))


def _get_size_bytes(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # such as a broken link; `create_record` reports the error
        return 0


def _walk_videos(root: Path, frame_rate: float | None) -> Iterator[VideoFile]:
    def raise_listing_error(error: OSError) -> None:
        raise InputError(f"Cannot list the directory {error.filename}: {error.strerror}.")

    visited, image_directories, partial_downloads = set(), [], []
    for name, subdirectories, names in os.walk(root, onerror=raise_listing_error, followlinks=True):
        if (real_path := os.path.realpath(name)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(
            c for c in subdirectories if not _HIDDEN_NAME.match(c) and c != "lost+found"
        )
        names = [n for n in names if not _HIDDEN_NAME.match(n)]
        if "zarr.json" in names:  # a store has many directories and no videos
            subdirectories.clear()
        directory = Path(name)
        files = [directory / n for n in names if Path(n).suffix.lower() in EXTENSIONS]
        yield from map(_create_video, files)
        partial_downloads += [directory / n for n in names if n.endswith((".part", ".crdownload"))]
        if not files and (frames := [directory / n for n in names if is_frame_name(n)]):
            if frame_rate:
                yield VideoFile(
                    directory.name, directory, sum(map(_get_size_bytes, frames)), frame_rate
                )
            else:
                image_directories.append(directory)
    if partial_downloads:
        log.warning(
            "Skipping unfinished downloads (%d), such as %s.",
            len(partial_downloads),
            partial_downloads[0],
        )
    if image_directories:
        log.warning(
            "Skipping directories of numbered images (%d), such as %s. To read them as videos, "
            "pass --frame-rate.",
            len(image_directories),
            image_directories[0],
        )


def validate_unique_ids(videos: Sequence[VideoFile]) -> None:
    videos_by_id: dict[str, VideoFile] = {}
    for video in videos:
        if (other := videos_by_id.setdefault(video.id, video)) is not video:
            hint = (
                "A video's id omits the extension, so rename or exclude one of them."
                if other.path.parent == video.path.parent
                else "Pass --ids relative-path to include the directories in the ids."
            )
            raise InputError(
                f"Two videos have the id {video.id!r}: {other.path} and {video.path}. {hint}"
            )


def sort_largest_first(videos: Iterable[VideoFile]) -> list[VideoFile]:
    return sorted(videos, key=lambda video: (-video.size_bytes, video.id))


def select_shard(videos: Sequence[VideoFile], index: int, count: int) -> list[VideoFile]:
    """Return shard `index` of `count`, balanced by size. It depends only on ids and sizes."""
    loads = [(0, shard) for shard in range(min(count, len(videos)))]
    shard_videos = []
    for video in sort_largest_first(videos):
        load, shard = loads[0]
        heapq.heapreplace(loads, (load + max(video.size_bytes, 1), shard))
        if shard == index:
            shard_videos.append(video)
    return shard_videos
