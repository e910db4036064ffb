"""The numeric formats that a network can run in, from fastest to most exact."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from vidground.extractors.optimization.backend_selection import supports_onednn_bfloat16

type Precision = Literal["auto", "float32"]


@dataclass(frozen=True)
class Implementation:
    """How a network runs: `precision` is a torch dtype's name, or tf32."""

    precision: Literal["float16", "bfloat16", "tf32", "float32"]
    is_optimized: bool = True

    def __str__(self) -> str:
        return f"{'optimized' if self.is_optimized else 'eager'} {self.precision}"

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.precision == "tf32" else getattr(torch, self.precision)

    @contextmanager
    def activate(self, device: torch.device) -> Iterator[None]:
        """Inference mode in this precision. On a GPU, hold the launch lock: TF32 is global."""
        autocast = torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32)
        with torch.inference_mode(), autocast, _set_tf32(device, self.precision != "float32"):
            yield


EAGER_FLOAT32 = Implementation("float32", is_optimized=False)


def list_implementations(
    device: torch.device, precision: Precision, allows_half_precision: bool
) -> list[Implementation]:
    """The candidates in order of speed. The last one is trusted without validation."""
    is_half = precision == "auto" and allows_half_precision
    if device.type == "cpu":  # optimized float32 is within 1e-5 of eager on any CPU
        reduced = [Implementation("bfloat16")] if is_half and has_native_bfloat16(device) else []
        return [*reduced, Implementation("float32")]
    fastest = [Implementation("float16")] if is_half else []
    return [*fastest, Implementation("tf32" if precision == "auto" else "float32"), EAGER_FLOAT32]


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8,)
    has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)
    return bool(has_instructions()) and supports_onednn_bfloat16()


def select_training_dtype(device: torch.device) -> torch.dtype:
    """The dtype of mixed-precision training. bfloat16 comes first, as it cannot overflow."""
    if has_native_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" else torch.float32


@contextmanager
def _set_tf32(device: torch.device, is_enabled: bool) -> Iterator[None]:
    cudnn: Any = torch.backends.cudnn
    backends = [cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul] if device.type == "cuda" else []
    previous_modes = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "tf32" if is_enabled else "ieee"
    try:
        yield
    finally:
        for backend, mode in zip(backends, previous_modes, strict=True):
            backend.fp32_precision = mode
