"""Take the loss and the gradients from one rerun."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_guard.engine.step import Observer, Step

Keep = Callable[[str, Tensor], Tensor | None]
"""Takes what is wanted of a parameter's gradient, which the step may go on to overwrite."""


def copy_of(parameter: str | None) -> Keep:
    """Keep a copy of one parameter's gradient, or with `None` of all."""
    return lambda name, gradient: gradient.clone() if parameter in (None, name) else None


class Outcome(NamedTuple):
    """The sum of the losses, and what was kept of the gradients that the optimizers would use.

    Attributes:
        count: What the step returned under that name.
    """

    loss: Tensor
    gradients: dict[str, Tensor]
    count: Any


def run_step(step: Step, batch: Any, scale: float | None, keep: Keep) -> Outcome | None:
    """Run the step inside a sandbox. Return `None` if it skips the batch.

    Args:
        scale: Multiplies the loss for the backward pass. `None` skips that pass where it can.
    """
    step.run(batch, seen := _GradientCollector(step.module, scale, keep))
    if not seen.losses:
        return None
    first, *others = seen.losses
    total = sum((loss.sum() for loss in others), first.sum()) if step.updates_itself else first
    return Outcome(total.detach(), seen.used or seen.fresh, seen.count)


class _GradientCollector(Observer):
    def __init__(self, module: nn.Module, scale: float | None, keep: Keep) -> None:
        self.losses: list[Tensor] = []
        self.fresh: dict[str, Tensor] = {}
        self.used: dict[str, Tensor] = {}
        self.count: Any = None
        self._module, self._scale, self._keep = module, scale, keep

    def on_loss(self, loss: Tensor) -> float | None:
        self.losses.append(loss)  # with its graph, or a trace would take their sum for a constant
        return self._scale

    def on_output(self, output: Any) -> None:
        self.count = output.get("count") if isinstance(output, Mapping) else None

    @torch.no_grad()
    def on_gradients(self) -> None:
        # Taken now: the step may go on to clip them, and a clipped gradient is no mean.
        gradients = ((n, p.grad) for n, p in self._module.named_parameters() if p.grad is not None)
        self.fresh = {n: kept for n, g in gradients if (kept := self._keep(n, g)) is not None}

    def on_update(self, optimizer: Optimizer | None) -> None:
        if optimizer is not None:
            updated = {id(p) for group in optimizer.param_groups for p in group["params"]}
            for name, parameter in self._module.named_parameters():
                if id(parameter) in updated:
                    parameter.grad = None
                    self.used |= {name: self.fresh.pop(name)} if name in self.fresh else {}
