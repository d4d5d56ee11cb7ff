"""Turn trends into verdicts: a census when growth begins to inspect steady, another when it is."""

import gc
from collections.abc import Callable, Container, Iterator
from functools import cache, partial

from lightning_guard.checks.memory.growth import classify, rates
from lightning_guard.checks.memory.growth.by_phase import GrowthByPhase
from lightning_guard.checks.memory.growth.classify import Explanation, Inspections
from lightning_guard.checks.memory.growth.follow_up import FollowUp
from lightning_guard.checks.memory.growth.suspected_leak import (
    SuspectedLeak,
    appraised_growers,
    blame_profiler,
    least_reach,
    needs_thorough_search,
    plan_search,
    sees_more,
)
from lightning_guard.checks.memory.growth.trend import (
    FILES,
    GAUGES,
    HELD,
    MB,
    PRIVATE,
    RESIDENT,
    WORKER_COUNT,
    WORKER_FILES,
    Gauge,
    Rise,
    Trend,
)
from lightning_guard.checks.memory.holders.capacity import Circumstances
from lightning_guard.checks.memory.holders.diff import Grower
from lightning_guard.checks.memory.holders.thorough import SearchPlan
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
        self, trend: Trend, by_phase: GrowthByPhase, budget: CpuBudget, reported: Container[Gauge]
    ) -> None:
        self.trend, self._by_phase, self._budget = trend, by_phase, budget
        self._reported = reported
        self.doubts: set[Gauge] = set()
        self._unexamined: set[Gauge] = set()
        self._searched: set[Gauge] = set()
        self._withdrawn: set[Gauge] = set()  # these are examined again, whatever the budget
        self.suspects: dict[Gauge, SuspectedLeak] = {}
        self._quiet: dict[Gauge, tuple[float, float]] = {}  # from and up to which level

    def note_between(self, reading: Reading) -> None:
        """Use a reading between two of the trend's own."""
        if self.trend.unit == "step" and reading.when.phase == self.trend.phase:
            for gauge, suspect in list(self.suspects.items()):
                if suspect.has_been_freed(reading):
                    self.clear(gauge)

    def clear(self, gauge: Gauge) -> None:
        """Suspect a gauge no longer."""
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
    ) -> Iterator[tuple[MemoryVerdict, FollowUp | None]]:
        """Add a reading to the trend, and yield what can now be concluded."""
        scales = self.trend.add(reading)
        in_main, in_workers = (
            cache(partial(inspect_processes, context, reading, g)) for g in (HELD, PRIVATE)
        )
        rising: dict[Gauge, Rise] = {}
        for gauge in GAUGES:
            suspect = self.suspects.get(gauge)
            scale, rise = self._rise(gauge, scales)
            if rise is None:
                if suspect and suspect.scale in scales and self._is_over(gauge, suspect, reading):
                    del self.suspects[gauge]
                continue
            rising[gauge] = rise
            if self._is_quiet(gauge, reading) or _follows_from_another(gauge, rising):
                self.suspects.pop(gauge, None)
                continue
            inspect = in_workers if gauge.is_inside_workers else in_main
            if suspect is None and (gauge in self._withdrawn or self._budget.affords()):
                with self._budget.spending():
                    inspections = inspect()
                # The first count of the modules' containers would use up the censuses' budget.
                self._open(scale, rise, inspections, is_first=True)
            elif suspect is not None and rise.ripe:
                with self._budget.spending():
                    found = self._conclude(rise, suspect, inspect(), context, reread)
                if found is not None:
                    found[0].window = self.window_name(scale)
                    yield found
        self.doubts = {gauge for gauge in GAUGES if self._is_in_doubt(gauge, reading, rising)}

    def _is_in_doubt(self, gauge: Gauge, reading: Reading, rising: dict[Gauge, Rise]) -> bool:
        if gauge is RESIDENT and gauge.gain(self.trend.windows[0][0], reading) < gauge.floor:
            return False
        if gauge in self.suspects or (gauge in rising and gauge in self._unexamined):
            return True
        is_explained = self._is_quiet(gauge, reading) or _follows_from_another(gauge, rising)
        return not is_explained and (gauge in rising or self.trend.is_undecided(gauge))

    def _is_quiet(self, gauge: Gauge, reading: Reading) -> bool:
        return gauge.level(reading) < self._quiet.get(gauge, (0, 0))[1]

    def _open(
        self, scale: int, rise: Rise, inspections: Inspections, *, is_first: bool = False
    ) -> SuspectedLeak:
        self._withdrawn.discard(rise.gauge)
        self.suspects[rise.gauge] = suspect = SuspectedLeak.into(
            rise, scale, inspections, is_first=is_first
        )
        return suspect

    def window_name(self, scale: int) -> str:
        return f"{self.trend.phase} {self.trend.unit} {scale}"

    def _rise(self, gauge: Gauge, scales: list[int]) -> tuple[int, Rise | None]:
        rises = [(scale, rise) for scale in scales if (rise := self.trend.rise(gauge, scale))]
        return max(
            rises,
            key=lambda pair: (pair[1].ripe, pair[1].amount / pair[1].floor),
            default=(0, None),
        )

    def _is_over(self, gauge: Gauge, suspect: SuspectedLeak, reading: Reading) -> bool:
        """Memory may grow in jumps, so wait for the next one before calling it flat."""
        window = list(self.trend.windows[suspect.scale])
        earlier = window[-2 if self.trend.unit == "epoch" else -4]
        is_stale = suspect.reading.when.seconds < window[0].when.seconds
        return is_stale or gauge.level(reading) - gauge.level(earlier) < gauge.floor / 8

    def _conclude(
        self,
        rise: Rise,
        suspect: SuspectedLeak,
        inspections: Inspections,
        context: MemoryContext,
        reread: Callable[[], Reading],
    ) -> tuple[MemoryVerdict, FollowUp | None] | None:
        gauge, first, last = rise.gauge, suspect.reading, rise.readings[-1]
        between = self.trend.position(last) - self.trend.position(first)
        grown = min(rise.slope.typical * between, gauge.level(last) - gauge.level(first))
        if grown <= 0:
            return None
        if not inspections.keys() & suspect.inspections.keys():
            self._dismiss(rise)
            if not first.workers.keys() & last.workers.keys():
                return None
            self._unexamined.add(gauge)
            return MemoryVerdict(cause="not_checked", process="worker"), None
        if suspect.wants_a_stage:
            suspect.end_stage(inspections, last.when.phase)

        def phase_of(path: str | None) -> Phase | None:
            if gauge.process == "worker":
                return rates.phase_of_workers(rise, context.loaders.workers)
            if phases := suspect.phases_of(path, grown):
                return phases[0]
            return self._by_phase.phase_that_grew(gauge, rise.readings[0])

        emptied = context.emptied() if self.trend.unit == "step" else frozenset()

        def circumstances(grower: Grower) -> Circumstances:
            phase = phase_of(grower.after.path) or self.trend.phase
            return rates.circumstances(self.trend, rise, first, phase, context, emptied)

        explain = partial(
            classify.explain, rise, grown, suspect.inspections, circumstances=circumstances
        )
        explanation = self._search(rise, grown, suspect, inspections, context, explain)
        if explanation is None:
            return None
        phase = phase_of(explanation.holder.path if explanation.holder else None)
        garbage = 0
        if explanation.cause in ("native", "fragmentation"):
            if not _is_beyond_doubt(rise, explanation.cause) or phase is None:
                del self.suspects[gauge]
                if self._budget.affords():
                    self._open(suspect.scale, rise, inspections)
                return None
            if explanation.cause == "native" and gauge.process != "worker":
                gc.collect()
                freed = gauge.level(last) - gauge.level(reread())
                if freed >= 0.5 * rise.amount:
                    if freed < MOST_GARBAGE:  # Python would have got round to it
                        self._dismiss(rise, at_least=MOST_GARBAGE)
                        return None
                    explanation = Explanation("retained_objects")
                    garbage = freed
        self._dismiss(rise)
        if explanation.cause is None:
            return None
        verdict = rates.verdict(self.trend, rise, first, explanation, phase, context)
        verdict.garbage_bytes = garbage
        # The copies stay, so copying that has ended is not withdrawn.
        # Graphs that are freed at the end of an epoch come back in the next.
        comes_back = verdict.cause == "retained_graph" and explanation.to_come is not None
        if verdict.cause == "copy_on_write" or comes_back:
            return verdict, None
        own = (explanation.held * explanation.share or grown - explanation.bounded) / between
        path = explanation.holder.path if explanation.holder else None
        return verdict, FollowUp(self.trend, rise, own, path)

    def _search(
        self,
        rise: Rise,
        grown: float,
        suspect: SuspectedLeak,
        inspections: Inspections,
        context: MemoryContext,
        explain: Callable[..., Explanation],
    ) -> Explanation | None:
        """Explain a rise, by a thorough search if need be. `None` asks for one more reading."""
        search = partial(inspect_processes, context, rise.readings[-1], rise.gauge)
        after = search(suspect.plan) if suspect.plan else inspections
        explanation = explain(after)
        if needs_thorough_search(explanation, grown) and self._may_search(rise, suspect):
            self._searched.add(rise.gauge)
            room = context.room("memory")
            plan = plan_search(rise, suspect.inspections, suspect.lengths or {}, room)
            after = search(plan) or inspections
            explanation = explain(inspections, appraised=appraised_growers(rise, grown, after))
            is_open = needs_thorough_search(explanation, grown)
            if is_open and sees_more(rise, inspections, after):
                # Whether what it has found also grows will show at the next reading.
                again = self._open(suspect.scale, rise, inspections)
                again.inspections, again.plan = after, plan
                return None
            if is_open and suspect.lengths is None:  # the container was innocent
                self._searched.discard(rise.gauge)
                self._open(suspect.scale, rise, inspections)
                return None
        if explanation.cause != "native":
            return explanation
        unexplained = explanation._replace(reach=least_reach(after or inspections))
        return blame_profiler(rise, suspect.inspections, inspections) or unexplained

    def _may_search(self, rise: Rise, suspect: SuspectedLeak) -> bool:
        """Search thoroughly if `native` would be reported otherwise, or once if it is cheap."""
        gauge = rise.gauge
        if suspect.plan or gauge in self._reported:
            return False
        is_cheap = gauge.process != "worker" and self._budget.affords()
        is_first = gauge not in self._searched
        return _is_beyond_doubt(rise, "native") or (is_cheap and is_first)

    def _dismiss(self, rise: Rise, at_least: float = 0) -> None:
        """Examine a gauge again only when the growth has doubled."""
        gauge, level = rise.gauge, rise.gauge.level(rise.readings[-1])
        began = self._quiet.get(gauge, (level - rise.amount, 0))[0]
        self._quiet[gauge] = began, level + max(level - began, at_least)
        del self.suspects[gauge]


def inspect_processes(
    context: MemoryContext, reading: Reading, gauge: Gauge, plan: SearchPlan | None = None
) -> Inspections:
    """Take a census of the processes that can hold what a gauge measures."""
    if gauge.is_inside_workers:
        return context.loaders.inspect(reading.workers, plan)
    return context.inspect(plan)


def _follows_from_another(gauge: Gauge, rising: dict[Gauge, Rise]) -> bool:
    """Say whether a sharper gauge shows the same growth."""
    if gauge is not WORKER_COUNT and WORKER_COUNT in rising:
        return gauge.is_inside_workers or gauge is FILES
    if gauge is WORKER_FILES:
        return FILES in rising  # forked workers inherit them
    if gauge is not RESIDENT or HELD not in rising:
        return False
    return gauge not in rising or rising[gauge].slope.typical < 3 * rising[HELD].slope.typical


def _is_beyond_doubt(rise: Rise, cause: str) -> bool:
    """With no holder as a witness, ask for more growth and a straighter line."""
    amount, floors = rise.amount, 2
    if cause == "fragmentation":
        # A cache that has filled and a few holes after it also make a straight line.
        amount, floors = amount - max(HELD.gain(rise.readings[0], rise.readings[-1]), 0), 3
    return amount >= floors * rise.floor and rise.slope.evenness >= 0.8
