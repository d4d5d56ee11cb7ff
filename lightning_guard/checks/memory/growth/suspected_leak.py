"""A rise that has no verdict yet, and the searches that come before it is called `native`."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping

from lightning_guard.checks.memory.growth import classify
from lightning_guard.checks.memory.growth.trend import MB, Rise
from lightning_guard.checks.memory.holders.diff import Grower, Holding, merged
from lightning_guard.checks.memory.holders.inspection import Inspections, SearchPlan
from lightning_guard.checks.memory.holders.registries import registry_lengths
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.checks.memory.verdict import MemoryVerdict
from lightning_guard.findings.fields import Phase

MOST_STAGES = 5
_LEAST_SIFTED = 32 * MB
_WORTH_ANOTHER_LOOK = 0.3
_WILD = 3
"""An estimate that is this many times the growth has counted something that is shared."""


class SuspectedLeak:
    """A rise, the first census that it led to, and what each holder has gained in each phase since.

    Attributes:
        lengths: Those of the containers that modules keep, or `None` if counting was put off.
        plan: That of the first census, if it was a thorough one.
    """

    def __init__(self, rise: Rise, inspections: Inspections, *, is_first: bool = False) -> None:
        self.rise, self.inspections, self._latest = rise, inspections, inspections
        self.plan: SearchPlan | None = None
        self.lengths: Mapping[str, int] | None = {}
        if rise.gauge.process != "worker" and rise.gauge.measure != "files":
            # Beside a forked worker, going through all modules copies tens of megabytes.
            self.lengths = None if is_first and self._has_likely_holder() else registry_lengths()
        self._peak = self._stages = 0
        self._by_phase: dict[str, Counter[Phase | None]] = defaultdict(Counter)

    @property
    def wants_a_stage(self) -> bool:
        """Whether to take another census when the running phase ends."""
        return not self.rise.gauge.is_inside_workers and self._stages < MOST_STAGES

    def has_been_freed(self, reading: Reading) -> bool:
        """Say whether the level has fallen by as much as the trend's own readings had risen."""
        gauge, amount = self.rise.gauge, self.rise.amount
        first, level = gauge.level(self.rise.last), gauge.level(reading)
        self._peak = max(self._peak, level)
        return level < max(first - 0.6 * amount, self._peak - amount)

    def end_stage(self, inspections: Inspections, phase: Phase | None) -> None:
        for grower in classify.growers_between(self._latest, inspections):
            self._by_phase[grower.after.path][phase] += grower.gain[self.rise.gauge.measure]
        self._latest, self._stages = inspections, self._stages + 1

    def phases_of(self, holder: Holding | None, grown: float) -> list[Phase | None]:
        """Return the phases in which a holder gained a fair part of `grown`, the most first."""
        gains = self._by_phase[holder.path].most_common() if holder else []
        return [phase for phase, gain in gains if gain >= grown / (4 * MOST_STAGES)]

    def plan_search(self, rise: Rise, room: float) -> SearchPlan:
        """Let the search cost forked processes at most half of what the growth has just cost."""
        lengths = {**(self.lengths or {}), **{h.path: h.count or 0 for h in self._containers()}}
        allowance = min(max(rise.amount / 2, _LEAST_SIFTED), room / 10) / len(self.inspections)
        return SearchPlan(lengths, allowance if rise.last.workers else math.inf)

    def _containers(self) -> list[Holding]:
        return [h for each in self.inspections.values() for h in each.census.values() if h.count]

    def _has_likely_holder(self) -> bool:
        """Say whether some container is about as large as it would be if the rise were its own."""
        sizes = (each.total[self.rise.gauge.measure] for each in self._containers())
        return any(0.5 <= size / self.rise.amount <= 4 for size in sizes)


def needs_thorough_search(verdict: MemoryVerdict | None, grown: float) -> bool:
    """Say whether a census has found nothing, or has scaled up an item that is not typical."""
    if verdict and verdict.holder:
        return verdict.holder.sampled and verdict.held > 2 * grown
    return verdict is not None and verdict.cause == "native"


def appraised_growers(rise: Rise, grown: float, thorough: Inspections) -> list[Grower]:
    growers = merged([grower for process in thorough.values() for grower in process.appraised])
    return [grower for grower in growers if grower.gain[rise.gauge.measure] <= _WILD * grown]


def sees_more(rise: Rise, ordinary: Inspections, thorough: Inspections) -> bool:
    """Say whether a thorough census gives a container so different a size that it may leak."""
    measure = rise.gauge.measure
    for pid in ordinary.keys() & thorough.keys():
        for path, holding in thorough[pid].census.items():
            known = ordinary[pid].census.get(path) or Holding(path, None, holding.kind)
            missed = abs(holding.own[measure] - known.own[measure]) * len(thorough)
            is_opaque = measure == "bytes" and holding.is_rough
            if holding.count and missed >= _WORTH_ANOTHER_LOOK * rise.amount:
                return True
            if is_opaque and abs(holding.own["opaque"] - known.own["opaque"]) > known.own["opaque"]:
                return True
    return False
