"""Decide whether a run has been watched for long enough to say that nothing leaks."""

from collections.abc import Iterable, Sequence
from itertools import product

from lightning_guard.checks.memory.growth.trend import Gauge, Trend
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.findings.fields import Phase


class AllClear:
    """Says whether the check has passed in one Trainer call.

    A trend of steps does not see what happens once an epoch or in validation. Until there are
    enough epochs for a trend of their own, a single rise in either therefore prevents a pass.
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
    return {g for g in Gauge if pairs and all(g.gain(*pair) >= g.floor for pair in pairs)}
