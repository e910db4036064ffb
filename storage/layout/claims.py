"""Mutual exclusion between writers that commit different content under one video id.

A writer puts a claim object and then lists the claims. Of two concurrent writers at least one sees
the other's claim, so this needs no rename, file lock or conditional request.
"""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager

from vidground.storage.backends.base import (
    StorageBackend,
    create_temporary_key,
    strip_temporary_suffix,
)
from vidground.storage.layout.nodes import CLAIM_NAME

CLAIM_TIMEOUT_SECONDS = 120  # an older claim was left by a killed writer
MAX_BACKOFF_SECONDS = 0.5


@contextmanager
def hold_claim(backend: StorageBackend, node: str, digest: str | None) -> Iterator[None]:
    """Exclude the writers of any other `digest`.

    Writers of one digest write equal objects, so a resumed run never waits for its own old claim.
    """
    name = f"claim_{(digest or '0' * 16)[:16]}"
    key, backoff_seconds = create_temporary_key(f"{node}/{name}"), 0.05
    try:
        while True:
            backend.put(key, b"claim")
            if not (competing_names := _list_active_claims(backend, node, key) - {name}):
                break
            if min(competing_names) < name:  # the lowest keeps its claim, which ensures progress
                backend.delete(key)
            time.sleep(random.uniform(0, backoff_seconds))  # jitter, or retries collide again
            backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)
        yield
    finally:
        backend.delete(key)


def _list_active_claims(backend: StorageBackend, node: str, own_key: str) -> set[str]:
    modified_by_key = {item.key: item.modified_seconds for item in backend.walk(node)}
    # The storage's clock, since the writers' clocks may differ.
    expiry_seconds = modified_by_key.get(own_key, time.time()) - CLAIM_TIMEOUT_SECONDS
    names = (
        strip_temporary_suffix(key.removeprefix(f"{node}/"))
        for key, modified_seconds in modified_by_key.items()
        if modified_seconds > expiry_seconds
    )
    return set(filter(CLAIM_NAME.fullmatch, names))
