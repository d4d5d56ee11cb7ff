"""Turn trends into verdicts: a census when growth begins to look steady, another when it is."""

import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache

from lightning_guard.checks.memory.growth import classify, rates
from lightning_guard.checks.memory.growth.by_phase import GrowthByPhase
from lightning_guard.checks.memory.growth.classify import Explanation, Looks
from lightning_guard.checks.memory.growth.trend import (
    FILES,
    GAUGES,
    HELD,
    MB,
    RESIDENT,
    WORKER_COUNT,
    WORKER_FILES,
    Gauge,
    Rise,
    Trend,
)
from lightning_guard.checks.memory.holders.capacity import Circumstances
from lightning_guard.checks.memory.holders.diff import Grower
from lightning_guard.checks.memory.sample.process_tree import Budget, Reading
from lightning_guard.checks.memory.sample.surroundings import Surroundings
from lightning_guard.checks.memory.verdict import Verdict
from lightning_guard.findings.finding import Phase

MOST_STAGES = 5
MOST_GARBAGE = 256 * MB


@dataclass
class _Inquiry:
    """A first census, and what has been seen since.

    Attributes:
        amount: The growth that led to it.
        peak: The highest level since.
        by_phase: For each path, what it gained in each phase.
    """

    scale: int
    reading: Reading
    looks: Looks
    amount: float
    latest: Looks
    peak: int = 0
    stages: int = 0
    by_phase: defaultdict[str, Counter[Phase | None]] = field(
        default_factory=lambda: defaultdict(Counter)
    )

    def is_sawtooth(self, gauge: Gauge, reading: Reading) -> bool:
        """Say whether the level has fallen by as much as the trend's own readings had risen."""
        level = gauge.level(reading)
        self.peak = max(self.peak, level)
        return level < max(gauge.level(self.reading) - 0.6 * self.amount, self.peak - self.amount)

    def end_stage(self, looks: Looks, phase: Phase | None, gauge: Gauge) -> None:
        for grower in classify.growers_between(self.latest, looks):
            self.by_phase[grower.after.path][phase] += grower.gain[gauge.measure]
        self.latest, self.stages = looks, self.stages + 1


class GrowthDetector:
    """Follows one trend."""

    def __init__(self, trend: Trend, by_phase: GrowthByPhase, budget: Budget) -> None:
        self.trend, self._by_phase, self._budget = trend, by_phase, budget
        self.inquiries: dict[Gauge, _Inquiry] = {}
        self._quiet: dict[Gauge, tuple[float, float]] = {}  # from and up to which level

    def glance(self, reading: Reading) -> None:
        """Use a reading between two of the trend's own."""
        if self.trend.unit == "step" and reading.when.phase == self.trend.phase:
            for gauge, inquiry in list(self.inquiries.items()):
                if inquiry.is_sawtooth(gauge, reading):
                    del self.inquiries[gauge]

    def end_phase(self, phase: Phase | None, look: Callable[[], Looks]) -> None:
        """Learn in which phase each holder grows."""
        for gauge, inquiry in self.inquiries.items():
            if not _is_inside_workers(gauge) and inquiry.stages < MOST_STAGES:
                with self._budget.spending():
                    inquiry.end_stage(look(), phase, gauge)

    def consider(
        self, reading: Reading, surroundings: Surroundings, reread: Callable[[], Reading]
    ) -> Iterator[Verdict]:
        """Add a reading to the trend, and yield what can now be concluded."""
        scales = self.trend.add(reading)
        in_main, in_workers = (
            cache(surroundings.look),
            cache(lambda: surroundings.loaders.look(reading.workers)),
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
            is_quiet = gauge.level(reading) < self._quiet.get(gauge, (0, 0))[1]
            if is_quiet or _follows_from_another(rise, rising):
                self.inquiries.pop(gauge, None)
                continue
            look = in_workers if _is_inside_workers(gauge) else in_main
            with self._budget.spending():
                if inquiry is None and self._budget.affords():
                    self.inquiries[gauge] = _Inquiry(scale, reading, look(), rise.amount, look())
                elif inquiry is not None and rise.ripe:
                    verdict = self._conclude(rise, inquiry, look(), surroundings, reread)
                    if verdict is not None:
                        verdict.window = self.window_name(scale)
                        yield verdict

    def window_name(self, scale: int) -> str:
        return f"{self.trend.phase} {self.trend.unit} {scale}"

    def _rise(self, gauge: Gauge, scales: list[int]) -> tuple[int, Rise | None]:
        rises = [(scale, rise) for scale in scales if (rise := self.trend.rise(gauge, scale))]
        return max(
            rises,
            key=lambda pair: (pair[1].ripe, pair[1].amount / pair[1].floor),
            default=(0, None),
        )

    def _is_over(self, gauge: Gauge, inquiry: _Inquiry, reading: Reading) -> bool:
        """Give a staircase the time for its next step."""
        window = list(self.trend.windows[inquiry.scale])
        earlier = window[-2 if self.trend.unit == "epoch" else -4]
        is_stale = inquiry.reading.when.seconds < window[0].when.seconds
        return is_stale or gauge.level(reading) - gauge.level(earlier) < gauge.floor / 8

    def _conclude(
        self,
        rise: Rise,
        inquiry: _Inquiry,
        looks: Looks,
        surroundings: Surroundings,
        reread: Callable[[], Reading],
    ) -> Verdict | None:
        gauge, first, last = rise.gauge, inquiry.reading, rise.readings[-1]
        between = self.trend.position(last) - self.trend.position(first)
        grown = min(rise.slope.typical * between, gauge.level(last) - gauge.level(first))
        if grown <= 0:
            return None
        if not looks.keys() & inquiry.looks.keys():
            self._dismiss(rise)
            lasting = first.workers.keys() & last.workers.keys()
            return Verdict(cause="not_checked", process="worker") if lasting else None
        if not _is_inside_workers(gauge) and inquiry.stages < MOST_STAGES:
            inquiry.end_stage(looks, last.when.phase, gauge)

        def phase_of(path: str | None) -> Phase | None:
            if gauge.process == "worker":
                return rates.phase_of_workers(rise, surroundings.loaders.workers)
            gains = inquiry.by_phase.get(path or "")
            if gains and (most := gains.most_common(1)[0])[1] >= grown / (4 * MOST_STAGES):
                return most[0]
            return self._by_phase.phase_that_grew(gauge, rise.readings[0])

        emptied = surroundings.emptied() if self.trend.unit == "step" else frozenset()

        def circumstances(grower: Grower) -> Circumstances:
            phase = phase_of(grower.after.path) or self.trend.phase
            return rates.circumstances(self.trend, rise, first, phase, surroundings, emptied)

        explanation = classify.explain(rise, grown, inquiry.looks, looks, circumstances)
        phase = phase_of(explanation.holder.path if explanation.holder else None)
        garbage = 0
        if explanation.cause in ("native", "fragmentation"):
            if not _is_beyond_doubt(rise, explanation) or phase is None:
                self.inquiries[gauge] = _Inquiry(inquiry.scale, last, looks, rise.amount, looks)
                if not self._budget.affords():
                    del self.inquiries[gauge]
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
        return verdict

    def _dismiss(self, rise: Rise, at_least: float = 0) -> None:
        """Look again only when the growth has doubled."""
        gauge, level = rise.gauge, rise.gauge.level(rise.readings[-1])
        began = self._quiet.get(gauge, (level - rise.amount, 0))[0]
        self._quiet[gauge] = began, level + max(level - began, at_least)
        del self.inquiries[gauge]


def _is_inside_workers(gauge: Gauge) -> bool:
    return gauge.process == "worker" and gauge is not WORKER_COUNT


def _follows_from_another(rise: Rise, rising: dict[Gauge, Rise]) -> bool:
    """Say whether a sharper gauge shows the same growth."""
    gauge = rise.gauge
    if gauge is not WORKER_COUNT and WORKER_COUNT in rising:
        return _is_inside_workers(gauge) or gauge is FILES
    if gauge is WORKER_FILES:
        return FILES in rising  # forked workers inherit them
    return (
        gauge is RESIDENT and HELD in rising and rise.slope.typical < 3 * rising[HELD].slope.typical
    )


def _is_beyond_doubt(rise: Rise, explanation: Explanation) -> bool:
    """With no holder as a witness, ask for more growth and a straighter line."""
    floors = 3 if explanation.cause == "fragmentation" else 2
    return rise.amount >= floors * rise.floor and rise.slope.evenness >= 0.8
