"""What a run was like when its checkpoint was saved, beside what it is like after the resume."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from lightning_guard.compat.devices import is_capturing
from lightning_guard.engine.host import Host
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.readback import QueuedCopy
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.sandbox import lone_sandbox
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.step import Step, loss_of
from lightning_guard.observe.elements import is_plain

_LOSSES_KEPT, _LOSSES_AFTER, _LONGEST_GAP = 12, 3, 32


class Resume(NamedTuple):
    """The first steps after a resume.

    Attributes:
        emptied: The places of optimizers and schedulers that had state, and have none now.
        rates: For each rate that a `LambdaLR` sets: the saved one, what the schedule now gives for
            the same step, and its base rate.
        saved_losses: Some of the last before the checkpoint; `losses` are the first after it.
    """

    emptied: list[str]
    rates: list[tuple[float, float, float]]
    saved_losses: list[float]
    losses: list[float]


class ResumeMonitor(Monitor):
    """Keeps a record for checkpoints, and observes a `Resume` if the run began with one.

    Attributes:
        saved: The record that the checkpoint held, until the resume has been observed.
    """

    def __init__(self, runner: Runner, saved: dict[str, Any] | None) -> None:
        super().__init__(runner)
        self._losses: deque[QueuedCopy] = deque(maxlen=_LOSSES_KEPT)
        self.saved, self._resume = saved, Resume([], [], [], [])
        self._is_due = False

    def record(self) -> dict[str, Any]:
        """Return what a checkpoint keeps, in builtin types that `weights_only` can load."""
        return {
            "global_step": self.host.global_step,
            "epochs": self.host.planned_epochs,
            "with_state": [place for place, each in _stateful(self.host) if _has_state(each)],
            "losses": [loss for each in self._losses if math.isfinite(loss := each.read()[0])],
        }

    def batch_started(self, batch: Any, batch_idx: int) -> None:
        host, saved, self._is_due = self.host, self.saved, True
        if self.counts.batches > 1 or saved is None:
            return
        if not (host.is_resumed and saved["global_step"] == host.global_step):
            self.saved = None
            return
        found = dict(_stateful(host))
        emptied = [p for p in saved["with_state"] if p in found and not _has_state(found[p])]
        rates = []
        schedules = [each for each in found.values() if isinstance(each, LambdaLR)]
        # With the same length, a leap is part of the plan. A function may keep state of its own.
        if schedules and (host.planned_epochs is None or saved["epochs"] != host.planned_epochs):
            step, functions = host.training_step(batch_idx), [x.lr_lambdas for x in schedules]
            with (
                suppress(CannotRerun),
                lone_sandbox(step, host.device, functions, host.world_size) as sandbox,
                sandbox.attempt(),
            ):
                rates = [each for schedule in schedules for each in _rates(schedule)]
        self._resume = Resume(emptied, rates, saved["losses"], [])

    def step_ended(self, step: Step, output: Any) -> None:
        if self._is_due and step.is_training and is_plain(loss := loss_of(output)):
            self._is_due = False
            if self.host.objective == 0 and not is_capturing(self.host.device):
                self._losses.append(QueuedCopy(loss.detach().float().sum()[None]))

    def batch_ended(self, batch: Any) -> None:
        if self.saved is None:
            self.pause(min(self.counts.batches // 16, _LONGEST_GAP))
        elif self.counts.batches >= _LOSSES_AFTER:
            self.training_ended()

    def training_ended(self) -> None:
        saved, self.saved = self.saved, None
        if saved is not None and self.counts.batches:
            self.runner.observe(self._resume._replace(losses=self.record()["losses"]))


def _stateful(host: Host) -> Iterator[tuple[str, Any]]:
    """Yield the loop's optimizers and schedulers, and those in attributes of the user's objects."""
    own = {"optimizers": host.optimizers, "lr_schedulers": host.schedulers}
    yield from ((f"{name}[{n}]", x) for name, some in own.items() for n, x in enumerate(some))
    known = {id(each) for some in own.values() for each in some}
    for owner, value in host.users_objects():
        for name, member in list(getattr(value, "__dict__", {}).items()):
            if isinstance(member, (Optimizer, LRScheduler)) and id(member) not in known:
                yield f"{owner}.{name}", member


def _has_state(stateful: Any) -> bool:
    if isinstance(stateful, Optimizer):
        return any(stateful.state.values())
    return bool(getattr(stateful, "last_epoch", 1) > 0)


def _rates(scheduler: LambdaLR) -> Iterator[tuple[float, float, float]]:
    """Yield a `Resume`'s rates. Unlike others, a `LambdaLR` does not save its schedule's length."""
    rates = scheduler.lr_lambdas, scheduler.get_last_lr(), scheduler.base_lrs
    for function, saved, base in zip(*rates, strict=False) if scheduler.last_epoch > 0 else ():
        yield float(saved), float(base * function(scheduler.last_epoch)), float(base)
