"""When clipping is measured, and how the numbers reach the loggers without a sync."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.compat.compiled import uncompiled
from lightning_guard.engine.readback import QueuedCopy
from lightning_guard.hosts.trainer.host import TrainerHost
from lightning_guard.hosts.trainer.private import logger_step
from lightning_guard.remedies.clipping.group_rules import ClippingRule
from lightning_guard.remedies.clipping.metrics import Peaks, Reading


class Logbook:
    """The `guard/clipping/` scalars of one `fit`, on the rank that has the loggers.

    Args:
        from_first_step: Do not wait for the first logging step, which a short run never reaches.
    """

    def __init__(self, trainer: Trainer, *, from_first_step: bool) -> None:
        self._trainer, self._host = trainer, TrainerHost.of(trainer)
        self._from_first_step = from_first_step
        self._every = self._host.log_every
        self._logged_period: dict[Optimizer, int] = {}
        self._readings: dict[Optimizer, tuple[int, Reading]] = {}
        self._peaks: dict[Optimizer, Peaks] = defaultdict(Peaks)
        self._outbox = ExitStack()
        self._outbox.enter_context(self._host.sending_scalars())

    def close(self) -> None:
        with self._outbox, self.tolerating():
            for optimizer, peaks in self._peaks.items():  # those after the last logging step
                if reading := peaks.reading():
                    self._send(optimizer, reading)

    def is_due(self, optimizer: Optimizer) -> bool:
        """Say whether this is the optimizer's first step on or after a logging step."""
        if optimizer not in self._logged_period:
            passed = logger_step(self._trainer) // self._every
            self._logged_period[optimizer] = -1 if self._from_first_step else passed
        return self._period() != self._logged_period[optimizer]

    def has_reading(self, optimizer: Optimizer) -> bool:
        """Say whether this step has a reading. One that an aborted step left does not count."""
        step, reading = self._readings.get(optimizer, (None, None))
        return bool(reading) and step == logger_step(self._trainer)

    def note(self, optimizer: Optimizer, reading: Reading) -> None:
        self._readings[optimizer] = logger_step(self._trainer), reading

    def note_norms(
        self, optimizer: Optimizer, portions: Sequence[tuple[ClippingRule, Tensor | None]]
    ) -> None:
        """Take the norms that clipping has returned, on any step."""
        with self.tolerating():
            self._peaks[optimizer].add(portions)

    @uncompiled
    def end_step(self, optimizer: Optimizer) -> None:
        """Send off this step's reading."""
        if self.has_reading(optimizer):
            _, reading = self._readings.pop(optimizer)
            self._logged_period[optimizer] = self._period()
            with self.tolerating():
                self._send(optimizer, reading | self._peaks[optimizer].reading())

    def tolerating(self) -> AbstractContextManager[None]:
        return self._host.outputs.tolerating("could not measure the clipping")

    def _period(self) -> int:
        return (logger_step(self._trainer) + 1) // self._every

    def _send(self, optimizer: Optimizer, reading: Reading) -> None:
        optimizers = self._trainer.optimizers
        number = optimizers.index(optimizer) if optimizer in optimizers else 0
        suffix = f"_optimizer_{number}" if number else ""
        tags = [f"guard/clipping/{name}{suffix}" for name in reading]
        numbers = torch.stack(list(reading.values()))
        self._host.scalars.add_later(tags, QueuedCopy(numbers))
