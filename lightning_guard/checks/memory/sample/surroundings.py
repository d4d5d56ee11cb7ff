"""What a verdict needs to know about the run."""

import inspect
import math
import os
from collections.abc import Iterator
from typing import Any

from lightning_guard.checks.memory.growth.trend import Gauge
from lightning_guard.checks.memory.holders.census import IN_MAIN, THOROUGH_IN_MAIN, Tier
from lightning_guard.checks.memory.holders.diff import module_label
from lightning_guard.checks.memory.holders.inspection import (
    Inspections,
    SearchPlan,
    inspect_process,
)
from lightning_guard.checks.memory.holders.registries import registries
from lightning_guard.checks.memory.limits.pressure import Pressure
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.checks.memory.sample.workers import Loaders
from lightning_guard.compat.devices import is_profiler_recording
from lightning_guard.compat.frames import locals_of
from lightning_guard.compat.limits import Resource, Usage
from lightning_guard.engine.host import Host
from lightning_guard.engine.ops.code_owner import code_owner


class MemoryContext:
    """The objects, the loaders and the limits of one Trainer call."""

    def __init__(self, host: Host) -> None:
        self.host, self.loaders = host, Loaders()
        self.pressures: dict[object, Pressure] = {}

    def inspect(
        self, gauge: Gauge, reading: Reading, plan: SearchPlan | None = None
    ) -> Inspections:
        """Take a census of the processes that can hold what a gauge measures."""
        if gauge.is_inside_workers:
            return self.loaders.inspect(reading.workers, plan)
        return self.inspect_main(plan)

    def inspect_main(self, plan: SearchPlan | None = None) -> Inspections:
        limits, in_modules = (THOROUGH_IN_MAIN, registries()) if plan else (IN_MAIN, {})
        found = inspect_process(self._roots(), limits, plan, in_modules)
        return {os.getpid(): found._replace(is_profiled=is_profiler_recording())}

    def usages(self, resource: Resource | None = None) -> list[Usage]:
        """Return the last reading of each limit, or of each on one resource."""
        return [p.usage for p in self.pressures.values() if resource in (p.usage.resource, None)]

    def room(self, resource: Resource) -> float:
        """Return this rank's share of what is left of the nearest limit."""
        ranks = self.host.ranks_per_machine
        shares = (usage.room / (ranks if usage.scope else 1) for usage in self.usages(resource))
        return min(shares, default=math.inf)

    def _roots(self) -> Iterator[tuple[str, Any, Tier]]:
        for name, value in (*self.host.users_objects(), *self.loaders.named()):
            yield name, value, Tier.DATA
        for name, value in self.host.own_objects():
            yield name, value, Tier.TRAINER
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
