"""What a verdict needs to know about the run."""

import inspect
import math
import os
from collections.abc import Iterator
from typing import Any

from lightning_guard.checks.memory.holders.census import IN_MAIN, THOROUGH_IN_MAIN, CensusWalk, Tier
from lightning_guard.checks.memory.holders.diff import module_label
from lightning_guard.checks.memory.holders.emptying import emptied_between_epochs
from lightning_guard.checks.memory.holders.registries import registries
from lightning_guard.checks.memory.holders.thorough import SearchPlan, search
from lightning_guard.checks.memory.limits.pressure import Pressure
from lightning_guard.checks.memory.sample.worker_channel import Inspection
from lightning_guard.checks.memory.sample.workers import Loaders
from lightning_guard.compat import os_counters
from lightning_guard.compat.devices import is_profiler_recording
from lightning_guard.compat.frames import locals_of
from lightning_guard.compat.limits import Resource, Usage
from lightning_guard.engine.host import Host
from lightning_guard.engine.ops.code_owner import code_owner


class MemoryContext:
    """One run: its objects and its limits."""

    def __init__(self, host: Host, loaders: Loaders) -> None:
        self.host, self.loaders = host, loaders
        self.pressures: dict[object, Pressure] = {}

    def inspect(self, plan: SearchPlan | None = None) -> dict[int, Inspection]:
        """Take a census of the main process; with a plan, a thorough one."""
        pid = os.getpid()
        footprint, heap = os_counters.footprint(pid), os_counters.heap()
        if plan is None:
            walk = CensusWalk(IN_MAIN)
            inspection = Inspection(walk.take(self._roots()), walk.reach(), footprint, heap)
        else:
            found = search(self._roots(), THOROUGH_IN_MAIN, plan, registries())
            inspection = Inspection(
                found.census, found.reach, footprint, heap, appraised=found.appraised
            )
        return {pid: inspection._replace(is_profiled=is_profiler_recording())}

    def usages(self, resource: Resource | None = None) -> list[Usage]:
        """Return the last reading of each limit, or of each on one resource."""
        return [p.usage for p in self.pressures.values() if resource in (p.usage.resource, None)]

    def room(self, resource: Resource) -> float:
        """Return this rank's share of what is left of the nearest limit."""
        ranks = self.host.ranks_per_machine
        shares = (usage.room / (ranks if usage.scope else 1) for usage in self.usages(resource))
        return min(shares, default=math.inf)

    def emptied(self) -> frozenset[str]:
        return emptied_between_epochs(
            [each for name, each in self.host.users_objects() if name != "datamodule"]
        )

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
