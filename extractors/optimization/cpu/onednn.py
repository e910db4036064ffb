"""Convolutions and linear layers on the private oneDNN operators that torch.compile emits."""

import threading

import torch
from torch import Tensor, nn

from vidground.extractors.optimization.convolutions import Convolution, to_channels_last


class OneDnnConvolution(Convolution):
    """A `Convolution` and its epilogue in one pass."""

    def __init__(
        self, layer: nn.Conv2d | nn.Conv3d, ceiling: float | None, dtype: torch.dtype
    ) -> None:
        super().__init__(layer, ceiling, dtype)
        self._packing_lock = threading.Lock()
        self._packed_input_shape: torch.Size | None = None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        onednn = torch.ops.mkldnn
        x = to_channels_last(x, self.weight.dtype)
        geometry = (self.padding, self.stride, self.dilation, self.groups)
        with self._packing_lock:
            if (
                x.shape != self._packed_input_shape
            ):  # the kernel, and so its layout, depends on the shape
                dense = self.weight.to_dense()
                self.weight = onednn._reorder_convolution_weight(dense, *geometry, x.shape)
                self._packed_input_shape = x.shape
            weight = self.weight
        if residual is None:
            clamp = ("none", []) if self.ceiling is None else ("hardtanh", [0.0, self.ceiling])
            if self.ceiling == torch.inf:
                clamp = ("relu", [])
            return onednn._convolution_pointwise(x, weight, self.bias, *geometry, *clamp, "")
        relu = "relu" if self.ceiling == torch.inf else None
        residual = to_channels_last(residual, x.dtype)  # these operators require a single dtype
        operands = (weight, self.bias.to(x.dtype), *geometry, "add", None, relu, (), None)
        if self.may_overwrite_residual:
            y = onednn._convolution_pointwise_.binary(residual, x, *operands)
        else:
            y = onednn._convolution_pointwise.binary(x, residual, *operands)
        return y if relu else self.apply_epilogue(y, None)


class PackedLinear(nn.Module):
    """A linear layer on oneDNN, with its weights prepacked for the kernel.

    torch sends float32 products to MKL, which is less than half as fast on AMD's processors.
    `gelu` names an approximation of that activation ("none" is exact) to fuse.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias  # some models read these directly
        self.out_features, self.in_features = weight.shape
        self.gelu: str | None = None
        self._packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), None)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self._packed_weight.dtype).contiguous()
        activation = "gelu" if self.gelu else "none"
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs, self._packed_weight, self.bias, activation, [], self.gelu or ""
        )
        return outputs


def pack_linears(network: nn.Module, dtype: torch.dtype) -> None:
    for module in list(network.modules()):
        for name, child in module.named_children():
            if type(child) is nn.Linear:
                setattr(module, name, PackedLinear(child.weight, child.bias, dtype))


def compute_weight_gradient(left: Tensor, right: Tensor, weight: Tensor) -> Tensor:
    """`left.T @ right`, which has the shape of `weight`."""
    backward = torch.ops.aten.mkldnn_linear_backward_weights
    gradient: Tensor = backward(left.to_mkldnn(), right.to_mkldnn(), weight, False)[0]
    return gradient
