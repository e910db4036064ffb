"""The items and padded batches of `GroundingDataset`, which a `CustomModel` also receives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import get_worker_info

from vidground.pipeline.annotations import Query
from vidground.storage.records import Rows, TextFeatures

# A shared tensor costs a socket connection between the processes, so a smaller one is pickled.
MIN_SHARED_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class GroundingItem:
    """One query. The arrays are shared with other items, so copy one before modifying it."""

    query_id: str
    video_id: str
    sentence: str
    duration_seconds: float
    video_features: NDArray[np.float32]  # (T, D)
    row_spans_seconds: NDArray[np.float64]  # (T, 2)
    token_features: NDArray[np.float32]  # (L, E)
    sentence_features: NDArray[np.float32]  # (E,)
    spans_seconds: NDArray[np.float64]  # (S, 2); S is 0 for an unlabeled query

    @classmethod
    def create(cls, query: Query, duration_seconds: float, rows: Rows, text: TextFeatures) -> Self:
        return cls(
            query_id=query.query_id,
            video_id=query.video_id,
            sentence=query.sentence,
            duration_seconds=duration_seconds,
            video_features=rows.features,
            row_spans_seconds=rows.spans_seconds,
            token_features=text.tokens,
            sentence_features=text.pooled,
            spans_seconds=np.array(query.spans_seconds, np.float64).reshape(-1, 2),
        )


@dataclass
class GroundingBatch:
    """Values are float32 and padded with zeros. A mask is True at the positions of real values."""

    video_features: Tensor  # (B, T, D)
    video_mask: Tensor  # (B, T)
    row_spans_seconds: Tensor  # (B, T, 2)
    token_features: Tensor  # (B, L, E)
    token_mask: Tensor  # (B, L)
    sentence_features: Tensor  # (B, E)
    spans_seconds: Tensor  # (B, S, 2)
    span_mask: Tensor  # (B, S)
    durations_seconds: Tensor  # (B,)
    query_ids: list[str]
    video_ids: list[str]
    sentences: list[str]

    def __len__(self) -> int:
        return len(self.query_ids)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """`DataLoader(pin_memory=True)` calls this."""
        return self._map_tensors(Tensor.pin_memory)

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        arrays = {name: value.numpy() for name, value in vars(self).items() if _is_small(value)}
        return {name: value for name, value in vars(self).items() if name not in arrays}, arrays

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, NDArray[Any]]]) -> None:
        values, arrays = state
        vars(self).update(values, **{name: torch.from_numpy(a) for name, a in arrays.items()})

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        changes: dict[str, Any] = {
            name: function(value) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, **changes)


def collate_batch(items: Sequence[GroundingItem]) -> GroundingBatch:
    """Pad `items` to the longest video, sentence and span list among them."""
    video_features, video_mask = _pad_arrays([item.video_features for item in items])
    token_features, token_mask = _pad_arrays([item.token_features for item in items])
    spans_seconds, span_mask = _pad_arrays([item.spans_seconds for item in items])
    return GroundingBatch(
        video_features=video_features,
        video_mask=video_mask,
        row_spans_seconds=_pad_arrays([item.row_spans_seconds for item in items])[0],
        token_features=token_features,
        token_mask=token_mask,
        sentence_features=_pad_arrays([item.sentence_features for item in items])[0],
        spans_seconds=spans_seconds,
        span_mask=span_mask,
        durations_seconds=torch.tensor([item.duration_seconds for item in items]).float(),
        query_ids=[item.query_id for item in items],
        video_ids=[item.video_id for item in items],
        sentences=[item.sentence for item in items],
    )


def _pad_arrays(arrays: Sequence[NDArray[Any]]) -> tuple[Tensor, Tensor]:
    """Convert B arrays (N, ...) to float32 (B, max N, ...) and a mask (B, max N)."""
    lengths = np.array([len(array) for array in arrays])
    padded = _allocate_zeros((len(arrays), int(lengths.max()), *arrays[0].shape[1:]))
    for destination, array in zip(padded.numpy(), arrays, strict=True):
        destination[: len(array)] = array
    return padded, torch.from_numpy(np.arange(lengths.max()) < lengths[:, None])


def _is_small(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and value.numel() < MIN_SHARED_ELEMENTS
        and value.is_cpu
        and value.dtype in (torch.float32, torch.bool)
        and not value.requires_grad
    )


def _allocate_zeros(shape: tuple[int, ...]) -> Tensor:
    if get_worker_info() is None or math.prod(shape) < MIN_SHARED_ELEMENTS:
        return torch.from_numpy(np.zeros(shape, np.float32))
    # As in torch's default_collate: a worker's batch would otherwise be copied to shared memory.
    storage = torch.UntypedStorage._new_shared(4 * math.prod(shape))  # new pages are zero
    return torch.empty(0, dtype=torch.float32).set_(storage).view(shape)
