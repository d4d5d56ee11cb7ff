"""Decide whether a run has been watched for long enough to say that nothing leaks."""

from collections.abc import Iterable, Sequence
from itertools import pairwise, product

from lightning_guard.checks.memory.growth.trend import GAUGES, RESIDENT, Gauge, Trend
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.findings.finding import Phase

_HOLES_DISCOUNT = 0.8
_ALIKE = 0.4


def has_risen(gauge: Gauge, first: Reading, last: Reading) -> bool:
    """Say whether a gauge is higher by more than its noise."""
    return _gain(gauge, first, last) >= gauge.floor


def has_risen_twice(gauge: Gauge, trend: Trend) -> bool:
    """Say whether a trend ends in two rises, which are no verdict but forbid an all-clear.

    Over a longer stretch they must be alike, unlike a warm-up that is followed by one jump.
    """
    for scale, window in enumerate(trend.windows):
        gains = [_gain(gauge, *pair) for pair in pairwise(list(window)[-3:])]
        least = max(gauge.floor * 2 ** (scale / 2), _ALIKE * max(gains, default=0) if scale else 0)
        if len(gains) == 2 and min(gains) >= least:
            return True
    return False


class AllClear:
    """One Trainer call.

    A trend of steps does not see what happens once an epoch or in validation. Until the trend of
    epochs is ripe, a single rise in either is therefore a doubt.
    """

    def __init__(self, phase: Phase) -> None:
        self.phase = phase
        self._is_ripe = self._has_many_epochs = False
        self._epoch_ends: Sequence[Reading] = ()
        self._validation_began: Reading | None = None
        self._before_validation: Sequence[Reading] = ()
        self._after_validation: Sequence[Reading] = ()

    def note_trend(self, trend: Trend) -> None:
        if trend.phase == self.phase:
            self._is_ripe |= trend.is_ripe
            if trend.unit == "epoch":
                self._has_many_epochs = trend.is_ripe
                self._epoch_ends = list(trend.windows[0])[-2:]

    def note_boundary(
        self, closed: Phase | None, opened: Phase | None, reading: Reading | None
    ) -> None:
        """Take in the reading between two phases, or `None` if there is none that counts."""
        began, self._validation_began = self._validation_began, None
        if opened == "validation" != self.phase:
            self._validation_began = reading
        elif closed == "validation" and began and reading:
            self._before_validation = (began, *self._after_validation)
            self._after_validation = (reading,)

    def holds(self, latest: Reading, doubts: Iterable[Gauge], reported: Iterable[Gauge]) -> bool:
        """Say whether a leak would have shown, and every rise is explained or reported."""
        unexplained = set(doubts)
        if not self._has_many_epochs:
            unexplained |= _risen(self._epoch_ends[:-1], [*self._epoch_ends[-1:], latest])
            unexplained |= _risen(self._before_validation, [*self._after_validation, latest])
        return self._is_ripe and unexplained <= set(reported)


def _risen(before: Sequence[Reading], after: Sequence[Reading]) -> set[Gauge]:
    pairs = list(product(before, after))
    return {g for g in GAUGES if pairs and all(has_risen(g, *pair) for pair in pairs)}


def _gain(gauge: Gauge, first: Reading, last: Reading) -> float:
    gain: float = gauge.level(last) - gauge.level(first)
    if gauge is RESIDENT and first.heap and last.heap:
        # `HELD` speaks for what is in use, and the holes of a healthy heap settle in large jumps.
        gain -= max(last.heap.used - first.heap.used, 0)
        gain -= _HOLES_DISCOUNT * max(last.heap.free - first.heap.free, 0)
    return gain
