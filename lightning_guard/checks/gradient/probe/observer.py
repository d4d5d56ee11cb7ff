"""The user's step, forward and backward, in the forms that it comes in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.hosts.trainer.private import attached_trainer
from lightning_guard.hosts.trainer.step import (
    call_step,
    loss_of,
    manual_optimization_intercepted,
    training_arguments,
)


class NoLoss(Exception):
    """The step skipped the batch."""


Keep = Callable[[str, Tensor], Tensor | None]
"""Takes what is wanted of a parameter's gradient, which the step may go on to overwrite."""


def nothing(name: str, gradient: Tensor) -> None:
    return None


def whole(name: str, gradient: Tensor) -> Tensor:
    return gradient.clone()


class Outcome(NamedTuple):
    """The loss, and what was kept of each gradient."""

    loss: Tensor
    gradients: dict[str, Tensor]


class Step(Protocol):
    """Runs inside a sandbox. `scale` multiplies the loss for backward; `None` may skip backward."""

    @property
    def module(self) -> nn.Module: ...

    def __call__(self, batch: Any, scale: float | None, keep: Keep) -> Outcome: ...


@dataclass
class LossFunction:
    """A plain module with a `loss_fn(module, batch)`."""

    module: nn.Module
    loss_fn: Callable[[Any, Any], Any]

    def __call__(self, batch: Any, scale: float | None, keep: Keep) -> Outcome:
        return _finish(self.module, self.loss_fn(self.module, batch), scale, Tensor.backward, keep)


@dataclass
class TrainingStep:
    module: LightningModule
    batch_idx: int

    def __call__(self, batch: Any, scale: float | None, keep: Keep) -> Outcome:
        arguments = training_arguments(self.module, batch, self.batch_idx)
        if not self.module.automatic_optimization:
            return self._manually(arguments, scale or 1.0, keep)
        output = call_step(self.module, "training_step", *arguments)
        return _finish(self.module, output, scale, self.module.backward, keep)

    def _manually(self, arguments: tuple[Any, ...], scale: float, keep: Keep) -> Outcome:
        """Return the sum of the losses, and the gradients that the optimizers would have used."""
        if attached_trainer(self.module) is None:
            raise CannotRerun("manual optimization needs a Trainer")
        names: dict[Tensor, str] = {p: name for name, p in self.module.named_parameters()}
        losses: list[Tensor] = []
        used: dict[str, Tensor] = {}
        fresh: dict[str, Tensor] = {}

        def on_backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            losses.append(loss.detach())
            _scaled(loss, scale).backward(*args, **kwargs)
            # Taken now: the step may go on to clip them, and a clipped gradient is no mean.
            fresh.clear()
            fresh.update(_gradients(self.module, keep))

        def on_step(optimizer: Optimizer) -> None:
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                if (name := names.get(parameter, "")) in fresh:
                    used[name] = fresh.pop(name)
                parameter.grad = None

        with manual_optimization_intercepted(self.module, on_backward=on_backward, on_step=on_step):
            call_step(self.module, "training_step", *arguments)
        if not losses:
            raise NoLoss("the step did not call `manual_backward`")
        total = sum((loss.sum() for loss in losses[1:]), losses[0].sum())
        return Outcome(total, used or fresh)


def _finish(
    module: nn.Module,
    output: Any,
    scale: float | None,
    backward: Callable[[Tensor], None],
    keep: Keep,
) -> Outcome:
    loss = loss_of(output)
    if loss is None:
        raise NoLoss("the step returned no loss")
    if scale is not None:
        backward(_scaled(loss, scale))
    return Outcome(loss.detach(), _gradients(module, keep))


def _scaled(loss: Tensor, scale: float) -> Tensor:
    return loss if scale == 1 else loss * scale


def _gradients(module: nn.Module, keep: Keep) -> dict[str, Tensor]:
    gradients = ((name, p.grad) for name, p in module.named_parameters() if p.grad is not None)
    with torch.no_grad():
        return {name: kept for name, g in gradients if (kept := keep(name, g)) is not None}
