"""Count the updates that torchmetrics objects hold when training or validation begins."""

import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.step import Step

_LASTING = ("MaxMetric", "MinMetric", "SumMetric", "MinMaxMetric", "Running", "MetricTracker")
"""These are meant to outlast an epoch, and so are the metrics inside them."""


class CarriedOver(NamedTuple):
    """A metric that was computed, and has gathered updates for a further epoch or validation."""

    name: str
    earlier: int
    updates: int


class SharedMetric(NamedTuple):
    """A metric that validation updated and read while it held so many updates from training."""

    name: str
    updates: int


class MetricMonitor(Monitor):
    """Counts at the first step of each epoch and validation, when any reset has been made."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._metrics: dict[str, Any] = {}
        self._at_epoch: dict[str, int] = {}
        self._at_validation: dict[str, int] = {}
        self._latest: dict[str, int] = {}
        self._from_training: dict[str, int] = {}
        self._shared: dict[str, int] = {}
        self._is_first_step = False

    def training_started(self) -> None:
        self._metrics = dict(_metrics_in(self.host.module))
        if not self._metrics:
            self.runner.remove(self)

    def epoch_started(self) -> None:
        self._is_first_step = True

    def evaluation_started(self) -> None:
        self._is_first_step = True

    def step_started(self, step: Step, batch: Any) -> None:
        if not self._is_first_step:
            return
        self._is_first_step, before = False, self._latest
        if step.is_training:
            self._end_epoch()
            return
        now = self._count()
        self._from_training = {name: n for name, n in now.items() if n > before.get(name, n)}
        for name, earlier in self._at_validation.items():
            if name not in self._from_training:
                self._compare(name, earlier, now[name])
        self._at_validation = dict(now)

    def step_ended(self, step: Step, output: Any) -> None:
        if self._from_training:
            held, now, self._from_training = self._from_training, self._count(), {}
            self._shared = {name: n for name, n in held.items() if now[name] > n}

    def batch_ended(self, batch: Any) -> None:
        self.pause(math.inf)

    def evaluation_ended(self) -> None:
        shared, self._shared, now = self._shared, {}, self._count()
        for name, updates in shared.items():
            # Lightning computes and resets a metric that is logged. One batch's value is harmless.
            if now[name] < updates or is_computed(self._metrics[name]):
                self.runner.observe(SharedMetric(name, updates))

    def training_ended(self) -> None:
        self._end_epoch()

    def _end_epoch(self) -> None:
        now = self._count()
        for name, earlier in self._at_epoch.items():
            self._compare(name, earlier, now[name])
        self._at_epoch = dict(now)

    def _compare(self, name: str, earlier: int, now: int) -> None:
        if 0 < earlier < now and is_computed(self._metrics[name]):
            self.runner.observe(CarriedOver(name, earlier, now))

    def _count(self) -> dict[str, int]:
        now = {name: metric.update_count for name, metric in self._metrics.items()}
        for name in (name for name, count in self._latest.items() if now[name] < count):  # reset
            self._at_epoch.pop(name, None)
            self._at_validation.pop(name, None)
        self._latest = now
        return now


def _metrics_in(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if (library := sys.modules.get("torchmetrics")) is None:
        return
    for name, child in module.named_children():
        if {kind.__name__ for kind in type(child).__mro__}.isdisjoint(_LASTING):
            if isinstance(child, library.Metric):
                yield prefix + name, child
            else:
                yield from _metrics_in(child, f"{prefix}{name}.")


def is_computed(metric: Any) -> bool:
    """torchmetrics keeps the result of `compute` until the next update or reset."""
    return getattr(metric, "_computed", None) is not None
