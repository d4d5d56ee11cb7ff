"""Pass a healthy step in a few probes, so that a short run is not held up."""

from dataclasses import replace

from lightning_guard.checks.gradient.compare.batch_sizes import BatchSizeSweep
from lightning_guard.checks.gradient.explain.classify import order_matters
from lightning_guard.checks.gradient.probe.conditions import NATURAL
from lightning_guard.checks.gradient.probe.prober import ProbeFailed, Prober

LEAST_SIZE = 4


class RealSize(BatchSizeSweep):
    """Probes the real batch and three uneven parts. The whole sweep settles any doubt."""

    def __init__(self, prober: Prober) -> None:
        super().__init__(prober, [prober.size])

    def parts(self, size: int) -> list[range]:
        cut = max(size // 3, 2)
        return [range(1), range(1, cut), range(cut, size)]

    def is_sound(self) -> bool:
        """Say whether the gradient is repeatable, its parts' mean, and the same after them."""
        prober, whole = self.prober, range(self.top)
        spread = self.spread(self.top, NATURAL)
        if spread is None or spread > self.repeat_tolerance:
            return False
        try:
            is_finite = all(
                prober.measure(each).is_finite for each in (whole, *self.parts(self.top))
            )
            if not (is_finite and prober.measure(whole).sketch.any() and self._is_mean()):
                return False
            first, last = (prober.measure(whole, replace(NATURAL, repeat=n)) for n in (0, 2))
        except ProbeFailed:
            return False
        return self.rounding.difference(first.sketch, last.sketch) <= self.repeat_tolerance

    def _is_mean(self) -> bool:
        if not self.is_mean(self.top):
            return False
        # Counts belong to samples. Weights that belong to positions are a fault.
        if self.is_weighted and order_matters(self, LEAST_SIZE):
            return False
        if not self.prober.traits.has_halves:
            return True
        # Half precision can hide a fault, which shows best between a few samples.
        few = BatchSizeSweep(self.prober, [2, LEAST_SIZE])
        is_plain = all(few.errors(size).max() <= few.tolerance for size in few.sizes)
        return is_plain and not (self.is_weighted or self.excused_size)
