"""An exponential moving average (EMA) of a model's parameters."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class WeightAverage:
    """With a `decay` of 0 it holds nothing, and the model's own parameters are used."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._decay = decay
        self._parameters = dict(model.named_parameters()) if decay else {}
        self._averages = {name: value.detach().clone() for name, value in self._parameters.items()}

    @torch.no_grad()
    def update(self, step_count: int) -> None:
        # The decay warms up, or a short run's average would be dominated by the initial weights.
        decay = min(self._decay, (1 + step_count) / (10 + step_count))
        if self._averages:
            update_averages = get_ema_multi_avg_fn(decay)  # a few kernels for all tensors
            update_averages(list(self._averages.values()), list(self._parameters.values()), None)

    @contextmanager
    def apply_to_model(self) -> Iterator[None]:
        self._swap_values()
        try:
            yield
        finally:
            self._swap_values()

    def state_dict(self) -> dict[str, Tensor]:
        return self._averages

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, average in self._averages.items():
            average.copy_(state[name])

    @torch.no_grad()
    def _swap_values(self) -> None:
        for name, parameter in self._parameters.items():
            average, self._averages[name] = self._averages[name], parameter.detach().clone()
            parameter.copy_(average)
