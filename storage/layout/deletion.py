"""Deletion of entries and sets. Nodes and files that vidground did not write are kept."""

from collections.abc import Sequence
from contextlib import suppress

from vidground.storage.backends.base import StorageBackend
from vidground.storage.errors import DamagedEntryError, NotStoredError
from vidground.storage.layout import nodes
from vidground.storage.layout.text_packs import Pack
from vidground.storage.records import Entry, FeatureSet, VideoRecord


def delete_videos(backend: StorageBackend, video_ids: Sequence[str], parents: list[str]) -> None:
    """Delete the videos' nodes under `parents`, or nothing if a video has none there."""
    video_nodes = []
    for video_id in video_ids:
        candidates = (f"{parent}/{nodes.get_node_name(video_id)}" for parent in parents)
        if not (own_nodes := [node for node in candidates if _is_own_node(backend, node)]):
            scope = "" if nodes.VIDEOS_NODE in parents else f" in {', '.join(parents)}"
            raise NotStoredError(
                f"The store has no video {video_id!r}{scope}, so nothing was deleted."
            )
        video_nodes += own_nodes
    for node in video_nodes:
        nodes.delete_node(backend, node)


def delete_feature_set(backend: StorageBackend, feature_set: FeatureSet) -> None:
    record_type = Entry if feature_set.kind == "video" else Pack

    def delete_child(name: str) -> None:
        node = f"{feature_set.id}/{name}"
        with suppress(DamagedEntryError):
            attributes = nodes.read_group(backend, node)
            if attributes is not None and nodes.is_foreign(record_type, attributes):
                return
        nodes.delete_node(backend, node)

    backend.map(delete_child, backend.list_directories(feature_set.id))
    # Last, so that an interrupted deletion can be repeated.
    backend.delete(nodes.get_metadata_key(feature_set.id))


def _is_own_node(backend: StorageBackend, node: str) -> bool:
    """Whether `node` is an entry or a video's record, possibly a damaged one."""
    record_type = VideoRecord if node.startswith(f"{nodes.VIDEOS_NODE}/") else Entry
    try:
        return nodes.read_record(backend, record_type, node) is not None
    except DamagedEntryError:
        return True
