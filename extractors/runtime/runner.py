"""An encoder's network on a device, in the fastest implementation that matches eager float32."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vidground.extractors.base import Encoder, VideoEncoder
from vidground.extractors.errors import EncoderError
from vidground.extractors.runtime.devices import HostCopy, get_launch_lock
from vidground.extractors.runtime.output_shapes import validate_rows, validate_text_features
from vidground.extractors.runtime.precision import (
    EAGER_FLOAT32,
    Implementation,
    Precision,
    list_implementations,
)

log = logging.getLogger("vidground.runner")

type Features = NDArray[np.float32]
# Gives each input's arrays: a window's rows, or a sentence's tokens and pooled vector.
type _Forward = Callable[["_Network", Sequence[Any]], list[tuple[Features, ...]]]

MIN_COSINE = 0.999
SENTENCES_PER_CALL = 512
MAX_GPU_BATCH_FRAMES = 512
MAX_VALIDATED_INPUTS = 32  # evenly spaced over the first batch
REFERENCE_BATCH_SIZE = 4  # eager float32 needs several times the memory

_build_lock = threading.Lock()  # random weights are drawn from the global generator


@dataclass(frozen=True)
class _Network:
    module: nn.Module
    implementation: Implementation


class Runner:
    """Threads may share one.

    The first batch runs in eager float32 too, and selects the implementation. A later batch with
    non-finite results, as after a float16 overflow, repeats that selection.
    """

    def __init__(
        self,
        encoder: Encoder,
        device: torch.device,
        precision: Precision = "auto",
        batch_size: int | None = None,
    ) -> None:
        self.encoder, self.device = encoder, device
        self.batch_size = batch_size or _get_default_batch_size(encoder, device)
        self._candidates = list_implementations(device, precision, encoder.supports_half_precision)
        self._selection_lock = threading.Lock()
        self._is_validated = len(self._candidates) == 1
        try:
            initial = self.implementation if self._is_validated else EAGER_FLOAT32
            self._network: _Network | None = self._load(initial)
        except torch.OutOfMemoryError as error:
            raise self._create_memory_error() from error

    @property
    def implementation(self) -> Implementation:
        return self._candidates[0]

    @property
    def provenance(self) -> dict[str, str]:
        is_cuda = self.device.type == "cuda"
        return {
            "device": torch.cuda.get_device_name(self.device) if is_cuda else "cpu",
            "precision": self.implementation.precision,
            "torch": torch.__version__,
        }

    def encode_windows(self, windows: Sequence[Sequence[Tensor] | Tensor]) -> list[Features]:
        """Windows of uint8 frames (H, W, 3), all of one shape, to their rows, (rows, D)."""
        return [rows for (rows,) in self._run_in_batches(self._forward_windows, windows)]

    def encode_sentences(self, sentences: Sequence[str]) -> list[tuple[Features, ...]]:
        """Each sentence's tokens (L, D) and pooled vector (D,)."""
        return self._run_in_batches(self._forward_sentences, sentences)

    def _forward_windows(
        self, network: _Network, windows: Sequence[Sequence[Tensor]]
    ) -> list[tuple[Features, ...]]:
        count = len(windows)
        if self.device.type == "cuda" and network.implementation.is_optimized:
            # With one batch shape cuDNN selects its kernels once, and a row does not depend on
            # the batch that it is in.
            windows = [*windows, *[windows[-1]] * (self.batch_size - count)]
        with get_launch_lock(self.device), network.implementation.activate(self.device):
            frames = torch.stack([frame for window in windows for frame in window]).to(self.device)
            rows = network.module(frames.unflatten(0, (len(windows), -1)))
            if isinstance(self.encoder, VideoEncoder):
                validate_rows(self.encoder, rows, len(windows))
            copy = HostCopy(rows.reshape(len(windows), -1, rows.shape[-1])[:count].float())
        # A view would keep the whole batch allocated, and fragment the heap, until the commit.
        return [(window_rows.copy(),) for window_rows in copy.wait().numpy()]

    def _forward_sentences(
        self, network: _Network, sentences: Sequence[str]
    ) -> list[tuple[Features, ...]]:
        with get_launch_lock(self.device), network.implementation.activate(self.device):
            outputs = network.module(list(sentences))
        validate_text_features(self.encoder, outputs, len(sentences))
        return [tuple(part.to("cpu", torch.float32).numpy() for part in parts) for parts in outputs]

    def _run_in_batches(
        self, forward: _Forward, inputs: Sequence[Any]
    ) -> list[tuple[Features, ...]]:
        outputs: list[tuple[Features, ...]] = []
        while batch := inputs[len(outputs) : len(outputs) + (batch_size := self.batch_size)]:
            try:
                outputs += self._run_batch(forward, batch)
            except torch.OutOfMemoryError as error:
                if batch_size == 1:
                    raise self._create_memory_error() from error
                self.batch_size = min(self.batch_size, batch_size // 2)
                log.info(
                    "Out of memory: %s now uses batches of %d", self.encoder.name, self.batch_size
                )
        return outputs

    def _run_batch(self, forward: _Forward, batch: Sequence[Any]) -> list[tuple[Features, ...]]:
        with self._selection_lock:
            if not self._is_validated:
                return self._select_implementation(forward, batch)
            network, is_most_exact = self._network, len(self._candidates) == 1
        assert network
        outputs = forward(network, batch)
        if is_most_exact or _is_finite(outputs):
            return outputs
        with self._selection_lock:
            return self._select_implementation(forward, batch)

    def _select_implementation(
        self, forward: _Forward, batch: Sequence[Any]
    ) -> list[tuple[Features, ...]]:
        """Drop candidates until one matches eager float32 on `batch`, and return its outputs."""
        self._is_validated = False
        if not self._network or self._network.implementation != EAGER_FLOAT32:
            self._network = self._load(EAGER_FLOAT32)
        step = -(-len(batch) // MAX_VALIDATED_INPUTS)
        sample, size = batch[::step], min(REFERENCE_BATCH_SIZE, self.batch_size)
        expected = [
            outputs
            for start in range(0, len(sample), size)
            for outputs in forward(self._network, sample[start : start + size])
        ]
        eager_module: nn.Module | None = self._network.module
        while True:
            self._network = None  # optimizing consumes the eager module, even if it then fails
            self._network, eager_module = self._load(self.implementation, eager_module), None
            outputs = forward(self._network, batch)
            cosine = (
                _compute_min_cosine(outputs[::step], expected) if _is_finite(outputs) else np.nan
            )
            if cosine >= MIN_COSINE or len(self._candidates) == 1:
                self._is_validated = True
                return outputs
            rejected = self._candidates.pop(0)
            log.warning(
                "%s in %s has a cosine of %.4f to eager float32, below %g, so it runs in %s.",
                *(self.encoder.name, rejected, cosine, MIN_COSINE, self.implementation),
            )

    def _load(self, implementation: Implementation, module: nn.Module | None = None) -> _Network:
        if module is None:
            with _build_lock:
                module = self.encoder.load_network()
        if implementation.is_optimized:
            module = self.encoder.optimize_network(module, self.device, implementation.dtype)
        return _Network(module.to(self.device), implementation)

    def _create_memory_error(self) -> EncoderError:
        return EncoderError(
            f"{self.encoder.name} does not fit in the memory of {self.device}, even with a batch "
            "size of 1. Free that device, or run fewer encoders together."
        )


def _get_default_batch_size(encoder: Encoder, device: torch.device) -> int:
    if not isinstance(encoder, VideoEncoder):
        return SENTENCES_PER_CALL
    if device.type == "cpu":
        return encoder.cpu_batch_size
    return min(
        encoder.gpu_batch_size, MAX_GPU_BATCH_FRAMES // encoder.get_window().frame_count or 1
    )


def _is_finite(outputs: Sequence[tuple[Features, ...]]) -> bool:
    return all(np.isfinite(array).all() for arrays in outputs for array in arrays)


def _compute_min_cosine(*outputs: Sequence[tuple[Features, ...]]) -> float:
    """Over every vector of two equally shaped outputs. Two zero vectors count as equal."""
    cosines = []
    for actual, expected in zip(
        *([a for arrays in o for a in arrays] for o in outputs), strict=True
    ):
        a, b = (np.atleast_2d(array).astype(np.float64) for array in (actual, expected))
        norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
        is_equal = (a == b).all(1).astype(np.float64)
        cosines.append(np.divide((a * b).sum(1), norms, out=is_equal, where=norms != 0).min())
    return float(np.min(cosines))
