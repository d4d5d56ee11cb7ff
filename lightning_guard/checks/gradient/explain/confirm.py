"""Confirm each alarm by a second experiment that is unlike the one that raised it."""

import math

import numpy as np

from lightning_guard.checks.gradient.compare.batch_sizes import BatchSizeSweep
from lightning_guard.checks.gradient.compare.finite_difference import slope_ratio
from lightning_guard.checks.gradient.explain import noise
from lightning_guard.checks.gradient.probe.conditions import NATURAL, STEADY
from lightning_guard.checks.gradient.probe.prober import ProbeFailed
from lightning_guard.checks.gradient.verdict import GradientVerdict, unchecked
from lightning_guard.engine.refusals import OverBudget

_GROWING = 1.3
"""From two copies to four, a sum's excess doubles and a smoothing constant's halves."""
_CLEAR_MULTIPLE = 1.6
"""A noisy loss is a sum if taking each sample twice multiplies it by at least this."""
_SLOPE_ERROR = 0.1
_PICKING = ("index", "gather", "take", "slice", "select")


def confirmed(sweep: BatchSizeSweep, verdict: GradientVerdict) -> GradientVerdict:
    """Return an alarm about the mean if it stands, and otherwise a note that says why not.

    Mixing and weights by position have had their second experiment: a trace, and a shuffle.
    """
    try:
        if doubt := _doubt_from_noise(sweep, verdict):
            is_clear_sum = verdict.cause == "sum_reduction" and noisy_loss_multiplies(sweep)
            return verdict if is_clear_sum else doubt
        if verdict.cause == "sum_reduction" and not _excess_grows(sweep):
            return unconfirmed(verdict.size)
        if verdict.cause == "wrong_backward" and not _backward_is_wrong(sweep, verdict):
            return unconfirmed(verdict.size)
    except (ProbeFailed, OverBudget):
        return unconfirmed(verdict.size)
    return verdict


def unconfirmed(size: int | None) -> GradientVerdict:
    why = f"one experiment failed at batch size {size}, but a second did not confirm it"
    return unchecked(why, how="on other batches, in float32")


def _doubt_from_noise(sweep: BatchSizeSweep, verdict: GradientVerdict) -> GradientVerdict | None:
    prober, kind = sweep.prober, verdict.kind
    if verdict.cause != "sum_reduction" and noise.draws_by_sample(sweep):
        return unchecked(
            "it is repeatable and finite, but each sample moves a sequence on that the step reads",
            how="with that sequence, such as quasi-random noise, switched off",
        )
    # No trace shows where Python's draws go, nor what a kernel makes of a seed.
    op = verdict.site.op if verdict.site else ""
    is_by_place = kind in ("by_position", "scaled") or op.startswith(_PICKING)
    has_kernel = prober.peers.any(bool(prober.sandbox.unknown_kernel))
    if is_by_place or kind == "made_up" or (has_kernel and kind == "mixed"):
        is_seeded = (has_kernel or kind == "made_up") and prober.peers.any(prober.traits.draws > 0)
        return noise.too_noisy() if is_seeded or noise.draws_from_python(sweep) else None
    return None


def noisy_loss_multiplies(sweep: BatchSizeSweep) -> bool:
    half = sweep.top // 2
    for samples in (list(range(half)), list(range(half, 2 * half))):
        once, twice = (sweep.prober.measure(samples * n, NATURAL).loss for n in (1, 2))
        if not once or twice / once < _CLEAR_MULTIPLE:
            return False
    return True


def _excess_grows(sweep: BatchSizeSweep) -> bool:
    """Take other samples once, twice and four times."""
    last = list(range(sweep.top - max(sweep.top // 4, sweep.smallest), sweep.top))
    once, twice, often = (sweep.prober.measure(last * n, STEADY).sketch for n in (1, 2, 4))
    return bool(np.linalg.norm(often - twice) > _GROWING * np.linalg.norm(twice - once) > 0)


def _backward_is_wrong(sweep: BatchSizeSweep, verdict: GradientVerdict) -> bool:
    if verdict.is_in_custom_backward:
        return True
    samples = range(verdict.size or sweep.top)
    ratio = sweep.prober.peers.first(slope_ratio(sweep.prober, samples, only=verdict.parameter))
    return ratio is not None and _SLOPE_ERROR < abs(ratio - 1) < math.inf
