"""When clipping is measured, and how the numbers reach the loggers without a sync."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_guard.hosts.trainer.host import TrainerHost
from lightning_guard.hosts.trainer.private import logger_step
from lightning_guard.remedies.clipping.metrics import Reading


class Logbook:
    """The `guard/clipping/` scalars of one `fit`, on the rank that has the loggers.

    Args:
        from_first_step: Do not wait for the first logging step, which a short run never reaches.
    """

    def __init__(self, trainer: Trainer, *, from_first_step: bool) -> None:
        self._trainer, self._host = trainer, TrainerHost.of(trainer)
        self._from_first_step = from_first_step
        self._every: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
        self._logged_period: dict[Optimizer, int] = {}
        self._readings: dict[Optimizer, tuple[int, Reading]] = {}
        self._outbox = ExitStack()
        self._outbox.enter_context(self._host.scalars.opened())

    def close(self) -> None:
        self._outbox.close()

    def is_due(self, optimizer: Optimizer) -> bool:
        """Say whether this is the optimizer's first step on or after a logging step."""
        trainer = self._trainer
        if not (self._every and trainer.loggers and trainer.is_global_zero):
            return False
        if optimizer not in self._logged_period:
            passed = logger_step(trainer) // self._every
            self._logged_period[optimizer] = -1 if self._from_first_step else passed
        return self._period() != self._logged_period[optimizer]

    def has_reading(self, optimizer: Optimizer) -> bool:
        """Say whether this step has a reading. One that an aborted step left does not count."""
        step, reading = self._readings.get(optimizer, (None, None))
        return bool(reading) and step == logger_step(self._trainer)

    def note(self, optimizer: Optimizer, reading: Reading) -> None:
        self._readings[optimizer] = logger_step(self._trainer), reading

    def end_step(self, optimizer: Optimizer) -> None:
        """Send off this step's reading."""
        if self.has_reading(optimizer):
            _, reading = self._readings.pop(optimizer)
            self._logged_period[optimizer] = self._period()
            with self.tolerating():
                self._send(optimizer, reading)

    @contextmanager
    def tolerating(self) -> Iterator[None]:
        with self._host.outputs.tolerating("could not measure the clipping"):
            yield

    def _period(self) -> int:
        return (logger_step(self._trainer) + 1) // self._every

    def _send(self, optimizer: Optimizer, reading: Reading) -> None:
        optimizers = self._trainer.optimizers
        number = optimizers.index(optimizer) if optimizer in optimizers else 0
        suffix = f"_optimizer_{number}" if number else ""
        tags = [f"guard/clipping/{name}{suffix}" for name in reading]
        numbers = torch.stack(list(reading.values()))
        self._host.scalars.add_later(tags, self._host.readback.request(numbers))
