"""Batch collation, prefetched on a thread pool."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from vidground.extractors.runtime.devices import count_usable_cores
from vidground.grounding.models.base import Batch, FeatureProvider, GroundingModel, LabeledVideo

MAX_THREADS = 4


class BatchLoader:
    """A batch depends only on the seed, the epoch and the step, so resuming reproduces it.

    The process with index `process_index` collates its own shard of every batch.
    """

    def __init__(
        self,
        model: GroundingModel[Any],
        videos: Sequence[LabeledVideo],
        provider: FeatureProvider,
        process_index: int = 0,
        process_count: int = 1,
    ) -> None:
        self.model, self.provider = model, provider
        self.process_index, self.process_count = process_index, process_count
        self.examples = [example for video in videos for example in model.build_examples(video)]

    def __len__(self) -> int:
        return -(-len(self.examples) // self.model.settings.batch_size)

    def iter_batches(self, epoch: int) -> Iterator[Batch]:
        seed, batch_size = self.model.settings.seed, self.model.settings.batch_size
        order = np.random.default_rng([seed, epoch]).permutation(len(self.examples))

        def collate_shard(step: int) -> Batch:
            batch_indices = order[step * batch_size : (step + 1) * batch_size]
            # No shard is empty: an idle process would block the gradient all-reduce.
            shard_indices = batch_indices[
                self.process_index % len(batch_indices) :: self.process_count
            ]
            rng = np.random.default_rng([seed, epoch, step, self.process_index])
            return self.model.collate_batch(
                [self.examples[index] for index in shard_indices], self.provider, rng
            )

        thread_count = min(MAX_THREADS, count_usable_cores())
        with ThreadPoolExecutor(thread_count, "loader") as pool:
            pending: deque[Future[Batch]] = deque()
            for step in range(len(self)):
                pending.append(pool.submit(collate_shard, step))
                if len(pending) > thread_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
