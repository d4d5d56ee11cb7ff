"""A second experiment for each alarm, unlike the one that raised it."""

import math
from dataclasses import replace

import numpy as np

from lightning_guard.checks.gradient import messages
from lightning_guard.checks.gradient.compare.batch_sizes import Ladder
from lightning_guard.checks.gradient.compare.finite_difference import slope_ratio
from lightning_guard.checks.gradient.explain import noise
from lightning_guard.checks.gradient.probe.conditions import NATURAL, STEADY, Conditions
from lightning_guard.checks.gradient.probe.prober import ProbeFailed
from lightning_guard.checks.gradient.verdict import Verdict
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.refusals import OverBudget

_GROWING = 1.3
"""From two copies to four, a sum's excess doubles and a smoothing constant's halves."""
_CLEAR_MULTIPLE = 1.6
"""Of a noisy loss, when its samples are taken twice."""
_SLOPE_ERROR = 0.1
_PICKING = ("index", "gather", "take", "slice", "select")


def confirmed(ladder: Ladder, verdict: Verdict) -> Verdict:
    """Return an alarm about the mean if it stands, and otherwise a note that says why not.

    Mixing and weights by position have had their second experiment: a trace, and a shuffle.
    """
    try:
        if doubt := _doubt_from_noise(ladder, verdict):
            is_clear_sum = verdict.cause == "sum_reduction" and noisy_loss_multiplies(ladder)
            return verdict if is_clear_sum else doubt
        if verdict.cause == "sum_reduction" and not _excess_grows(ladder):
            return messages.UNCONFIRMED(size=verdict.size)
        if verdict.cause == "wrong_backward" and not _backward_is_wrong(ladder, verdict):
            return messages.UNCONFIRMED(size=verdict.size)
    except (ProbeFailed, OverBudget):
        return messages.UNCONFIRMED(size=verdict.size)
    return verdict


def picks_samples(ladder: Ladder) -> Verdict | None:
    """Return a note if holding the step's draws still has biased every probe."""
    prober = ladder.prober
    if prober.anywhere(prober.traits.draws > 0):
        site = prober.agreed(noise.draw_that_follows_the_batch(ladder))
        return site and messages.PICKS(site)
    return None


def differs_again(ladder: Ladder, size: int, conditions: Conditions) -> bool:
    """Say whether further runs differ too. Otherwise only the very first was unlike the rest."""
    second = ladder.prober.measure(range(size), replace(conditions, repeat=1))
    further = (ladder.attempt(range(size), replace(conditions, repeat=n)) for n in (3, 4, 5))
    gaps = (ladder.rounding.difference(second.sketch, each.sketch) for each in further if each)
    return any(gap > ladder.repeat_tolerance for gap in gaps)


def _doubt_from_noise(ladder: Ladder, verdict: Verdict) -> Verdict | None:
    prober, reason = ladder.prober, verdict.reason
    if verdict.cause != "sum_reduction" and noise.draws_by_sample(ladder):
        return messages.SEQUENCE()
    # No trace shows where Python's draws go, nor what a kernel makes of a seed.
    op = verdict.site.op if verdict.site else ""
    is_by_place = reason in (messages.BY_POSITION, messages.SCALED) or op.startswith(_PICKING)
    has_kernel = prober.anywhere(bool(prober.sandbox.unknown_kernel))
    is_made_up = bool(verdict.values.get("is_made_up"))
    if is_by_place or is_made_up or (has_kernel and reason == messages.MIXED):
        is_seeded = (has_kernel or is_made_up) and prober.anywhere(prober.traits.draws > 0)
        return messages.NOISY() if is_seeded or noise.draws_from_python(ladder) else None
    return None


def noisy_loss_multiplies(ladder: Ladder) -> bool:
    half = ladder.top // 2
    for samples in (list(range(half)), list(range(half, 2 * half))):
        once, twice = (ladder.prober.measure(samples * n, NATURAL).loss for n in (1, 2))
        if not once or twice / once < _CLEAR_MULTIPLE:
            return False
    return True


def _excess_grows(ladder: Ladder) -> bool:
    """Take other samples once, twice and four times."""
    last = list(range(ladder.top - max(ladder.top // 4, ladder.smallest), ladder.top))
    once, twice, often = (ladder.prober.measure(last * n, STEADY).sketch for n in (1, 2, 4))
    return bool(np.linalg.norm(often - twice) > _GROWING * np.linalg.norm(twice - once) > 0)


def _backward_is_wrong(ladder: Ladder, verdict: Verdict) -> bool:
    if is_written_by_hand(verdict.site):
        return True
    name = verdict.worst.parameter if verdict.worst else None
    samples = range(verdict.size or ladder.top)
    ratio = ladder.prober.agreed(slope_ratio(ladder.prober, samples, only=name))
    return ratio is not None and _SLOPE_ERROR < abs(ratio - 1) < math.inf


def is_written_by_hand(site: Site | None) -> bool:
    return site is not None and site.backward and not site.derivative and site.file is not None
