"""Exact search across a store: an index bounds each video's scores, and only the best are read."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import batched, chain

from vidground._core.version import get_version
from vidground.extractors.runtime.allocator import configure_allocator
from vidground.extractors.runtime.devices import count_usable_cores
from vidground.grounding.inference.memory import translate_inference_memory_errors
from vidground.grounding.inference.span_proposals import Float32Array
from vidground.grounding.search.index_files import Bytes, IndexFiles, compute_key
from vidground.grounding.search.moments import Moment
from vidground.grounding.search.quantization import compute_upper_bound
from vidground.storage.errors import DamagedEntryError, NotStoredError
from vidground.storage.layout.nodes import VIDEOS_NODE, get_node_name
from vidground.storage.layout.versions import list_record_versions
from vidground.storage.records import Entry, FeatureSet
from vidground.storage.store import Store

log = logging.getLogger("vidground.search")

INDEX_REVISION = 1  # increment it whenever a file's content changes for the same rows and weights
MAX_THREAD_COUNT = 4
VIDEOS_PER_TASK = 16
MIN_VIDEOS_TO_LOG = 100
LOG_INTERVAL_SECONDS = 20


class Retriever(ABC):
    """Finds moments in one store by one modality.

    It reads the entries of `feature_sets`, and encodes sentences as `text_sets`.
    """

    def __init__(
        self, store: Store, feature_sets: Iterable[FeatureSet], text_sets: Iterable[FeatureSet]
    ) -> None:
        self.store, self.feature_sets, self.text_sets = store, list(feature_sets), list(text_sets)
        self.skipped_ids: set[str] = set()  # by the latest `find_in_store`
        self._skip_damaged = False
        self._versions: dict[str, dict[str, str]] | None = None
        self._keys: dict[str, str] = {}
        self._indexes: dict[str, IndexFiles] = {}
        self._pruned_index_names: set[str] = set()

    @abstractmethod
    def find_in_video(
        self, video_id: str, sentences: Sequence[str], count: int
    ) -> list[list[Moment]]:
        """Return up to `count` moments for each sentence, best first, without their `record`."""

    @abstractmethod
    def compute_upper_bounds(self, sentence: str) -> dict[str, float]:
        """Return an upper bound on the scores of each listed video."""

    def calibrate_score(self, score: float) -> float:
        """Map `score` monotonically to the scale on which the modalities are merged, up to 1."""
        return score

    def list_entries(self) -> dict[str, Sequence[Entry]]:
        """Read each searchable video's entries, in the order of `feature_sets`."""
        entries = self.store.list_entries(self.feature_sets[0])
        return {video_id: [entry] for video_id, entry in entries.items()}

    def get_model_identity(self) -> tuple[object, object]:
        """Return the model's name and version. A new version's index replaces the previous one."""
        return None, None

    def refresh(self) -> None:
        """Invalidate everything that was read from the store."""
        self._versions = None

    def get_duration_seconds(self, video_id: str) -> float:
        return self.store.entry(self.feature_sets[0], video_id).duration_seconds

    def has_video(self, video_id: str) -> bool:
        try:
            return all(self.store.entry(s, video_id) for s in self.feature_sets)
        except NotStoredError:
            return False

    def list_video_ids(self) -> list[str]:
        """Return the videos that are searchable now. Entries are reread only after a change."""
        parents = [VIDEOS_NODE, *(feature_set.id for feature_set in self.feature_sets)]
        # Versions are listed first, so that a file never has older rows than its key states.
        versions = {parent: list_record_versions(self.store.backend, parent) for parent in parents}
        if versions != self._versions:
            self.refresh()
            model_identity = INDEX_REVISION, get_version(), self.get_model_identity()
            self._keys = {
                video_id: compute_key(
                    model_identity,
                    [
                        (entry.array, versions[set_id].get(get_node_name(entry.video_id)))
                        for set_id, entry in zip(parents[1:], entries, strict=True)
                    ],
                    video_id,
                )
                for video_id, entries in self.list_entries().items()
            }
            self._versions, self._pruned_index_names = versions, set()
        return list(self._keys)

    @translate_inference_memory_errors
    def find_in_store(self, sentence: str, count: int, skip_damaged: bool = False) -> list[Moment]:
        """Return the `count` best moments of all videos, as if each had been searched."""
        positions = {video_id: index for index, video_id in enumerate(self.list_video_ids())}
        self.skipped_ids, self._skip_damaged = set(), skip_damaged
        bounds = self.compute_upper_bounds(sentence) if positions else {}
        find_in_video = partial(self.find_in_video, sentences=[sentence], count=count)
        # Equal scores rank by the best score of their video, and then by id.
        ranked: list[tuple[tuple[float, float, int], Moment]] = []
        for video_id in _log_progress(sorted(bounds, key=lambda id_: -bounds[id_]), len(bounds)):
            threshold = ranked[-1][1].score if len(ranked) == count else -math.inf
            if bounds[video_id] < threshold or bounds[video_id] == -math.inf:
                break
            [moments] = self._call_or_skip(video_id, find_in_video) or [[]]
            ranked += [
                ((-moment.score, -moments[0].score, positions[video_id]), moment)
                for moment in moments
            ]
            ranked = sorted(ranked, key=lambda item: item[0])[:count]
        return [
            replace(moment, record=self.store.get_video_record(moment.video_id))
            for _, moment in ranked
        ]

    def scan_vectors(
        self, query: Float32Array, build_data: Callable[[str], bytes]
    ) -> dict[str, float]:
        """Bound each video's products with `query`. `build_data` calls `quantize_vectors`."""
        return self.scan_index("vectors", build_data, partial(compute_upper_bound, query=query))

    def scan_index[T](
        self, name: str, build_data: Callable[[str], bytes], evaluate: Callable[[Bytes], T]
    ) -> dict[str, T]:
        """Apply `evaluate` to each listed video's data in the index `name`, built if missing."""
        if name not in self._indexes:
            set_ids = [feature_set.id for feature_set in self.feature_sets]
            model_name, _ = self.get_model_identity()
            self._indexes[name] = IndexFiles(self.store.location, set_ids, model_name, name)
        index, keys = self._indexes[name], self._keys
        if name not in self._pruned_index_names:
            self._pruned_index_names.add(name)
            if (missing_count := index.retain_keys(keys.values())) >= MIN_VIDEOS_TO_LOG:
                log.info("Indexing %d videos, once, in %s", missing_count, index.directory)

        def evaluate_video(video_id: str) -> T:
            return evaluate(index.read_or_build(keys[video_id], partial(build_data, video_id)))

        def evaluate_batch(video_ids: Sequence[str]) -> list[T | None]:
            return [self._call_or_skip(video_id, evaluate_video) for video_id in video_ids]

        configure_allocator()  # otherwise page faults take half of the time
        pool = ThreadPoolExecutor(min(count_usable_cores(), MAX_THREAD_COUNT))
        try:
            batches = pool.map(evaluate_batch, batched(keys, VIDEOS_PER_TASK))
            results = zip(keys, _log_progress(chain.from_iterable(batches), len(keys)), strict=True)
            return {video_id: result for video_id, result in results if result is not None}
        finally:
            pool.shutdown(cancel_futures=True)

    def _call_or_skip[T](self, video_id: str, function: Callable[[str], T]) -> T | None:
        """Return None for a video that was deleted since the listing, or that is skipped."""
        try:
            return function(video_id)
        except NotStoredError:
            if self.has_video(video_id):
                raise
        except DamagedEntryError as error:
            if not self._skip_damaged:
                raise
            log.warning("%r is not searched. %s", video_id, error)
        self.skipped_ids.add(video_id)
        return None


def _log_progress[T](items: Iterable[T], total_count: int) -> Iterator[T]:
    next_log_seconds = time.monotonic() + LOG_INTERVAL_SECONDS
    for count, item in enumerate(items):
        if time.monotonic() > next_log_seconds:
            next_log_seconds = time.monotonic() + LOG_INTERVAL_SECONDS
            log.info("Read %d of %d videos", count, total_count)
        yield item
