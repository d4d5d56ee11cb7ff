"""The two questions that a real step cannot answer."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.compat.patching import do_nothing
from lightning_guard.engine.batches.tree import clone_batch
from lightning_guard.engine.host import Host
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.collectives import NoCollectives
from lightning_guard.engine.rerun.sandbox import Sandbox
from lightning_guard.engine.step import Observer, Step
from lightning_guard.observe.call_listener import Watcher


class _Losses(Observer):
    def __init__(self, factor: float | None, on_update: Callable[..., None] = do_nothing) -> None:
        self.losses: list[Tensor] = []
        self._factor, self._on_update = factor, on_update

    def on_loss(self, loss: Tensor) -> float | None:
        self.losses.append(loss.detach())
        return self._factor

    def on_update(self, optimizer: Optimizer | None) -> None:
        self._on_update(optimizer)


def watch_rerun(
    host: Host,
    step: Step,
    batch: Any,
    watcher: Watcher,
    on_update: Callable[..., None] = do_nothing,
) -> None:
    """Show an eager rerun to a watcher, since it cannot see into compiled code.

    Raises:
        CannotRerun: Also for whatever the step raises.
    """
    modes = _alone(host), watcher.watching(is_rerun=True)
    with _sandbox(host, step, batch) as sandbox, sandbox.attempt(*modes):
        step.run(clone_batch(batch), _Losses(1.0, on_update))


def shapes_the_loss(host: Host, step: Step, batch: Any, names: Collection[str]) -> bool:
    """Say whether other weights give another loss, for values that pass through Python."""

    def losses(*, is_shaken: bool) -> list[list[float]]:
        with sandbox.attempt(_alone(host)) as parameters:
            for parameter in (parameters[n] for n in names if is_shaken and n in parameters):
                ripple = torch.arange(parameter.numel(), device=parameter.device).cos()
                parameter.data = (
                    parameter.data + ripple.view(parameter.shape).to(parameter.dtype) / 8
                )
            step.run(clone_batch(batch), seen := _Losses(None))
            return [loss.flatten().tolist() for loss in seen.losses]

    with _sandbox(host, step, batch) as sandbox:
        plain = losses(is_shaken=False)
        if losses(is_shaken=True) == plain:
            return False
        if losses(is_shaken=False) != plain:
            raise CannotRerun("the step gives another loss each time")
        return True


@contextmanager
def _sandbox(host: Host, step: Step, batch: Any) -> Iterator[Sandbox]:
    if step.is_sharded:
        raise CannotRerun("one rank cannot rerun a sharded model")
    with Sandbox(step, host.device, batch) as sandbox:
        try:
            yield sandbox
        except Exception as error:
            raise CannotRerun(f"a rerun raised {type(error).__name__}") from error


def _alone(host: Host) -> Any:
    return NoCollectives() if host.world_size > 1 else nullcontext()
