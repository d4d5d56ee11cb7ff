"""Take the loss and the gradients from one rerun."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_guard.compat.dispatch import without_modes
from lightning_guard.engine.step import Observer, Step
from lightning_guard.engine.tensors.finite import is_finite

Keep = Callable[[str, Tensor], Tensor | None]
"""Takes what is wanted of a parameter's gradient, which the step may go on to overwrite."""


def nothing(name: str, gradient: Tensor) -> None:
    return None


class NoLoss(Exception):
    """The step skipped the batch."""


class Outcome(NamedTuple):
    """The sum of the losses, and what was kept of the gradients that the optimizers would use.

    Attributes:
        count: What the step returned under that name.
    """

    loss: Tensor
    gradients: dict[str, Tensor]
    count: Any = None


def run_step(
    step: Step, batch: Any, scale: float | None, keep: Keep, *, if_finite: bool = False
) -> Outcome:
    """Run inside a sandbox. `scale` multiplies the loss for backward; `None` may skip backward.

    Args:
        if_finite: Skip it too where the loss is NaN or Inf.
    """
    step.run(batch, seen := _GradientCollector(step.module, scale, keep, if_finite))
    if not seen.losses:
        missing = "did not call `manual_backward`" if step.updates_itself else "returned no loss"
        raise NoLoss(f"the step {missing}")
    first, *others = seen.losses
    total = sum((loss.sum() for loss in others), first.sum()) if step.updates_itself else first
    return Outcome(total.detach(), seen.used or seen.fresh, seen.count)


class _GradientCollector(Observer):
    def __init__(self, module: nn.Module, scale: float | None, keep: Keep, if_finite: bool) -> None:
        self.losses: list[Tensor] = []
        self.fresh: dict[str, Tensor] = {}
        self.used: dict[str, Tensor] = {}
        self.count: Any = None
        self._module, self._scale, self._keep = module, scale, keep
        self._if_finite = if_finite

    def on_loss(self, loss: Tensor) -> float | None:
        self.losses.append(loss)  # with its graph, or a trace would take their sum for a constant
        with without_modes():
            return None if self._if_finite and not is_finite(loss) else self._scale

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
