"""Turn trends into verdicts: a census when growth begins to look steady, another when it is."""

import gc
from collections.abc import Callable, Container, Iterator
from functools import cache, partial

from lightning_guard.checks.memory.growth import classify, last_resort, rates
from lightning_guard.checks.memory.growth.all_clear import has_risen, has_risen_twice
from lightning_guard.checks.memory.growth.by_phase import GrowthByPhase
from lightning_guard.checks.memory.growth.classify import Explanation, Looks
from lightning_guard.checks.memory.growth.follow_up import FollowUp
from lightning_guard.checks.memory.growth.inquiry import Inquiry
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
from lightning_guard.checks.memory.holders.thorough import Brief
from lightning_guard.checks.memory.sample.process_tree import Budget, Reading
from lightning_guard.checks.memory.sample.surroundings import Surroundings
from lightning_guard.checks.memory.verdict import Verdict
from lightning_guard.findings.finding import Phase

MOST_GARBAGE = 256 * MB


class GrowthDetector:
    """Follows one trend.

    Attributes:
        doubts: The gauges that have been rising for a reason that is not known yet.
    """

    def __init__(
        self, trend: Trend, by_phase: GrowthByPhase, budget: Budget, reported: Container[Gauge]
    ) -> None:
        self.trend, self._by_phase, self._budget = trend, by_phase, budget
        self._reported = reported
        self.doubts: set[Gauge] = set()
        self._unexamined: set[Gauge] = set()
        self._searched: set[Gauge] = set()
        self._owed: set[Gauge] = set()  # a census, whatever the budget: we said that it had stopped
        self.inquiries: dict[Gauge, Inquiry] = {}
        self._quiet: dict[Gauge, tuple[float, float]] = {}  # from and up to which level

    def glance(self, reading: Reading) -> None:
        """Use a reading between two of the trend's own."""
        if self.trend.unit == "step" and reading.when.phase == self.trend.phase:
            for gauge, inquiry in list(self.inquiries.items()):
                if inquiry.is_sawtooth(reading):
                    self.clear(gauge)

    def clear(self, gauge: Gauge) -> None:
        """Suspect a gauge no longer."""
        self.inquiries.pop(gauge, None)
        self.doubts.discard(gauge)

    def start_afresh(self, gauge: Gauge, level: float) -> None:
        """Forget the growth so far, and look again once a gauge is above some level."""
        self.clear(gauge)
        self._quiet[gauge] = level - gauge.floor, level
        self._owed.add(gauge)

    def end_phase(self, phase: Phase | None, look: Callable[[], Looks]) -> None:
        """Learn in which phase each holder grows."""
        for inquiry in self.inquiries.values():
            if inquiry.wants_a_stage:
                with self._budget.spending():
                    inquiry.end_stage(look(), phase)

    def consider(
        self, reading: Reading, surroundings: Surroundings, reread: Callable[[], Reading]
    ) -> Iterator[tuple[Verdict, FollowUp | None]]:
        """Add a reading to the trend, and yield what can now be concluded."""
        scales = self.trend.add(reading)
        in_main, in_workers = (
            cache(partial(look_into, surroundings, reading, g)) for g in (HELD, PRIVATE)
        )
        rising: dict[Gauge, Rise] = {}
        for gauge in GAUGES:
            inquiry = self.inquiries.get(gauge)
            scale, rise = self._rise(gauge, scales)
            if rise is None:
                if inquiry and inquiry.scale in scales and self._is_over(gauge, inquiry, reading):
                    del self.inquiries[gauge]
                continue
            rising[gauge] = rise
            if self._is_quiet(gauge, reading) or _follows_from_another(gauge, rising):
                self.inquiries.pop(gauge, None)
                continue
            look = in_workers if gauge.is_inside_workers else in_main
            if inquiry is None and (gauge in self._owed or self._budget.affords()):
                with self._budget.spending():
                    looks = look()
                # The first count of the modules' containers would use up the censuses' budget.
                self._open(scale, rise, looks, is_first=True)
            elif inquiry is not None and rise.ripe:
                with self._budget.spending():
                    found = self._conclude(rise, inquiry, look(), surroundings, reread)
                if found is not None:
                    found[0].window = self.window_name(scale)
                    yield found
        self.doubts = {gauge for gauge in GAUGES if self._is_in_doubt(gauge, reading, rising)}

    def _is_in_doubt(self, gauge: Gauge, reading: Reading, rising: dict[Gauge, Rise]) -> bool:
        if gauge is RESIDENT and not has_risen(gauge, self.trend.windows[0][0], reading):
            return False
        if gauge in self.inquiries or (gauge in rising and gauge in self._unexamined):
            return True
        is_explained = self._is_quiet(gauge, reading) or _follows_from_another(gauge, rising)
        return not is_explained and (gauge in rising or has_risen_twice(gauge, self.trend))

    def _is_quiet(self, gauge: Gauge, reading: Reading) -> bool:
        return gauge.level(reading) < self._quiet.get(gauge, (0, 0))[1]

    def _open(self, scale: int, rise: Rise, looks: Looks, *, is_first: bool = False) -> Inquiry:
        self._owed.discard(rise.gauge)
        self.inquiries[rise.gauge] = inquiry = Inquiry.into(rise, scale, looks, is_first=is_first)
        return inquiry

    def window_name(self, scale: int) -> str:
        return f"{self.trend.phase} {self.trend.unit} {scale}"

    def _rise(self, gauge: Gauge, scales: list[int]) -> tuple[int, Rise | None]:
        rises = [(scale, rise) for scale in scales if (rise := self.trend.rise(gauge, scale))]
        return max(
            rises,
            key=lambda pair: (pair[1].ripe, pair[1].amount / pair[1].floor),
            default=(0, None),
        )

    def _is_over(self, gauge: Gauge, inquiry: Inquiry, reading: Reading) -> bool:
        """Give a staircase the time for its next step."""
        window = list(self.trend.windows[inquiry.scale])
        earlier = window[-2 if self.trend.unit == "epoch" else -4]
        is_stale = inquiry.reading.when.seconds < window[0].when.seconds
        return is_stale or gauge.level(reading) - gauge.level(earlier) < gauge.floor / 8

    def _conclude(
        self,
        rise: Rise,
        inquiry: Inquiry,
        looks: Looks,
        surroundings: Surroundings,
        reread: Callable[[], Reading],
    ) -> tuple[Verdict, FollowUp | None] | None:
        gauge, first, last = rise.gauge, inquiry.reading, rise.readings[-1]
        between = self.trend.position(last) - self.trend.position(first)
        grown = min(rise.slope.typical * between, gauge.level(last) - gauge.level(first))
        if grown <= 0:
            return None
        if not looks.keys() & inquiry.looks.keys():
            self._dismiss(rise)
            if not first.workers.keys() & last.workers.keys():
                return None
            self._unexamined.add(gauge)
            return Verdict(cause="not_checked", process="worker"), None
        if inquiry.wants_a_stage:
            inquiry.end_stage(looks, last.when.phase)

        def phase_of(path: str | None) -> Phase | None:
            if gauge.process == "worker":
                return rates.phase_of_workers(rise, surroundings.loaders.workers)
            if phases := inquiry.phases_of(path, grown):
                return phases[0]
            return self._by_phase.phase_that_grew(gauge, rise.readings[0])

        emptied = surroundings.emptied() if self.trend.unit == "step" else frozenset()

        def circumstances(grower: Grower) -> Circumstances:
            phase = phase_of(grower.after.path) or self.trend.phase
            return rates.circumstances(self.trend, rise, first, phase, surroundings, emptied)

        explain = partial(classify.explain, rise, grown, inquiry.looks, circumstances=circumstances)
        explanation = self._search(rise, grown, inquiry, looks, surroundings, explain)
        if explanation is None:
            return None
        phase = phase_of(explanation.holder.path if explanation.holder else None)
        garbage = 0
        if explanation.cause in ("native", "fragmentation"):
            if not _is_beyond_doubt(rise, explanation.cause) or phase is None:
                del self.inquiries[gauge]
                if self._budget.affords():
                    self._open(inquiry.scale, rise, looks)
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
        verdict = rates.verdict(self.trend, rise, first, explanation, phase, surroundings)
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
        inquiry: Inquiry,
        looks: Looks,
        surroundings: Surroundings,
        explain: Callable[..., Explanation],
    ) -> Explanation | None:
        """Explain a rise, by a thorough search if need be. `None` asks for one more reading."""
        search = partial(look_into, surroundings, rise.readings[-1], rise.gauge)
        after = search(inquiry.brief) if inquiry.brief else looks
        explanation = explain(after)
        if last_resort.is_called_for(explanation, grown) and self._may_search(rise, inquiry):
            self._searched.add(rise.gauge)
            room = surroundings.room("memory")
            brief = last_resort.brief(rise, inquiry.looks, inquiry.lengths or {}, room)
            after = search(brief) or looks
            explanation = explain(looks, appraised=last_resort.appraised(rise, grown, after))
            is_open = last_resort.is_called_for(explanation, grown)
            if is_open and last_resort.sees_more(rise, looks, after):
                # Whether what it has found also grows will show at the next reading.
                again = self._open(inquiry.scale, rise, looks)
                again.looks, again.brief = after, brief
                return None
            if is_open and inquiry.lengths is None:  # the suspect was innocent
                self._searched.discard(rise.gauge)
                self._open(inquiry.scale, rise, looks)
                return None
        if explanation.cause != "native":
            return explanation
        unexplained = explanation._replace(reach=last_resort.reach(after or looks))
        return last_resort.profiler(rise, inquiry.looks, looks) or unexplained

    def _may_search(self, rise: Rise, inquiry: Inquiry) -> bool:
        """Search thoroughly if `native` would be reported otherwise, or once if it is cheap."""
        gauge = rise.gauge
        if inquiry.brief or gauge in self._reported:
            return False
        is_cheap = gauge.process != "worker" and self._budget.affords()
        is_first = gauge not in self._searched
        return _is_beyond_doubt(rise, "native") or (is_cheap and is_first)

    def _dismiss(self, rise: Rise, at_least: float = 0) -> None:
        """Look again only when the growth has doubled."""
        gauge, level = rise.gauge, rise.gauge.level(rise.readings[-1])
        began = self._quiet.get(gauge, (level - rise.amount, 0))[0]
        self._quiet[gauge] = began, level + max(level - began, at_least)
        del self.inquiries[gauge]


def look_into(
    surroundings: Surroundings, reading: Reading, gauge: Gauge, brief: Brief | None = None
) -> Looks:
    """Take a census of the processes that can hold what a gauge measures."""
    if gauge.is_inside_workers:
        return surroundings.loaders.look(reading.workers, brief)
    return surroundings.look(brief)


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
    floors = 3 if cause == "fragmentation" else 2
    return rise.amount >= floors * rise.floor and rise.slope.evenness >= 0.8
