"""Turn a trend into verdicts: take a census when growth begins, and another once it is steady."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial

from lightning_guard.checks.memory.growth import classify, rates
from lightning_guard.checks.memory.growth.bound import Bound
from lightning_guard.checks.memory.growth.by_phase import GrowthByPhase
from lightning_guard.checks.memory.growth.follow_up import FollowUp, ReportedGrowth
from lightning_guard.checks.memory.growth.suspected_leak import (
    SuspectedLeak,
    appraised_growers,
    needs_thorough_search,
    sees_more,
)
from lightning_guard.checks.memory.growth.trend import MB, Gauge, Rise, Trend
from lightning_guard.checks.memory.holders.diff import PROFILER, Grower, Holding
from lightning_guard.checks.memory.holders.inspection import Inspections
from lightning_guard.checks.memory.sample.process_tree import CpuBudget, Reading
from lightning_guard.checks.memory.sample.surroundings import MemoryContext
from lightning_guard.checks.memory.verdict import MemoryVerdict
from lightning_guard.findings.fields import Phase

MOST_GARBAGE = 256 * MB


class GrowthDetector:
    """Follows one trend, and explains each gauge that rises in it.

    Attributes:
        doubts: The gauges that have been rising for a reason that is not known yet.
    """

    def __init__(
        self, trend: Trend, by_phase: GrowthByPhase, budget: CpuBudget, reported: ReportedGrowth
    ) -> None:
        self.trend, self._by_phase, self._budget = trend, by_phase, budget
        self._reported = reported
        self.doubts: set[Gauge] = set()
        self._unexamined: set[Gauge] = set()
        self._searched: set[Gauge] = set()
        self._withdrawn: set[Gauge] = set()  # these are examined again, whatever the budget
        self.suspects: dict[Gauge, SuspectedLeak] = {}
        self._quiet: dict[Gauge, tuple[float, float]] = {}  # the range of levels already judged

    def note_between(self, reading: Reading) -> None:
        """Drop any suspicion that a reading between two of the trend's own disproves."""
        if self.trend.unit == "step" and reading.when.phase == self.trend.phase:
            for gauge, suspect in list(self.suspects.items()):
                if suspect.has_been_freed(reading):
                    self.clear(gauge)

    def clear(self, gauge: Gauge) -> None:
        """Stop suspecting a gauge."""
        self.suspects.pop(gauge, None)
        self.doubts.discard(gauge)

    def start_afresh(self, gauge: Gauge, level: float) -> None:
        """Forget the growth so far, and examine it again once a gauge is above some level."""
        self.clear(gauge)
        self._quiet[gauge] = level - gauge.floor, level
        self._withdrawn.add(gauge)

    def end_phase(self, phase: Phase | None, inspect: Callable[[], Inspections]) -> None:
        """Learn in which phase each holder grows."""
        for suspect in self.suspects.values():
            if suspect.wants_a_stage:
                with self._budget.spending():
                    suspect.end_stage(inspect(), phase)

    def consider(
        self, reading: Reading, context: MemoryContext, reread: Callable[[], Reading]
    ) -> Iterator[MemoryVerdict]:
        """Add a reading to the trend, and yield what can now be concluded."""
        scales = self.trend.add(reading)
        in_main = cache(context.inspect_main)
        in_workers = cache(partial(context.loaders.inspect, reading.workers))
        rising: dict[Gauge, Rise] = {}
        for gauge in Gauge:
            suspect = self.suspects.get(gauge)
            if (rise := self.trend.rise(gauge, scales)) is None:
                if suspect and suspect.rise.scale in scales and self._is_over(suspect, reading):
                    del self.suspects[gauge]
                continue
            rising[gauge] = rise
            if self._is_explained(gauge, reading, rising):
                self.suspects.pop(gauge, None)
                continue
            inspect = in_workers if gauge.is_inside_workers else in_main
            if suspect is None and (gauge in self._withdrawn or self._budget.affords()):
                with self._budget.spending():
                    inspections = inspect()
                # The first count of the modules' containers would use up the censuses' budget.
                self.suspects[gauge] = SuspectedLeak(rise, inspections, is_first=True)
                self._withdrawn.discard(gauge)
            elif suspect is not None and rise.ripe:
                with self._budget.spending():
                    verdict = self._conclude(rise, inspect(), context, reread)
                if verdict is not None:
                    yield verdict
        self.doubts = {gauge for gauge in Gauge if self._is_in_doubt(gauge, reading, rising)}

    def _is_in_doubt(self, gauge: Gauge, reading: Reading, rising: dict[Gauge, Rise]) -> bool:
        if gauge is Gauge.RESIDENT and gauge.gain(self.trend.windows[0][0], reading) < gauge.floor:
            return False
        if gauge in self.suspects or (gauge in rising and gauge in self._unexamined):
            return True
        is_explained = self._is_explained(gauge, reading, rising)
        return not is_explained and (gauge in rising or self.trend.is_undecided(gauge))

    def _is_explained(self, gauge: Gauge, reading: Reading, rising: dict[Gauge, Rise]) -> bool:
        is_judged = gauge.level(reading) < self._quiet.get(gauge, (0, 0))[1]
        return is_judged or _follows_from_another(gauge, rising)

    def _is_over(self, suspect: SuspectedLeak, reading: Reading) -> bool:
        """Say whether a rise has ended. Memory may grow in jumps, so wait for the next one."""
        gauge, window = suspect.rise.gauge, self.trend.windows[suspect.rise.scale]
        earlier = window[-2 if self.trend.unit == "epoch" else -4]
        is_stale = suspect.rise.last.when.seconds < window[0].when.seconds
        return is_stale or gauge.level(reading) - gauge.level(earlier) < gauge.floor / 8

    def _conclude(
        self, rise: Rise, after: Inspections, context: MemoryContext, reread: Callable[[], Reading]
    ) -> MemoryVerdict | None:
        """Compare a second census with a suspect's first, and return what is to be reported."""
        gauge, suspect = rise.gauge, self.suspects[rise.gauge]
        first, last = suspect.rise.last, rise.last
        if (grown := rise.amount_since(first)) <= 0:
            return None
        if not after.keys() & suspect.inspections.keys():
            self._dismiss(rise)
            if not first.workers.keys() & last.workers.keys():
                return None
            self._unexamined.add(gauge)
            return MemoryVerdict("not_checked", "worker")
        if suspect.wants_a_stage:
            suspect.end_stage(after, last.when.phase)
        if (verdict := self._explain(rise, grown, after, context)) is None:
            return None
        verdict.phase = phase = self._phase_of(verdict.holder, rise, grown, context)
        if verdict.cause in ("native", "fragmentation"):
            if not _is_beyond_doubt(rise, verdict.cause) or phase is None:
                if self._budget.affords():
                    self._suspect_anew(rise, after)
                else:
                    del self.suspects[gauge]
                return None
            if verdict.cause == "native" and gauge.process != "worker":
                gc.collect()
                freed = gauge.level(last) - gauge.level(reread())
                if freed >= 0.5 * rise.amount:
                    if freed < MOST_GARBAGE:  # Python would have got round to it
                        self._dismiss(rise, at_least=MOST_GARBAGE)
                        return None
                    verdict = MemoryVerdict("retained_objects", phase=phase, garbage_bytes=freed)
        self._dismiss(rise)
        # Copied pages stay, and graphs that an epoch's end frees come back. Neither is withdrawn.
        comes_back = verdict.cause == "retained_graph" and verdict.to_come is not None
        rates.add_rates(verdict, rise, first, context)
        if verdict.cause == "copy_on_write" or comes_back:
            return verdict
        own = (verdict.held * verdict.share or grown - verdict.bounded) / rise.span_since(first)
        is_admitted = self._reported.admit(verdict.key, FollowUp(rise, own, verdict.holder), last)
        return verdict if is_admitted else None

    def _explain(
        self, rise: Rise, grown: float, ordinary: Inspections, context: MemoryContext
    ) -> MemoryVerdict | None:
        """Find the cause of a rise, by a thorough search if need be.

        Return `None` if the rise is harmless, or if one more reading is needed.
        """
        gauge, suspect = rise.gauge, self.suspects[rise.gauge]

        def bound_of(grower: Grower) -> Bound:
            phase = self._phase_of(grower.after, rise, grown, context) or self.trend.phase
            return Bound(grower, rise, suspect.rise.last.when, phase, context)

        explain = partial(classify.explain, rise, grown, suspect.inspections, bound_of)
        after = context.inspect(gauge, rise.last, suspect.plan) if suspect.plan else ordinary
        verdict = explain(after)
        if needs_thorough_search(verdict, grown) and self._may_search(rise, suspect):
            self._searched.add(gauge)
            plan = suspect.plan_search(rise, context.room("memory"))
            after = context.inspect(gauge, rise.last, plan) or ordinary
            verdict = explain(ordinary, appraised_growers(rise, grown, after))
            is_open = needs_thorough_search(verdict, grown)
            if is_open and sees_more(rise, ordinary, after):
                # Whether what it has found also grows will show at the next reading.
                again = self._suspect_anew(rise, ordinary)
                again.inspections, again.plan = after, plan
                return None
            if is_open and suspect.lengths is None:  # the likely holder was not it
                self._searched.discard(gauge)
                self._suspect_anew(rise, ordinary)
                return None
        if verdict is None:
            self._dismiss(rise)
        elif verdict.cause == "native":
            both = (*suspect.inspections.values(), *ordinary.values())
            if gauge.measure == "bytes" and all(each.is_profiled for each in both):
                profiler = Holding(PROFILER, None, "a record of every op")
                return MemoryVerdict("retained_objects", holder=profiler)
            reaches = (each.reach for each in (after or ordinary).values())
            verdict.reach = min(reaches, key=lambda reach: reach.objects)
        return verdict

    def _phase_of(
        self, holder: Holding | None, rise: Rise, grown: float, context: MemoryContext
    ) -> Phase | None:
        if rise.gauge.process == "worker":
            return _phase_of_workers(rise, context)
        phases = self.suspects[rise.gauge].phases_of(holder, grown)
        return phases[0] if phases else self._by_phase.phase_that_grew(rise.gauge, rise.readings[0])

    def _suspect_anew(self, rise: Rise, inspections: Inspections) -> SuspectedLeak:
        """Let a second census that settled nothing be the first of another comparison."""
        scale = self.suspects[rise.gauge].rise.scale
        self.suspects[rise.gauge] = suspect = SuspectedLeak(rise._replace(scale=scale), inspections)
        return suspect

    def _may_search(self, rise: Rise, suspect: SuspectedLeak) -> bool:
        """Search thoroughly if `native` would be reported otherwise, or once if it is cheap."""
        gauge = rise.gauge
        if suspect.plan or gauge in self._reported.gauges:
            return False
        is_cheap = gauge.process != "worker" and self._budget.affords()
        is_first = gauge not in self._searched
        return _is_beyond_doubt(rise, "native") or (is_cheap and is_first)

    def _dismiss(self, rise: Rise, at_least: float = 0) -> None:
        """Examine a gauge again only when the growth has doubled."""
        gauge, level = rise.gauge, rise.gauge.level(rise.last)
        began = self._quiet.get(gauge, (level - rise.amount, 0))[0]
        self._quiet[gauge] = began, level + max(level - began, at_least)
        del self.suspects[gauge]


def _phase_of_workers(rise: Rise, context: MemoryContext) -> Phase | None:
    """Return the phase of the loaders whose workers grew most."""
    before, known = rise.readings[0].workers, context.loaders.workers
    name = "files" if rise.gauge.measure == "files" else "private"
    growth: Counter[Phase] = Counter()
    for pid, worker in rise.last.workers.items():
        gain = getattr(worker, name) - getattr(before.get(pid), name, 0)
        growth[known[pid].phase if pid in known else worker.first_seen.phase] += gain
    return growth.most_common(1)[0][0] if growth else None


def _follows_from_another(gauge: Gauge, rising: dict[Gauge, Rise]) -> bool:
    """Say whether a sharper gauge shows the same growth."""
    if gauge is not Gauge.WORKER_COUNT and Gauge.WORKER_COUNT in rising:
        return gauge.is_inside_workers or gauge is Gauge.FILES
    if gauge is Gauge.WORKER_FILES:
        return Gauge.FILES in rising  # forked workers inherit them
    if gauge is not Gauge.RESIDENT or Gauge.HELD not in rising:
        return False
    held = rising[Gauge.HELD].slope.typical
    return gauge not in rising or rising[gauge].slope.typical < 3 * held


def _is_beyond_doubt(rise: Rise, cause: str) -> bool:
    """Say whether growth without a holder is large and even enough to be reported."""
    amount, floors = rise.amount, 2
    if cause == "fragmentation":
        # A cache that has filled and a few holes after it also make a straight line.
        amount, floors = amount - max(Gauge.HELD.gain(rise.readings[0], rise.last), 0), 3
    return amount >= floors * rise.floor and rise.slope.evenness >= 0.8
