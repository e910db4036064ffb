"""A store that is created by its first write, so that a failed transfer leaves nothing behind."""

import logging
from threading import Lock

from vidground.storage.records import FeatureSet
from vidground.storage.selectors import describe_second_set
from vidground.storage.store import Store, StoreLike, find_store, open_store

log = logging.getLogger("vidground.store")


class Destination:
    """`store` is None while the store does not exist. Thread-safe."""

    def __init__(self, location: StoreLike) -> None:
        self._location, self.store = location, find_store(location)
        self._added_sets: set[FeatureSet] = set()
        self._lock = Lock()

    def warn_about_second_set(self, feature_set: FeatureSet) -> None:
        stored_sets = self.store.feature_sets() if self.store else []
        if description := describe_second_set(feature_set, stored_sets):
            log.warning("%s", description)

    def open_for_writing(self, *feature_sets: FeatureSet) -> Store:
        """Create the store and add `feature_sets`, unless that has been done."""
        with self._lock:
            self.store = self.store or open_store(self._location, create=True)
            for feature_set in set(feature_sets) - self._added_sets:
                self.store.add_feature_set(feature_set)
                self._added_sets.add(feature_set)
            return self.store
