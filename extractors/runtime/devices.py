"""Selecting a device, and moving data to and from it without occupying a CPU core."""

import math
import os
import re
import subprocess
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vidground.extractors.errors import EncoderError

_INSTALL_COMMAND = "pip install --force-reinstall torch torchvision"
_CUDA_12_INDEX = "https://download.pytorch.org/whl/cu126"  # driver 525 or later; P100 to H100

_cuda_launch_lock = threading.RLock()
_thread_state = threading.local()


def select_device(name: str = "auto") -> torch.device:
    """`auto` is the GPU if the machine has one. A GPU that torch cannot use is an error."""
    try:
        device = torch.device("cuda" if name == "auto" else name)
    except RuntimeError as error:
        raise EncoderError(f"{name!r} is not a device. Use auto, cpu, cuda or cuda:N.") from error
    if device.type == "cpu" and not device.index:
        return device
    with warnings.catch_warnings(action="ignore"):  # torch's, which the errors below replace
        gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if device.type == "cuda" and not gpu_count:
            _validate_no_gpu_is_present()
            if name == "auto":
                return torch.device("cpu")
        if device.type != "cuda" or (device.index or 0) >= gpu_count:
            raise EncoderError(
                f"Cannot run on {name!r}: torch detects {gpu_count} CUDA GPUs. Use auto or cpu."
            )
        _validate_compute_capability(device)
    return device


def _validate_no_gpu_is_present() -> None:
    """Call this when CUDA is unavailable: an old driver and a CPU-only build both hide a GPU."""
    if not torch.version.cuda:
        if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and (gpu := _query_gpu()):
            raise _create_unusable_gpu_error(gpu, "this build has no CUDA support")
    elif torch.cuda.device_count():  # counted through NVML, which works with any driver
        reason = (
            f"CUDA {torch.version.cuda} cannot be initialized, usually as the driver is too old"
        )
        raise _create_unusable_gpu_error(_query_gpu() or "NVIDIA GPU", reason, _CUDA_12_INDEX)


def _validate_compute_capability(device: torch.device) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    capability, supported = 10 * major + minor, []
    for architecture in torch.cuda.get_arch_list():  # such as sm_90a or compute_120
        kind, _, version = architecture.partition("_")
        if kind not in ("sm", "compute"):  # a ROCm build
            return
        supported.append(int(version.rstrip("af")))
        # Machine code runs within its major version, and PTX on everything later.
        if supported[-1] <= capability and (kind == "compute" or supported[-1] // 10 == major):
            return
    raise _create_unusable_gpu_error(
        torch.cuda.get_device_name(device),
        f"this build has no kernels for compute capability {major}.{minor}",
        _CUDA_12_INDEX if capability < min(supported, default=0) else None,
    )


def _query_gpu() -> str | None:
    """The first GPU's name and driver version, from nvidia-smi."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        output = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
        name, driver_version = output.stdout.partition("\n")[0].rsplit(", ", 1)
        return f"{name} (driver {driver_version})"
    return None


def _create_unusable_gpu_error(gpu: str, reason: str, index_url: str | None = None) -> EncoderError:
    command = f"{_INSTALL_COMMAND} --index-url {index_url}" if index_url else _INSTALL_COMMAND
    return EncoderError(
        f"torch {torch.__version__} cannot use this machine's {gpu}: {reason}. Install a build "
        f"that can with `{command}`, or run on the CPU with --device cpu."
    )


def count_usable_cores() -> int:
    """The cores that this process may use: under SLURM or in a container, not all the node's."""
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    # A batch system need not enforce its allocation through the affinity mask or a cgroup.
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "LSB_DJOB_NUMPROC", "NSLOTS"):
        if re.fullmatch(r"[1-9][0-9]{0,8}", allocated_count := os.environ.get(name, "")):
            core_count = min(core_count, int(allocated_count))
    with suppress(OSError, ValueError):  # no cgroup, or its quota is "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(core_count, math.ceil(quota / period))
    return core_count


@contextmanager
def translate_memory_errors(activity: str, hint: str) -> Iterator[None]:
    """Turn torch's out-of-memory errors, on a GPU or on the CPU, into an EncoderError."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_allocation = re.search("out of memory|can't allocate memory|ALLOC_FAILED", str(error))
        if not (is_allocation or isinstance(error, MemoryError | torch.OutOfMemoryError)):
            raise
        raise EncoderError(f"{activity} ran out of memory. {hint}, or free the device.") from error


def get_launch_lock(device: torch.device) -> AbstractContextManager[Any]:
    """Hold this while queueing work on a GPU, so that threads reuse one set of temporaries."""
    return _cuda_launch_lock if device.type == "cuda" else nullcontext()


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns once `tensor` may be overwritten. The copy overlaps with queued kernels."""
    if device.type != "cuda":
        return tensor.to(device)
    streams = vars(_thread_state)
    if (stream := streams.get(str(device))) is None:
        stream = streams[str(device)] = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        copy = tensor.to(device, non_blocking=True)
    copy.record_stream(torch.cuda.current_stream(device))
    stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
    return copy


class HostCopy:
    """A copy of `tensor` to the CPU, queued behind the kernels that compute it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._event = tensor.to("cpu", non_blocking=True), None
        if tensor.is_cuda:  # a blocking event sleeps, where the default one would spin
            stream = torch.cuda.current_stream(tensor.device)
            self._event = stream.record_event(torch.cuda.Event(blocking=True))

    def wait(self) -> Tensor:
        if self._event:
            self._event.synchronize()
        return self._copy
