"""Match the video ids of annotation files to video file names."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from vidground.pipeline.annotations import Annotations
from vidground.pipeline.errors import InputError
from vidground.pipeline.videos.discovery import EXTENSIONS
from vidground.storage.backends.base import PathLike
from vidground.storage.store import Store

log = logging.getLogger("vidground")

# A numeric suffix is not an extension: ids such as "NUsG9BgSes0_210.0_360.264" end in a time.
_EXTENSIONS = {suffix for suffix in EXTENSIONS if not suffix[1:].isdigit()} | {".npy", ".npz"}
_EXTENSIONS |= {".", ".null", ".3gpp"}  # 2% of DiDeMo's ids end in these
_EMBEDDED_ID_PATTERNS = (
    # yt-dlp: "Title [id]", or "Title [id].f137" if left unmerged.
    re.compile(r"\[([\w-]{5,})\](?:\.f\d+)?$"),
    # youtube-dl: "Title-id". Both may contain dashes, so the id is found by its fixed length.
    re.compile(r"(?:^|-)([A-Za-z0-9_-]{11})(?:\.f\d+)?$"),
    re.compile(r"^(s\d+-d\d+)-cam-\d+$"),  # TACoS's videos, as distributed by MPII Cooking
)
_ABSOLUTE_PATH = re.compile(r"/|~|\w+:/")  # also C:/ and URLs
_MAX_LISTED_CONFLICTS = 5
_MAX_LISTED_IDS = 20


def match_ids(
    annotation_ids: Annotations | Iterable[str],
    video_ids: Iterable[str],
    *,
    paths: Store | Mapping[str, PathLike] | None = None,
) -> dict[str, str]:
    """Return {annotation id: video id} in input order, omitting ids that match no video.

    Precedence: an equal name; equal except for directory or extension; equal except for a `v_`
    prefix; a name that embeds the id, as downloaders write it. Matching is case-sensitive, like
    YouTube's ids. An id with a directory does not match a video from another directory, as given
    by the video's id or by `paths`: each video's file by id, or the store that records them.

    Raises:
        InputError: an id matches several videos equally, or ids of different files match one video.
    """
    if isinstance(annotation_ids, Annotations):
        annotation_ids = annotation_ids.video_ids
    requested_ids = list(dict.fromkeys(annotation_ids))
    videos = dict.fromkeys(video_ids)
    requested_names = {_split_id(annotation_id)[1] for annotation_id in requested_ids}

    videos_by_name: dict[str, list[str]] = defaultdict(list)
    videos_by_embedded_id: dict[str, list[str]] = defaultdict(list)
    for video_id in videos:
        name = _split_id(video_id)[1]
        videos_by_name[name].append(video_id)
        if name not in requested_names:
            for embedded_id in {
                match[1] for pattern in _EMBEDDED_ID_PATTERNS if (match := pattern.search(name))
            }:
                videos_by_embedded_id[embedded_id].append(video_id)

    def iter_candidates(annotation_id: str) -> Iterator[list[str]]:
        name = _split_id(annotation_id)[1]
        variants = (name.removeprefix("v_"), f"v_{name}")
        yield videos_by_name.get(name, [])
        # A video that has its own annotation id never matches another id.
        yield [
            video
            for variant in variants
            if variant not in requested_names
            for video in videos_by_name.get(variant, [])
        ]
        yield videos_by_embedded_id.get(name, [])
        yield videos_by_embedded_id.get(variants[0], [])

    rejected_paths: dict[str, str] = {}

    def is_compatible(annotation_id: str, video_id: str) -> bool:
        if not (directory := _split_id(annotation_id)[0]):
            return True
        path = _get_path(video_id, paths)
        if _directories_conflict(directory, _split_id(path)[0]):
            rejected_paths[annotation_id] = path
            return False
        return True

    def find_candidates(annotation_id: str) -> list[str]:
        if annotation_id in videos:
            return [annotation_id]
        for group in iter_candidates(annotation_id):
            if compatible_ids := [video for video in group if is_compatible(annotation_id, video)]:
                return compatible_ids
        return []

    candidates = {annotation_id: find_candidates(annotation_id) for annotation_id in requested_ids}
    if unpaired_ids := [key for key in rejected_paths if not candidates[key]]:
        log.warning(
            "Annotation ids that name another directory than their video's (%d) are not matched, "
            "such as %r and %s. If they are the same video, remove the directory from the id.",
            len(unpaired_ids),
            unpaired_ids[0],
            rejected_paths[unpaired_ids[0]],
        )
    _raise_on_conflicts(
        [
            f"{key!r} matches {_format_names(ids)}"
            for key, ids in candidates.items()
            if len(ids) > 1
        ],
        "Keep one video per id, or rename the correct one to exactly that id.",
    )
    matches = {annotation_id: ids[0] for annotation_id, ids in candidates.items() if ids}
    _raise_on_conflicts(
        list(_describe_shared_videos(matches)),
        "Give each video a unique name, regardless of directory and extension.",
    )
    return matches


def _split_id(identifier: str) -> tuple[str, str, str]:
    """Split "clips/a.MP4" into ("clips", "a", ".mp4"). NFC, as macOS decomposes accents."""
    directory, _, name = unicodedata.normalize("NFC", identifier).replace("\\", "/").rpartition("/")
    stem, _, suffix = name.rpartition(".")
    extension = f".{suffix.lower()}"
    return (
        (directory, stem, extension) if stem and extension in _EXTENSIONS else (directory, name, "")
    )


def _get_path(video_id: str, paths: Store | Mapping[str, PathLike] | None) -> str:
    """Return the video's id if that has a directory or the path is unknown, else its path."""
    if paths is None or _split_id(video_id)[0]:
        return video_id
    if isinstance(paths, Store):
        record = paths.get_video_record(video_id)
        return record.path if record else video_id
    return str(paths.get(video_id, video_id))


def _directories_conflict(annotated_directory: str, video_directory: str) -> bool:
    """Return whether the directories differ, compared from the innermost while both have names.

    An absolute `annotated_directory` may be from another machine, so only its last name counts.
    """
    annotated_names, video_names = (
        [name for name in reversed(directory.casefold().split("/")) if name.strip(".")]
        for directory in (annotated_directory, video_directory)
    )
    if _ABSOLUTE_PATH.match(annotated_directory):
        annotated_names = annotated_names[:1]
    return any(left != right for left, right in zip(annotated_names, video_names, strict=False))


def _describe_shared_videos(matches: dict[str, str]) -> Iterator[str]:
    """Describe each video matched by conflicting ids ("day1/a", "day2/a"; not "a", "a.mp4")."""
    annotation_ids_by_video: dict[str, list[str]] = defaultdict(list)
    for annotation_id, video_id in matches.items():
        annotation_ids_by_video[video_id].append(annotation_id)
    for video_id, annotation_ids in annotation_ids_by_video.items():
        if len(annotation_ids) > 1:
            directories, _, extensions = zip(*map(_split_id, annotation_ids), strict=True)
            if len(set(directories) - {""}) > 1 or len(set(extensions) - {""}) > 1:
                yield f"{_format_names(annotation_ids)} all match the video {video_id!r}"


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_CONFLICTS
    return ", ".join(map(repr, names[:_MAX_LISTED_CONFLICTS])) + (
        f" and {omitted_count} more" if omitted_count > 0 else ""
    )


def _raise_on_conflicts(conflicts: list[str], hint: str) -> None:
    if conflicts:
        listing = "".join(f"\n  {conflict}" for conflict in conflicts[:_MAX_LISTED_CONFLICTS])
        raise InputError(f"Ambiguous annotation ids ({len(conflicts)}):{listing}\n{hint}")


def format_ids(ids: Sequence[str]) -> str:
    suffix = f" and {len(ids) - _MAX_LISTED_IDS} more" if len(ids) > _MAX_LISTED_IDS else ""
    return ", ".join(ids[:_MAX_LISTED_IDS]) + suffix
