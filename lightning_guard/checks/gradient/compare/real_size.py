"""Pass a healthy step in a few probes, so that a short run is not held up."""

from lightning_guard.checks.gradient.compare.batch_sizes import BatchSizeSweep
from lightning_guard.checks.gradient.probe.conditions import NATURAL
from lightning_guard.checks.gradient.probe.prober import ProbeFailed

LEAST_SIZE = 4


class RealSize(BatchSizeSweep):
    """Probes only the real batch and three uneven parts of it. It can pass, but never blame."""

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
            probes = (prober.measure(each) for each in (whole, *self.parts(self.top)))
            is_finite = all(probe.is_finite for probe in probes)
            if not (is_finite and prober.measure(whole).sketch.any() and self._is_mean()):
                return False
            first, last = (prober.measure(whole, NATURAL, repeat=n) for n in (0, 2))
        except ProbeFailed:
            return False
        return self.rounding.difference(first.sketch, last.sketch) <= self.repeat_tolerance

    def _is_mean(self) -> bool:
        if not self.is_mean(self.top) or (self.weights and self.order_matters(LEAST_SIZE)):
            return False
        if not self.prober.traits.has_halves:
            return True
        # Half precision can hide a fault, which shows best between a few samples.
        few = BatchSizeSweep(self.prober, [2, LEAST_SIZE])
        is_plain = all(few.errors(size).max() <= few.tolerance for size in few.sizes)
        return is_plain and not (self.weights or self.excused_size)
