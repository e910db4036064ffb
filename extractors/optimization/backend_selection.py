"""Which implementation of each layer runs on a device.

torch may drop or change a private operator in any release. Each is tried once on a small input,
and public operators replace one that fails.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import nn

from vidground.extractors.optimization.convolutions import Convolution
from vidground.extractors.optimization.cpu.onednn import (
    OneDnnConvolution,
    PackedLinear,
    compute_weight_gradient,
)
from vidground.extractors.optimization.cpu.pooling import ShiftedMaxPool
from vidground.extractors.optimization.cpu.winograd import WinogradConvolution


def select_convolution(
    layer: nn.Conv2d | nn.Conv3d, device: torch.device, dtype: torch.dtype
) -> type[Convolution]:
    if not supports_onednn_convolution(device):
        return Convolution
    if dtype == torch.float32:  # Winograd would amplify the rounding error of a shorter type
        return WinogradConvolution if WinogradConvolution.supports(layer) else OneDnnConvolution
    is_supported = dtype == torch.bfloat16 and supports_onednn_bfloat16()
    return OneDnnConvolution if is_supported else Convolution


def select_max_pool(
    device: torch.device,
) -> Callable[[nn.MaxPool2d | nn.MaxPool3d], nn.Module] | None:
    return ShiftedMaxPool if device.type == "cpu" else None


def supports_onednn_convolution(device: torch.device) -> bool:
    return device.type == "cpu" and _is_usable(_try_convolution)


def supports_onednn_linear(device: torch.device) -> bool:
    return _is_x86(device) and _is_usable(_try_linear)


def supports_onednn_training(device: torch.device) -> bool:
    return _is_x86(device) and _is_usable(_try_convolution) and _is_usable(_try_weight_gradient)


def supports_onednn_bfloat16() -> bool:
    return _is_usable(_try_bfloat16)


def _is_x86(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def _is_usable(trial: Callable[[], bool]) -> bool:
    return torch.backends.mkldnn.is_available() and _run_trial(trial)


@cache
def _run_trial(trial: Callable[[], bool]) -> bool:
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return trial()
    except (AttributeError, RuntimeError, TypeError):
        return False


def _try_convolution() -> bool:
    layer = nn.Conv2d(2, 2, 1, bias=False, device="meta")  # which draws no random numbers
    layer.weight = nn.Parameter(torch.ones(2, 2, 1, 1))
    convolution, x = OneDnnConvolution(layer, torch.inf, torch.float32), torch.ones(1, 2, 2, 2)
    total = convolution(x) + convolution(x, x)
    convolution.may_overwrite_residual = True
    return bool((total + convolution(x, x.clone()) == 8).all())


def _try_linear() -> bool:
    return bool((PackedLinear(torch.ones(2, 2), None, torch.float32)(torch.ones(2, 2)) == 2).all())


def _try_weight_gradient() -> bool:
    return bool((compute_weight_gradient(*torch.ones(3, 2, 2)) == 2).all())


def _try_bfloat16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
