"""Encoder base classes: validated settings, a weight source and a network factory."""

import gc
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, field_validator
from torch import nn

from vidground.extractors.classifiers import Classifier
from vidground.extractors.digests import get_cached_digest
from vidground.extractors.errors import EncoderError, WeightsError
from vidground.extractors.optimization.backend_selection import supports_onednn_linear
from vidground.extractors.optimization.cpu.onednn import pack_linears
from vidground.extractors.optimization.graph_rewrite import optimize_convolutions
from vidground.extractors.sampling import Resize, Window
from vidground.extractors.weights.custom import CustomWeights, compute_state_digest
from vidground.extractors.weights.sources import WeightSource

RANDOM_WEIGHTS = "random"

Stride = Annotated[float, Field(ge=0.01, le=3600, description="seconds per row")]
Fps = Annotated[float, Field(ge=0.01, le=1000, description="frames per second within a window")]
Frames = Annotated[int, Field(ge=1, le=256, description="frames in a window")]


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Importing a model library allocates many long-lived objects, which gc would rescan."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Encoder(BaseModel):
    """A subclass's fields are its settings. It is registered if it defines `name`.

    Increment `revision` whenever the output for the same settings and weights changes.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True)

    name: ClassVar[str]
    kind: ClassVar[Literal["video", "text"]]
    summary: ClassVar[str] = "A custom encoder"
    width: ClassVar[int]
    revision: ClassVar[int] = 1
    default_weights: ClassVar[WeightSource]
    supports_half_precision: ClassVar[bool] = True  # whether it keeps a cosine of 0.999 to float32

    weights: str | None = Field(default=None, min_length=1, description="a path, or random")
    dtype: Literal["float16", "float32"] = Field(default="float16", description="precision on disk")

    @field_validator("weights")
    @classmethod
    def _make_weights_absolute(cls, weights: str | None) -> str | None:
        if weights is None or weights == RANDOM_WEIGHTS:
            return weights
        return str(Path(weights).expanduser().absolute())

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"weights", "dtype"})

    def get_weight_source(self) -> WeightSource:
        """Override this if the weight source depends on the settings."""
        return getattr(self, "default_weights", CustomWeights())

    def get_feature_width(self) -> int:
        """D, without building the network. Override this if it depends on the settings."""
        return self.width

    def get_paired_encoders(self) -> list["Encoder"]:
        """Encoders to add to the same extraction, such as the model's text tower."""
        return []

    def list_warnings(self) -> list[str]:
        """Assumptions that cannot be verified, and that make the features wrong if false."""
        return []

    def has_local_weights(self) -> bool:
        """False if `fetch_weight_files` would have to download."""
        return self.weights is not None or self.get_weight_source().is_cached()

    def fetch_weight_files(self) -> list[Path]:
        """Download the files unless they are cached. `weights=random` has no files."""
        if self.weights == RANDOM_WEIGHTS:
            return []
        if self.weights:
            return self.get_weight_source().resolve_local_files(Path(self.weights))
        return self.get_weight_source().fetch_files()

    def get_weights_digest(self) -> str:
        try:
            digest = (
                get_cached_digest(files) if (files := self.fetch_weight_files()) else RANDOM_WEIGHTS
            )
        except OSError as error:
            raise WeightsError(f"Cannot read {error.filename}: {error.strerror}.") from error
        if not isinstance(self.get_weight_source(), CustomWeights):
            return digest
        # `build_network` may load weights from anywhere, so only its result identifies them.
        prefix = f"{type(self).__name__} {digest if self.weights else None}"
        return compute_state_digest(self.load_network().state_dict(), prefix)

    def load_network(self) -> nn.Module:
        """The eager float32 network, on the CPU, in evaluation mode and without gradients."""
        files = self.fetch_weight_files()
        with torch.random.fork_rng(devices=[]), _disable_gc():
            torch.default_generator.manual_seed(0)
            return self.build_network(files).eval().requires_grad_(False)

    @abstractmethod
    def build_network(self, files: list[Path]) -> nn.Module:
        """Build the network and load `files`. If `files` is empty, the weights are random."""

    def optimize_network(
        self, network: nn.Module, device: torch.device, dtype: torch.dtype
    ) -> nn.Module:
        """Return an optimized equivalent of `network`, which may be modified in place.

        The result runs under autocast to `dtype`, and must be thread-safe.
        """
        if supports_onednn_linear(device):
            pack_linears(network, dtype)
        for module in network.modules():
            if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d):
                module.to(dtype)  # autocast would otherwise convert them for every batch
        return network.to(device)


class RowEncoder(Encoder):
    """It encodes a video's frames or audio as one row per `stride` seconds."""

    kind = "video"
    cpu_batch_size: ClassVar[int] = 1
    gpu_batch_size: ClassVar[int] = 32

    stride: Stride = 1.0


class VideoEncoder(RowEncoder):
    """Its network maps uint8 RGB (B, frames, H, W, 3) to (B, D), or (B, rows, D)."""

    requires_distinct_frames: ClassVar[bool] = False  # if so, a video slower than `fps` is reported

    @abstractmethod
    def get_window(self) -> Window: ...

    @abstractmethod
    def get_resize(self) -> Resize: ...

    def load_classifier(self) -> Classifier | None:
        """Override this if class probabilities can be computed from the stored rows."""
        return None

    def may_have_classifier(self) -> bool:
        """Whether `load_classifier` may return one, determined without loading weights."""
        return type(self).load_classifier is not VideoEncoder.load_classifier


class ConvolutionalEncoder(VideoEncoder):
    """Its network keeps its convolutions in the attribute `body`."""

    float32_layer_count: ClassVar[int] = 0

    def optimize_network(self, network: Any, device: torch.device, dtype: torch.dtype) -> nn.Module:
        network.body = optimize_convolutions(network.body, device, dtype, self.float32_layer_count)
        return network.to(device)


class TextEncoder(Encoder):
    """Its network maps each sentence of a list to (tokens (L, D), pooled (D,))."""

    kind = "text"

    def find_truncated_sentences(self, sentences: Sequence[str]) -> list[str]:
        """The sentences of which only a prefix is encoded. Override this if there is a limit."""
        return []

    def fetch_weight_files(self) -> list[Path]:
        if self.weights == RANDOM_WEIGHTS:
            raise EncoderError(f"{self.name} does not support weights=random. Remove that setting.")
        return super().fetch_weight_files()
