"""Compare the gradient at each batch size with the gradients of its parts.

The parts double in size (16 is 1, 1, 2, 4 and 8), so they are uneven, and all sizes share them.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lightning_guard.checks.gradient.compare.projection import Sketch, lengths
from lightning_guard.checks.gradient.probe.conditions import STEADY, Conditions
from lightning_guard.checks.gradient.probe.prober import Probe, ProbeFailed, Prober, Samples

_MARGIN = 4.0
"""Rounding explains an error of up to this many times the effect of `Jitter`."""
_BEYOND_ROUNDING = 10.0
"""Rounding never explains an error of this many times the gradient, so it is not measured."""
_ATOMICS = 1e-2
_LEAST_COUNT = -0.05
"""A fitted weight is no count if it is negative by more than the fit's own error."""


def doubling(smallest: int, largest: int) -> list[int]:
    """Return the sizes below `largest`.

    >>> doubling(1, 6)
    [1, 2, 4]
    """
    return [smallest << n for n in range(largest.bit_length()) if smallest << n < largest]


class NoiseEstimate(NamedTuple):
    """The two halves of the gradient noise scale (McCandlish et al. 2018, arXiv:1812.06162)."""

    variance: float
    signal: float


class BatchSizeSweep:
    """The probes of one batch at several sizes.

    Attributes:
        smallest: The smallest part that the model accepts.
        tolerance: The relative error that rounding explains. It grows as that is measured.
        excused_size: The largest size whose error made the tolerance grow.
        spreads: By size, how far two runs differ.
        weights: By size, the counts that make it a mean, where those are not its parts' sizes.
    """

    def __init__(self, prober: Prober, sizes: Iterable[int]) -> None:
        self.prober = prober
        self.sizes = sorted(set(sizes))
        self.top = self.sizes[-1]
        self.rounding = prober.traits.rounding
        self.spreads: dict[int, float] = {}
        self.smallest = 1
        self.tolerance = self.rounding.gradients
        self.excused_size = 0
        self.weights: dict[int, Sketch] = {}

    @property
    def repeat_tolerance(self) -> float:
        """Accelerators add in no fixed order, and a ReLU can amplify that."""
        return max(self.rounding.gradients, 0.0 if self.prober.device.type == "cpu" else _ATOMICS)

    def parts(self, size: int) -> list[range]:
        cuts = [cut for cut in doubling(self.smallest, size) if size - cut >= self.smallest]
        return [range(*ends) for ends in zip([0, *cuts], [*cuts, size], strict=True)]

    def split_sizes(self) -> list[int]:
        return [size for size in self.sizes if size >= 2 * self.smallest]

    def find_smallest(self) -> None:
        """Raise `smallest` until every part runs and is finite, or raise the last failure."""
        while True:
            try:
                for size in self.split_sizes():
                    if not all(self.prober.measure(part).is_finite for part in self.parts(size)):
                        raise ProbeFailed("the gradient is not finite", raised=False)
                    self.prober.measure(range(size))
                return
            except ProbeFailed:
                if 4 * self.smallest > self.top:
                    raise
                self.smallest *= 2

    def spread(self, size: int, conditions: Conditions) -> float | None:
        """Return how far two runs differ, or `None` unless both finish and one is finite."""
        first = self.attempt(range(size), conditions)
        second = first and self.attempt(range(size), conditions, repeat=1)
        if first is None or second is None or not (first.is_finite or second.is_finite):
            return None
        self.spreads[size] = self.rounding.difference(first.sketch, second.sketch)
        return self.spreads[size]

    def attempt(
        self, samples: Samples, conditions: Conditions = STEADY, repeat: int = 0
    ) -> Probe | None:
        try:
            return self.prober.measure(samples, conditions, repeat=repeat)
        except ProbeFailed:
            return None

    def errors(self, size: int, weights: Sketch | None = None) -> Sketch:
        """Return each parameter's distance from the parts' mean, relative to the parts' norms."""
        whole, parts = self._sketches(size)
        weights = self._shares(size) if weights is None else weights
        residual = whole - np.tensordot(weights, parts, 1)
        # The whole gradient vanishes at an optimum, so it is the yardstick only if the parts do.
        sizes = np.abs(weights) @ lengths(parts)
        return self.rounding.errors(residual, sizes if sizes.any() else lengths(whole))

    def is_mean(self, size: int) -> bool:
        """Say whether the gradient is a mean of the parts', by their sizes or by other counts."""
        error = self.errors(size).max()
        if error <= self.tolerance:
            return True
        fitted = self._fitted_weights(size)
        if fitted is not None:
            error = min(error, self.errors(size, fitted).max())
        if not self.is_rounding(error, size):
            return False
        if fitted is not None and self.errors(size).max() > self.tolerance:
            self.weights[size] = fitted
        return True

    def is_rounding(self, error: float, size: int, conditions: Conditions = STEADY) -> bool:
        """Say whether rounding explains an error, measuring its effect on this model if need be."""
        for sign in (1, -1):
            if self.tolerance < error < _BEYOND_ROUNDING:
                disturbed = replace(conditions, jitter=sign * self.rounding.jitter)
                probes = [self.attempt(range(size), c) for c in (conditions, disturbed)]
                if probes[0] and probes[1] and probes[1].is_finite:
                    effect = self.rounding.difference(probes[0].sketch, probes[1].sketch)
                    if _MARGIN * effect >= error:
                        self.tolerance = min(_MARGIN * effect, 2 * float(error))
                        self.excused_size = max(self.excused_size, size)
        return bool(error <= self.tolerance)

    def in_two_orders(self, size: int) -> tuple[Probe, Probe] | None:
        """Return the probes of some samples in their order and shuffled, if the step takes both."""
        # Neither a rotation nor a reversal, which some faults survive.
        shuffled = [*range(1, size, 2), *range(0, size, 2)]
        first, second = self.attempt(range(size)), self.attempt(shuffled)
        return (first, second) if first and second else None

    def order_matters(self, size: int) -> bool:
        """Say whether a shuffle changes the gradient. Counts follow their samples, and do not."""
        if not (probes := self.in_two_orders(size)):
            return False
        return not self.is_rounding(self.rounding.difference(*(p.sketch for p in probes)), size)

    def parts_differ(self) -> bool:
        """Say whether the choice of samples has any effect."""
        whole, parts = self._sketches(self.top)
        return any(self.rounding.difference(whole, part) > self.tolerance for part in parts)

    def noise(self) -> NoiseEstimate | None:
        """Estimate the variance of one sample's gradient, and the true gradient's squared norm."""
        size = max((n for n in self.split_sizes() if n <= self.prober.size), default=0)
        if not size:  # repeated samples would understate the noise
            return None
        whole, parts = self._sketches(size)
        deviations = np.square(parts - whole).sum(axis=(1, 2))
        variance = float(size * self._shares(size) @ deviations) / max(len(parts) - 1, 1)
        return NoiseEstimate(variance, float(np.square(whole).sum()) - variance / size)

    def table(self, conditions: Conditions = STEADY) -> list[dict[str, Any]]:
        rows = []
        for size in self.sizes:
            if size >= self.smallest and (probe := self.attempt(range(size), conditions)):
                row = {"size": size, "gradient_norm": probe.norm, "error": self._error(size)}
                rows.append(row | {"spread": self.spreads.get(size), "tolerance": self.tolerance})
        return rows

    def _error(self, size: int) -> float | None:
        if size >= 2 * self.smallest:
            with suppress(ProbeFailed), np.errstate(invalid="ignore"):
                return float(self.errors(size, self.weights.get(size)).max())
        return None

    def _shares(self, size: int) -> Sketch:
        return np.array([len(part) / size for part in self.parts(size)])

    def _sketches(self, size: int) -> tuple[Sketch, Sketch]:
        parts = [self.prober.measure(part).sketch for part in self.parts(size)]
        return self.prober.measure(range(size)).sketch, np.stack(parts)

    def _fitted_weights(self, size: int) -> Sketch | None:
        """Return the best weights that add up to one, if they could be counts and fit the loss."""
        whole, parts = self._sketches(size)
        if np.count_nonzero(whole) <= 2 * len(parts):  # so few numbers fit anything
            return None
        scales = self.rounding.scales(self._shares(size) @ lengths(parts))[:, None]
        offsets = ((parts[:-1] - parts[-1]) / scales).reshape(len(parts) - 1, -1)
        target = ((whole - parts[-1]) / scales).ravel()
        free = np.linalg.lstsq(offsets @ offsets.T, offsets @ target, rcond=None)[0]
        weights = np.append(free, 1 - free.sum())
        losses = np.array([self.prober.measure(part).loss for part in self.parts(size)])
        gap = abs(self.prober.measure(range(size)).loss - weights @ losses)
        fits_loss = gap <= 10 * self.tolerance * (np.abs(weights) @ np.abs(losses))
        return weights if weights.min() > _LEAST_COUNT and fits_loss else None
