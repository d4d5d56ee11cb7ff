"""What is known about a rise between its first census and its verdict."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from lightning_guard.checks.memory.growth import classify
from lightning_guard.checks.memory.growth.classify import Looks
from lightning_guard.checks.memory.growth.trend import Gauge, Rise
from lightning_guard.checks.memory.holders import registries
from lightning_guard.checks.memory.holders.thorough import Brief
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.findings.finding import Phase

MOST_STAGES = 5


@dataclass
class Inquiry:
    """A first census, and what has been seen since.

    Attributes:
        amount: The growth that led to it.
        lengths: Of the containers that modules keep; `None` if counting them was put off.
        brief: That of the first census, if it was a thorough one.
        peak: The highest level since.
        by_phase: For each path, what it gained in each phase.
    """

    gauge: Gauge
    scale: int
    reading: Reading
    looks: Looks
    amount: float
    latest: Looks
    lengths: Mapping[str, int] | None
    brief: Brief | None = None
    peak: int = 0
    stages: int = 0
    by_phase: defaultdict[str, Counter[Phase | None]] = field(
        default_factory=lambda: defaultdict(Counter)
    )

    @classmethod
    def into(cls, rise: Rise, scale: int, looks: Looks, *, is_first: bool) -> "Inquiry":
        """Go through all modules only if need be: beside a fork, that copies tens of megabytes."""
        gauge = rise.gauge
        lengths: Mapping[str, int] | None = None
        if gauge.process == "worker" or gauge.measure == "files":
            lengths = {}
        elif not (is_first and _has_suspect(rise, looks)):
            lengths = registries.lengths()
        return cls(gauge, scale, rise.readings[-1], looks, rise.amount, looks, lengths)

    @property
    def wants_a_stage(self) -> bool:
        return not self.gauge.is_inside_workers and self.stages < MOST_STAGES

    def is_sawtooth(self, reading: Reading) -> bool:
        """Say whether the level has fallen by as much as the trend's own readings had risen."""
        first, level = self.gauge.level(self.reading), self.gauge.level(reading)
        self.peak = max(self.peak, level)
        return level < max(first - 0.6 * self.amount, self.peak - self.amount)

    def end_stage(self, looks: Looks, phase: Phase | None) -> None:
        for grower in classify.growers_between(self.latest, looks):
            self.by_phase[grower.after.path][phase] += grower.gain[self.gauge.measure]
        self.latest, self.stages = looks, self.stages + 1

    def phases_of(self, path: str | None, grown: float) -> list[Phase | None]:
        """Return the phases in which a holder gained a fair part of `grown`, the most first."""
        gains = self.by_phase.get(path or "", Counter())
        return [phase for phase, gain in gains.most_common() if gain >= grown / (4 * MOST_STAGES)]


def _has_suspect(rise: Rise, looks: Looks) -> bool:
    """Say whether some container is about as large as it would be if the rise were its own."""
    holdings = (each for look in looks.values() for each in look.census.values() if each.count)
    return any(0.5 <= each.total[rise.gauge.measure] / rise.amount <= 4 for each in holdings)
