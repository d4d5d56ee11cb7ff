"""What a verdict needs to know about the running Trainer."""

import inspect
import math
import os
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_guard.checks.memory.holders.capacity import emptied_between_epochs
from lightning_guard.checks.memory.holders.census import Tier, take_census
from lightning_guard.checks.memory.holders.labels import module_label
from lightning_guard.checks.memory.limits.pressure import Pressure
from lightning_guard.checks.memory.sample.worker_channel import Look
from lightning_guard.checks.memory.sample.workers import Loaders
from lightning_guard.compat import os_counters as counters
from lightning_guard.compat.frames import locals_of
from lightning_guard.compat.limits import Resource, Usage
from lightning_guard.engine.ops.code_owner import code_owner
from lightning_guard.findings.finding import Phase
from lightning_guard.findings.outputs import phase_of
from lightning_guard.hosts.trainer.feeding import running_iterators
from lightning_guard.hosts.trainer.namespaces import lightning_classes


class Scene:
    """One `fit`, `validate`, `test` or `predict`: its objects, its limits and its length."""

    def __init__(self, trainer: Trainer, loaders: Loaders) -> None:
        self.trainer, self.loaders = trainer, loaders
        self.pressures: dict[object, Pressure] = {}

    def look(self) -> dict[int, Look]:
        """Take a census of the main process."""
        pid = os.getpid()
        footprint, heap = counters.footprint(pid), counters.heap()
        return {pid: Look(take_census(self._roots()), footprint, heap)}

    def usages(self, resource: Resource | None = None) -> list[Usage]:
        """Return the last reading of each limit, or of each on one resource."""
        return [p.usage for p in self.pressures.values() if resource in (p.usage.resource, None)]

    def room(self, resource: Resource) -> float:
        """Return this rank's share of what is left of the nearest limit."""
        ranks = self.trainer.num_devices
        shares = (usage.room / (ranks if usage.scope else 1) for usage in self.usages(resource))
        return min(shares, default=math.inf)

    def emptied(self) -> frozenset[str]:
        return emptied_between_epochs([self.trainer.lightning_module, *self._callbacks()])

    def epoch_length(self, phase: Phase) -> int | None:
        """Return the batches in an epoch of a phase, if its loaders tell."""
        names = {"train": "training", "validation": "val"}
        batches = getattr(self.trainer, f"num_{names.get(phase, phase)}_batches")
        total = sum(batches) if isinstance(batches, list) else batches
        return int(total) if math.isfinite(total) and total else None

    def expects_an_end(self, phase: Phase) -> bool:
        """Say whether the run is set up as if epochs of unknown length do end."""
        trainer = self.trainer
        return phase != "train" or (trainer.max_steps == -1 and (trainer.max_epochs or 0) > 1)

    def seconds_left(self, per_step: float, epoch_length: int | None) -> float | None:
        """Return how long this `fit` will go on, or `None` if nothing says when it ends."""
        trainer, ends = self.trainer, []
        if trainer.state.fn != "fit":
            return None
        if trainer.max_steps >= 0:
            steps = (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches
            ends.append(steps * per_step)
        if epoch_length and trainer.max_epochs is not None and trainer.max_epochs >= 0:
            done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
            steps = (trainer.max_epochs - trainer.current_epoch) * epoch_length - done
            ends.append(steps * per_step)
        timers = (
            c for c in self._callbacks() if isinstance(c, lightning_classes("callbacks.Timer"))
        )
        ends += [left for timer in timers if (left := timer.time_remaining()) is not None]  # type: ignore[attr-defined]
        return max(min(ends), 0.0) if ends else None

    def _callbacks(self) -> list[Any]:
        return self.trainer.callbacks  # type: ignore[attr-defined]

    def _roots(self) -> Iterator[tuple[str, Any, Tier]]:
        trainer = self.trainer
        yield "module", trainer.lightning_module, Tier.DATA
        yield "datamodule", getattr(trainer, "datamodule", None), Tier.DATA
        names = [type(callback).__name__ for callback in self._callbacks()]
        for index, (name, callback) in enumerate(zip(names, self._callbacks(), strict=True)):
            twins = names[:index].count(name)
            yield f"callbacks.{name}{f'[{twins}]' if twins else ''}", callback, Tier.DATA
        for name, loader in self.loaders.named():
            yield name, loader, Tier.DATA
        for index, iterator in enumerate(running_iterators(trainer)):
            yield f"{phase_of(trainer)}_iterators[{index}]", iterator, Tier.TRAINER
        yield "trainer", trainer, Tier.TRAINER
        yield from _callers_variables()


def _callers_variables() -> Iterator[tuple[str, Any, Tier]]:
    """Yield the variables of the user's code that called the Trainer."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if code_owner(frame.f_globals.get("__name__")) == "user":
            place, function = module_label(frame.f_globals), frame.f_code.co_name
            prefix = place if function == "<module>" else f"{place}.{function}()"
            for name, value in locals_of(frame).items():
                yield f"{prefix}.{name}", value, Tier.CALLERS
