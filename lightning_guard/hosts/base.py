"""What the Trainer's host and a loop's host have in common."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning_guard.compat.private import event_writer
from lightning_guard.engine.host import Host
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.run import Run
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.outputs import Outputs
from lightning_guard.hosts.loop.private import fabric_classes
from lightning_guard.hosts.scalar_queue import ScalarQueue
from lightning_guard.hosts.trackers import send_to_tracker


class Plan(NamedTuple):
    """How many optimizer steps and epochs training is set to last. 0 or `None` sets no limit."""

    steps: int | None
    epochs: int | None


class BaseHost(Host):
    """Keeps the run and writes to the loggers. A subclass sets its rank before `__init__`."""

    plan: Plan

    def __init__(self, run_id: str) -> None:
        # The Trainer's `TensorBoardLogger` is a subclass of Fabric's.
        self._tensorboard_loggers = fabric_classes("loggers.tensorboard", "TensorBoardLogger")
        self.outputs = Outputs(run_id, self._boards, lambda: self.logger_step)
        self.run, self.scalars = Run(self), ScalarQueue(self)
        self._ranks_made, self._findings_shown = Counter[str](), 0

    @property
    def progress(self) -> float | None:  # type: ignore[override]
        steps, epochs = self.plan
        shares = [self.global_step / steps] if steps else []
        if epochs and self.loaders("train") is not None:
            length = self.epoch_length("train") or math.inf
            shares.append((self.epoch + self.batch_idx / length) / epochs)
        return max(shares, default=None)

    def seconds_left(self, per_step: float, epoch_length: int | None) -> float | None:
        (steps, epochs), batches_left = self.plan, []
        if steps and (batches_per_step := self._batches_per_step()):
            batches_left.append((steps - self.global_step) * batches_per_step)
        if epochs and epoch_length:
            batches_left.append((epochs - self.epoch) * epoch_length - self.batch_idx - 1)
        return max(min(batches_left) * per_step, 0.0) if batches_left else None

    def new_ranks(self, check: str) -> Ranks:
        self._ranks_made[check] += 1
        name = f"{self.outputs.run_id}/{check}/{self._ranks_made[check]}"
        return Ranks(self.rank, self.world_size, name)

    def log(self, scalars: Mapping[str, float], *, urgent: bool = False) -> None:
        self.scalars.add(scalars, urgent=urgent)

    def show(self, finding: Finding) -> None:
        if finding.cause != "verified":
            self._findings_shown += 1
            for logger in self.loggers:
                failure = f"could not send a finding to {type(logger).__name__}"
                with self.outputs.tolerating(failure):
                    send_to_tracker(logger, finding, self._findings_shown)

    def _batches_per_step(self) -> float | None:
        return self.accumulation

    def _boards(self) -> list[Any]:
        kinds = self._tensorboard_loggers
        return [event_writer(each.experiment) for each in self.loggers if isinstance(each, kinds)]
