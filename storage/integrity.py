"""Verification and repair of a whole store. Both are safe with concurrent writers."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache

from vidground.storage.backends.base import ObjectInfo, StorageBackend, strip_temporary_suffix
from vidground.storage.errors import DamagedEntryError
from vidground.storage.layout import nodes, text_packs
from vidground.storage.layout.nodes import VIDEOS_NODE
from vidground.storage.records import Entry, FeatureSet, VideoRecord
from vidground.storage.schema import from_attributes
from vidground.storage.store import StoreLike, open_store
from vidground.storage.transcripts import Transcript

MIN_ORPHAN_AGE_SECONDS = 600  # newer files may belong to a commit in progress
MAX_COMMIT_SECONDS = 3  # upper bound between an entry's first and last write


class _ForeignNodeError(Exception):
    pass


@dataclass
class VerificationReport:
    checked_count: int = 0  # entries and text packs
    damaged: dict[str, str] = field(default_factory=dict)  # reason by node
    orphaned_files: list[str] = field(default_factory=list)  # orphaned files of incomplete commits
    repaired: bool = False
    foreign_paths: list[str] = field(default_factory=list)  # nodes and files of other writers


def verify_store(
    store: StoreLike, *, repair: bool = False, litter_age_seconds: float = MIN_ORPHAN_AGE_SECONDS
) -> VerificationReport:
    """Read every entry and text pack against its checksums, and list orphaned files.

    With `repair`, damaged entries and orphaned files are deleted, so that the next extraction
    recomputes only those entries. Files newer than `litter_age_seconds` are never orphaned.
    Nodes and files that vidground did not write are listed, and never deleted.
    """
    backend, report = open_store(store).backend, VerificationReport(repaired=repair)
    files_by_node, report.foreign_paths = _group_own_files(backend)

    def verify_node(node: str) -> list[str] | None:
        """Return the node's committed arrays, or None if its files must not be deleted."""
        try:
            try:
                return _read_node(backend, node)
            except DamagedEntryError:  # a writer may have replaced it during the read
                return _read_node(backend, node)
        except _ForeignNodeError:
            report.foreign_paths.append(node)
            return None
        except DamagedEntryError as error:
            report.damaged[node] = error.reason
        if not repair:
            return None
        backend.delete(nodes.get_metadata_key(node))
        return []

    def verify_and_clean_node(node: str) -> None:
        if (committed_arrays := verify_node(node)) is None:
            return
        if orphaned_files := _find_orphaned_files(
            files_by_node[node], node, committed_arrays, litter_age_seconds
        ):
            if repair:  # list again: a writer may have reused these keys since the first listing
                unchanged_files = [item for item in backend.walk(node) if item in orphaned_files]
                orphaned_files = (
                    orphaned_files if len(unchanged_files) == len(orphaned_files) else []
                )
                for item in sorted(orphaned_files, key=lambda item: item.key, reverse=True):
                    backend.delete(item.key)
                cleaned_nodes.append(node)
            report.orphaned_files += [item.key for item in orphaned_files]
        nodes_with_arrays.extend([node] if committed_arrays else [])

    nodes_with_arrays: list[str] = []
    cleaned_nodes: list[str] = []
    backend.map(verify_and_clean_node, sorted(files_by_node))
    if cleaned_nodes:  # a write that started between listing and deletion commits without its array
        time.sleep(min(litter_age_seconds, MAX_COMMIT_SECONDS))
        backend.map(verify_node, cleaned_nodes)
    foreign_paths = set(report.foreign_paths)  # a foreign node stands for its contents
    report.foreign_paths = sorted(
        path for path in foreign_paths if path.rpartition("/")[0] not in foreign_paths
    )
    report.checked_count = len({*nodes_with_arrays, *report.damaged})
    return report


def _group_own_files(backend: StorageBackend) -> tuple[dict[str, list[ObjectInfo]], list[str]]:
    """Return the files that have vidground's names, by node, and the paths of all others."""

    @cache
    def is_own_parent(name: str) -> bool:
        if not nodes.SET_NAME.fullmatch(name):
            return name == VIDEOS_NODE
        try:
            attributes = nodes.read_group(backend, name)
        except DamagedEntryError:
            return True
        return attributes is None or not nodes.is_foreign(FeatureSet, attributes)

    files_by_node: dict[str, list[ObjectInfo]] = defaultdict(list)
    foreign_paths = set()
    for item in backend.walk(""):
        parts = item.key.split("/")
        node_parts = parts[:-1][:2]
        if node_parts and not is_own_parent(parts[0]):
            foreign_paths.add(parts[0])
        elif nodes.is_own_file(node := "/".join(node_parts), item.key):
            files_by_node[node].append(item)
        else:  # a directory is reported once, unless it is vidground's own array
            path_parts = parts[: len(node_parts) + 1]
            is_own_array = nodes.is_own_file(node, "/".join([*path_parts, nodes.SHARD_FILE]))
            foreign_paths.add(item.key if is_own_array else "/".join(path_parts))
    return files_by_node, list(foreign_paths)


def _read_node(backend: StorageBackend, node: str) -> list[str]:
    """Read and validate `node`, and return the names of its committed arrays."""
    parent, _, name = node.partition("/")
    if not name:
        if parent not in ("", VIDEOS_NODE):
            nodes.read_record(backend, FeatureSet, node)
        return []
    if (attributes := nodes.read_group(backend, node)) is None:
        return []
    # The required keys determine the node's type, since any other key may be present.
    if parent != VIDEOS_NODE and (entry := from_attributes(Entry, attributes)):
        description = f"video {entry.video_id!r} in {parent}"
        nodes.read_array(backend, f"{node}/{entry.array}", entry.rows, description)
        if entry.transcript is not None:
            Transcript.from_attributes(entry.transcript, entry.video_id)
        return [entry.array]
    record_type: type = VideoRecord if parent == VIDEOS_NODE else Entry
    if record_type is Entry and nodes.PACK_NAME.fullmatch(name):
        record_type = text_packs.Pack if nodes.is_foreign(Entry, attributes) else Entry
    if nodes.is_foreign(record_type, attributes):
        raise _ForeignNodeError
    if isinstance(pack := nodes.read_record(backend, record_type, node), text_packs.Pack):
        text_packs.read_pack(backend, node, pack)
        return list(nodes.PACK_ARRAYS)
    return []


def _find_orphaned_files(
    files: list[ObjectInfo], node: str, committed_arrays: list[str], min_age_seconds: float
) -> list[ObjectInfo]:
    """Return the old files of incomplete commits, among the node's own `files`."""

    def is_orphaned(item: ObjectInfo) -> bool:
        array, _, name = item.key.removeprefix(f"{node}/").partition("/")
        is_uncommitted = bool(name) and array not in committed_arrays
        is_old = item.modified_seconds <= time.time() - min_age_seconds
        return is_old and (is_uncommitted or strip_temporary_suffix(item.key) != item.key)

    return list(filter(is_orphaned, files))
