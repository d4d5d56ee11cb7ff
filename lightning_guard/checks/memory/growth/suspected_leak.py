"""What is known of a rise before its verdict, and what is tried before it is called `native`."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from lightning_guard.checks.memory.growth import classify
from lightning_guard.checks.memory.growth.classify import Explanation, Inspections
from lightning_guard.checks.memory.growth.trend import MB, Gauge, Rise
from lightning_guard.checks.memory.holders.diff import PROFILER, Grower, Holding, Reach, merged
from lightning_guard.checks.memory.holders.registries import registry_lengths
from lightning_guard.checks.memory.holders.thorough import SearchPlan
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.findings.fields import Phase

MOST_STAGES = 5


@dataclass
class SuspectedLeak:
    """A first census, and what has been seen since.

    Attributes:
        amount: The growth that led to it.
        lengths: Of the containers that modules keep; `None` if counting them was put off.
        plan: That of the first census, if it was a thorough one.
        peak: The highest level since.
        by_phase: For each path, what it gained in each phase.
    """

    gauge: Gauge
    scale: int
    reading: Reading
    inspections: Inspections
    amount: float
    latest: Inspections
    lengths: Mapping[str, int] | None
    plan: SearchPlan | None = None
    peak: int = 0
    stages: int = 0
    by_phase: defaultdict[str, Counter[Phase | None]] = field(
        default_factory=lambda: defaultdict(Counter)
    )

    @classmethod
    def into(
        cls, rise: Rise, scale: int, inspections: Inspections, *, is_first: bool
    ) -> "SuspectedLeak":
        """Go through all modules only if need be: beside a fork, that copies tens of megabytes."""
        gauge = rise.gauge
        lengths: Mapping[str, int] | None = None
        if gauge.process == "worker" or gauge.measure == "files":
            lengths = {}
        elif not (is_first and _has_suspect(rise, inspections)):
            lengths = registry_lengths()
        return cls(gauge, scale, rise.readings[-1], inspections, rise.amount, inspections, lengths)

    @property
    def wants_a_stage(self) -> bool:
        return not self.gauge.is_inside_workers and self.stages < MOST_STAGES

    def has_been_freed(self, reading: Reading) -> bool:
        """Say whether the level has fallen by as much as the trend's own readings had risen."""
        first, level = self.gauge.level(self.reading), self.gauge.level(reading)
        self.peak = max(self.peak, level)
        return level < max(first - 0.6 * self.amount, self.peak - self.amount)

    def end_stage(self, inspections: Inspections, phase: Phase | None) -> None:
        for grower in classify.growers_between(self.latest, inspections):
            self.by_phase[grower.after.path][phase] += grower.gain[self.gauge.measure]
        self.latest, self.stages = inspections, self.stages + 1

    def phases_of(self, path: str | None, grown: float) -> list[Phase | None]:
        """Return the phases in which a holder gained a fair part of `grown`, the most first."""
        gains = self.by_phase.get(path or "", Counter())
        return [phase for phase, gain in gains.most_common() if gain >= grown / (4 * MOST_STAGES)]


def _has_suspect(rise: Rise, inspections: Inspections) -> bool:
    """Say whether some container is about as large as it would be if the rise were its own."""
    holdings = (
        each for process in inspections.values() for each in process.census.values() if each.count
    )
    return any(0.5 <= each.total[rise.gauge.measure] / rise.amount <= 4 for each in holdings)


_LEAST_SIFTED = 32 * MB
_WORTH_ANOTHER_LOOK = 0.3
_WILD = 3
"""An estimate that is this many times the growth has counted something that is shared."""


def needs_thorough_search(explanation: Explanation, grown: float) -> bool:
    """Say whether a census has found nothing, or has scaled up an item that is not typical."""
    holder = explanation.holder
    is_wild = holder is not None and holder.sampled and explanation.held > 2 * grown
    return explanation.cause == "native" or is_wild


def plan_search(
    rise: Rise, before: Inspections, in_modules: Mapping[str, int], room: float
) -> SearchPlan:
    """Let the search cost forked processes at most half of what the growth has just cost."""
    holdings = (holding for process in before.values() for holding in process.census.values())
    lengths = {**in_modules, **{each.path: each.count for each in holdings if each.count}}
    if not rise.readings[-1].workers:
        return SearchPlan(lengths, math.inf)
    return SearchPlan(lengths, min(max(rise.amount / 2, _LEAST_SIFTED), room / 10) / len(before))


def appraised_growers(rise: Rise, grown: float, thorough: Inspections) -> list[Grower]:
    growers = merged([grower for process in thorough.values() for grower in process.appraised])
    return [grower for grower in growers if grower.gain[rise.gauge.measure] <= _WILD * grown]


def sees_more(rise: Rise, ordinary: Inspections, thorough: Inspections) -> bool:
    """Say whether some container weighs so differently in a thorough census that it may be why."""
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


def blame_profiler(rise: Rise, before: Inspections, after: Inspections) -> Explanation | None:
    """Blame a profiler that was recording at both inspections. Only C++ knows how much it keeps."""
    is_recording = all(process.is_profiled for process in (*before.values(), *after.values()))
    if is_recording and rise.gauge.measure == "bytes":
        return Explanation("retained_objects", Holding(PROFILER, None, "a record of every op"))
    return None


def least_reach(inspections: Inspections) -> Reach:
    """Return that of the process in which the search saw least."""
    return min((process.reach for process in inspections.values()), key=lambda each: each.objects)
