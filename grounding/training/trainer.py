"""The training loop, on one device or on several."""

import logging
import math
import random
import time
from collections import Counter
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import send_to_device

from vidground.extractors.runtime.precision import select_training_dtype
from vidground.grounding.data.loader import BatchLoader
from vidground.grounding.inference.prediction import LOG_INTERVAL_SECONDS
from vidground.grounding.models.base import Batch, GroundingModel
from vidground.grounding.models.settings import Settings
from vidground.grounding.training.weight_average import WeightAverage
from vidground.pipeline.errors import InputError

log = logging.getLogger("vidground.training")

PROCESS_GROUP_TIMEOUT = timedelta(hours=2)  # other ranks block while rank 0 validates


class DivergedError(InputError):
    """The loss or the weights stopped being finite."""


def initialize_accelerator(
    device: torch.device, is_distributed: bool
) -> tuple[Accelerator, torch.device]:
    """Join the launcher's process group, if any. Return the Accelerator and this rank's device."""
    handlers = [
        # A language model has no gradient while it is frozen.
        DistributedDataParallelKwargs(find_unused_parameters=True),
        InitProcessGroupKwargs(backend=None, timeout=PROCESS_GROUP_TIMEOUT),
    ]
    # Accelerate's device and precision are process-global, so a later call could not change
    # them. It is used only for the process group.
    accelerator = Accelerator(
        cpu=is_distributed and device.type == "cpu",
        device_placement=False,
        mixed_precision="no",
        kwargs_handlers=handlers,
    )
    return accelerator, accelerator.device if is_distributed and device.type == "cuda" else device


def seed_global_generators(seed: int) -> None:
    """Seed torch, and the generators of NumPy and `random`, which a user's model may use."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def get_learning_rate_factor(
    settings: Settings, epoch: int, step_count: int, steps_per_epoch: int
) -> float:
    """The multiplier of the learning rate. `epoch` and `step_count` count from 1."""
    total_steps = settings.epochs * steps_per_epoch
    factor = 0.1 ** sum(epoch > milestone for milestone in settings.milestones)
    factor *= min(step_count / max(settings.warmup_fraction * total_steps, 1), 1)
    if settings.schedule == "cosine":
        factor *= (1 + math.cos(math.pi * (step_count - 1) / total_steps)) / 2
    return factor


class Trainer:
    def __init__(self, model: GroundingModel[Any], accelerator: Accelerator) -> None:
        self.model, self.accelerator, self.settings = model, accelerator, model.settings
        use_mixed_precision = model.device.type == "cuda" and self.settings.mixed_precision
        self.dtype = select_training_dtype(model.device) if use_mixed_precision else torch.float32
        self.scaler = torch.amp.GradScaler(model.device.type, enabled=self.dtype == torch.float16)
        undecayed = model.get_undecayed_parameters()
        self.optimizer = torch.optim.AdamW(
            [
                {"params": group, "lr": rate, "initial_lr": rate, "weight_decay": decay}
                for parameters, rate in model.get_parameter_groups()
                for is_exempt, decay in ((False, self.settings.weight_decay), (True, 0))
                if (group := [item for item in parameters if (item in undecayed) == is_exempt])
            ],
            betas=(0.9, self.settings.beta2),
            fused=True,
        )
        self._distributed_model = accelerator.prepare_model(model)
        self.weight_average = WeightAverage(model, self.settings.ema_decay)

    def state_dict(self) -> dict[str, Any]:
        return {name: component.state_dict() for name, component in self._get_components().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, component in self._get_components().items():
            if state.get(name):  # a disabled scaler or average has no state
                component.load_state_dict(state[name])

    def run_epoch(self, loader: BatchLoader, epoch: int) -> dict[str, float]:
        """Return the mean loss and mean terms. The RNG is reseeded, so resuming is exact."""
        entropy = [self.settings.seed, epoch, self.accelerator.process_index]
        seed_global_generators(int(np.random.default_rng(entropy).integers(2**63)))
        self._distributed_model.train()
        totals: Counter[str] = Counter()
        next_log_seconds = time.monotonic() + LOG_INTERVAL_SECONDS
        for step, batch in enumerate(loader.iter_batches(epoch), 1):
            step_count = (epoch - 1) * len(loader) + step
            factor = get_learning_rate_factor(self.settings, epoch, step_count, len(loader))
            for group in self.optimizer.param_groups:
                group["lr"] = group["initial_lr"] * factor
            losses = self.step(batch, epoch)
            self.weight_average.update(step_count)
            if non_finite := [name for name, value in losses.items() if not np.isfinite(value)]:
                raise self._create_diverged_error(
                    f"The {non_finite[0]} loss is {losses[non_finite[0]]}", epoch
                )
            totals.update(losses)
            if time.monotonic() > next_log_seconds and self.accelerator.is_main_process:
                next_log_seconds = time.monotonic() + LOG_INTERVAL_SECONDS
                mean = totals.total() / step
                log.info("Epoch %d, step %d of %d: loss %.4f", epoch, step, len(loader), mean)
        if not all(tensor.isfinite().all() for tensor in self.model.state_dict().values()):
            raise self._create_diverged_error("The weights hold NaN or infinity", epoch)
        terms = {f"loss_{name}": total / len(loader) for name, total in totals.items()}
        return {"loss": sum(terms.values()), **terms}

    def step(self, batch: Batch, epoch: int) -> dict[str, float]:
        """Run one optimizer step. Return the loss terms, averaged over the processes."""
        device = self.model.device
        with torch.autocast(device.type, self.dtype, self.dtype != torch.float32):
            losses = self._distributed_model(
                send_to_device(batch, device, non_blocking=True), epoch
            )
        terms = torch.stack([loss.float() for loss in losses.values()])
        self.scaler.scale(terms.sum()).backward()
        if self.settings.max_gradient_norm:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.max_gradient_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        means = self.accelerator.reduce(terms.detach(), "mean")
        return dict(zip(losses, means.tolist(), strict=True))

    def _get_components(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "optimizer": self.optimizer,
            "scaler": self.scaler,
            "ema": self.weight_average,
        }

    def _create_diverged_error(self, reason: str, epoch: int) -> DivergedError:
        precision_hint = " or mixed_precision=false" if self.dtype != torch.float32 else ""
        return DivergedError(
            f"{reason} in epoch {epoch}, so training has stopped; any earlier checkpoint is kept. "
            "Start a new run with a "
            f"learning_rate below {self.settings.learning_rate}{precision_hint}."
        )
