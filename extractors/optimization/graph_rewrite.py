"""Rewriting any convolutional network into its optimized form for one device and precision."""

import operator
import threading
from collections.abc import Callable
from itertools import chain, repeat
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from vidground.extractors.optimization.backend_selection import select_convolution, select_max_pool
from vidground.extractors.optimization.convolutions import Convolution

# The upper clamp bound of each activation, by module type, function or method name.
CEILING_BY_ACTIVATION: dict[Any, float] = {
    **dict.fromkeys([nn.ReLU, functional.relu, torch.relu, "relu", "relu_"], torch.inf),
    **dict.fromkeys([nn.ReLU6, functional.relu6], 6.0),
}

_tracing_lock = threading.Lock()


def optimize_convolutions(
    network: nn.Module, device: torch.device, dtype: torch.dtype, float32_layer_count: int = 0
) -> nn.Module:
    """An equivalent of `network`, which it consumes, for inference under autocast to `dtype`.

    Each convolution absorbs the batch norm, residual sum and ReLU that follow it, and runs
    channels last. The first `float32_layer_count`, the most sensitive to rounding, use float32.
    Hooks are lost. A module that branches on its input is kept, and its children are rewritten
    one by one.
    """
    if not any(network.children()):
        return network.to(device)
    try:
        with _tracing_lock:
            graph = _Tracer().trace(network)
    except (fx.proxy.TraceError, AssertionError, NotImplementedError, RuntimeError, TypeError):
        for name, child in network.named_children():
            network.add_module(
                name, optimize_convolutions(child, device, dtype, float32_layer_count)
            )
        return network.to(device)

    dtypes = chain(repeat(torch.float32, float32_layer_count), repeat(dtype))
    for node in list(graph.nodes):
        module: Any = _get_module(network, node)
        if isinstance(module, nn.Linear):
            module.to(dtype)
        elif isinstance(module, nn.Conv2d | nn.Conv3d) and _is_standard_convolution(module):
            ceiling, folded = _absorb_epilogue(network, node, module)
            convolution_type = select_convolution(folded, device, dtype)
            _replace_module(network, node, convolution_type(folded, ceiling, next(dtypes)))
        elif (
            type(module) in (nn.MaxPool2d, nn.MaxPool3d)
            and (module.dilation, module.ceil_mode, module.return_indices) == (1, False, False)
            and (pool_type := select_max_pool(device))
        ):
            _replace_module(network, node, pool_type(module))
    for node in graph.nodes:
        if (
            isinstance(convolution := _get_module(network, node), Convolution)
            and len(node.args) == 2
        ):
            convolution.may_overwrite_residual = _is_residual_dead(network, node)
    return fx.GraphModule(network, graph).eval().to(device)


class _Tracer(fx.Tracer):
    """Traces through modules that have children, and keeps the others as leaves.

    Tracing patches every nn.Module in the process, so other threads' calls bypass it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.thread = threading.current_thread()

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return not (any(m.children()) or isinstance(m, nn.Identity | nn.Sequential))

    def call_module(self, m: nn.Module, forward: Callable, args: Any, kwargs: Any) -> Any:
        if threading.current_thread() is not self.thread:
            return forward(*args, **kwargs)
        return super().call_module(m, forward, args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        if threading.current_thread() is not self.thread:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)


def _get_module(network: nn.Module, node: fx.Node) -> nn.Module | None:
    return network.get_submodule(str(node.target)) if node.op == "call_module" else None


def _replace_module(network: nn.Module, node: fx.Node, module: nn.Module) -> None:
    node.target = f"optimized_{node.name}"
    network.add_module(node.target, module)


def _is_standard_convolution(convolution: nn.Conv2d | nn.Conv3d) -> bool:
    return (
        type(convolution).forward in (nn.Conv2d.forward, nn.Conv3d.forward)
        and convolution.padding_mode == "zeros"
        and not isinstance(convolution.padding, str)
    )


def _absorb_epilogue(
    network: nn.Module, node: fx.Node, layer: nn.Conv2d | nn.Conv3d
) -> tuple[float | None, nn.Conv2d | nn.Conv3d]:
    """Fuses batch norm, residual and activation. Returns the ceiling and the folded layer."""

    def get_consumer() -> fx.Node:
        return next(iter(node.users)) if len(node.users) == 1 else node

    def absorb_consumer() -> None:
        absorbed = get_consumer()
        absorbed.replace_all_uses_with(node)
        node.graph.erase_node(absorbed)

    norm: Any = _get_module(network, get_consumer())
    if type(norm) in (nn.BatchNorm2d, nn.BatchNorm3d) and norm.track_running_stats:
        layer = nn.utils.fuse_conv_bn_eval(layer, norm)
        absorb_consumer()
    if get_consumer().target is operator.add:
        others = [other for other in get_consumer().args if other is not node]
        if len(others) == 1 and isinstance(others[0], fx.Node) and others[0] < node:
            node.args = (*node.args, others[0])
            absorb_consumer()
    activation = _get_module(network, get_consumer())
    ceiling = CEILING_BY_ACTIVATION.get(
        get_consumer().target if activation is None else type(activation)
    )
    if ceiling is not None:
        absorb_consumer()
    return ceiling, layer


def _is_residual_dead(network: nn.Module, node: fx.Node) -> bool:
    """Whether it is a convolution's output that nothing reads from here on, even through a view."""

    def is_convolution_output(value: fx.Node) -> bool:
        return isinstance(_get_module(network, value), Convolution)

    x, residual = node.all_input_nodes[0], node.all_input_nodes[-1]
    if x is residual or not is_convolution_output(residual):
        return False
    readers = residual.users.keys() - {node}
    while readers and max(readers) < node:
        readers = {
            user for reader in readers if not is_convolution_output(reader) for user in reader.users
        }
    return not readers
