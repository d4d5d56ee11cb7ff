"""The ways in which a probe departs from a real step."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_guard.checks.gradient.compare.tolerance import Jitter, Rounding
from lightning_guard.checks.gradient.probe import frozen_batch_norm
from lightning_guard.checks.gradient.probe.fixed_randomness import (
    QUANTILES,
    ConstantNoise,
    draws_noise,
    switch_off_dropout,
)
from lightning_guard.compat.autograd import without_gradient_hooks
from lightning_guard.compat.dispatch import Op, TorchDispatchMode
from lightning_guard.engine.ops.float32 import in_float32
from lightning_guard.engine.step import Step

Context = AbstractContextManager[Any]


@dataclass(frozen=True)
class Conditions:
    """How a probe differs from a real step.

    Attributes:
        quiet: Random draws are constants.
        frozen: BatchNorm uses the statistics of the whole batch.
        jitter: The relative disturbance of long sums.
    """

    quiet: bool = True
    frozen: bool = True
    jitter: float = 0.0
    on_cpu: bool = False


STEADY = Conditions()
UNFROZEN = Conditions(frozen=False)
ON_CPU = Conditions(frozen=False, on_cpu=True)
NATURAL = Conditions(quiet=False, frozen=False)


@dataclass
class Traits:
    """What the first run of a step showed, and what later probes do about it.

    Attributes:
        quantile: The quantile that replaces each of torch's draws, or `None` to leave them alone.
        float16_scale: What the loss is multiplied by at the real size, if the step uses float16.
        is_widened: Probes run in float32 although the step does not.
    """

    rounding: Rounding = field(default_factory=Rounding)
    draws: int = 0
    quantile: float | None = QUANTILES[0]
    communicates: bool = False
    statistics: frozen_batch_norm.Statistics = field(default_factory=dict)
    has_halves: bool = False
    is_widened: bool = False
    float16_scale: float | None = None

    @contextmanager
    def imposing(self, conditions: Conditions, step: Step, share: float) -> Iterator[None]:
        """Impose conditions, inside a sandbox, on a run of `share` times the real batch size."""
        module = step.module
        if conditions.quiet:
            switch_off_dropout(module)
        if conditions.frozen:
            frozen_batch_norm.freeze(self.statistics)
        if conditions.on_cpu:
            _swap_in_cpu_copies(module)
        with ExitStack() as stack:
            # Such hooks clip or mask the finished gradient, which is then no mean by design.
            stack.enter_context(without_gradient_hooks(module.parameters()))
            # cuDNN would time its kernels for sizes that training never uses.
            if share != 1 and torch.backends.cudnn.benchmark:
                stack.callback(setattr, torch.backends.cudnn, "benchmark", True)
                torch.backends.cudnn.benchmark = False
            if conditions.quiet and self.quantile is not None:
                most_draws = 100 + 10 * self.draws * math.ceil(share)
                stack.enter_context(ConstantNoise(self.quantile, most_draws))
            if conditions.jitter:
                stack.enter_context(Jitter(conditions.jitter))
            if self.is_widened:
                stack.enter_context(in_float32(step))
            yield


class Survey(TorchDispatchMode):
    """Counts a run's random draws and notes its dtypes."""

    def __init__(self) -> None:
        super().__init__()
        self.draws = 0
        self.dtypes: set[torch.dtype] = set()

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.draws += draws_noise(op, args, kwargs or {})
        result = op(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.dtypes.add(result.dtype)
        return result


def _swap_in_cpu_copies(root: nn.Module) -> None:
    """Replace a model's tensors with copies on the CPU. Only a sandbox can undo this."""
    copies: dict[int, Tensor] = {}

    def on_cpu(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copy = tensor.detach().cpu()
            is_parameter = isinstance(tensor, nn.Parameter)
            copies[id(tensor)] = nn.Parameter(copy, tensor.requires_grad) if is_parameter else copy
        return copies[id(tensor)]

    for module in root.modules():
        attributes = vars(module)
        for holder in (attributes, attributes["_parameters"], attributes["_buffers"]):
            holder.update({k: on_cpu(v) for k, v in holder.items() if isinstance(v, Tensor)})
        if "_device" in attributes:  # behind `.device` of a LightningModule or a metric
            attributes["_device"] = torch.device("cpu")
