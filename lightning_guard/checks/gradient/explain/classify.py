"""Tell apart the reasons why a repeatable, finite gradient is not the mean of its parts."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import numpy as np

from lightning_guard.checks.gradient import messages
from lightning_guard.checks.gradient.compare.batch_sizes import Ladder
from lightning_guard.checks.gradient.compare.tolerance import Rounding
from lightning_guard.checks.gradient.explain import locate
from lightning_guard.checks.gradient.explain.sample_mixing import Coupling, find_coupling
from lightning_guard.checks.gradient.probe.conditions import STEADY
from lightning_guard.checks.gradient.probe.prober import Probe, ProbeFailed, Prober
from lightning_guard.checks.gradient.verdict import Verdict
from lightning_guard.engine.ops.float32 import in_float32
from lightning_guard.engine.refusals import OverBudget

T = TypeVar("T")

# Enough samples to tell pairs from rows, and few enough to keep every value.
_TRACED_SIZE = 6
# What a smoothing constant, as in a Dice loss, may do at the largest size.
_SMOOTHING = 0.01


def located(search: Callable[[], T]) -> T | None:
    """Return what a traced search finds. A trace that fails costs the line, not the finding."""
    try:
        return search()
    except (ProbeFailed, OverBudget):
        return None


def explain(ladder: Ladder, size: int) -> Verdict:
    """Return the verdict on a ladder whose first failure is at `size`."""
    errors = ladder.errors(size)
    parameter = ladder.prober.sketcher.names[int(errors.argmax())]
    is_ordered = order_matters(ladder, min(max(size, _TRACED_SIZE), ladder.top))
    try:
        coupling = _coupling(ladder, size, is_ordered)
    except (ProbeFailed, OverBudget) as error:
        return messages.NO_TRACE(size=size, error=str(error))
    if coupling:
        verdict = _coupled(coupling, ladder.prober)
    elif is_ordered and _loss_follows_order(ladder, min(max(size, _TRACED_SIZE), ladder.top)):
        verdict = messages.BY_POSITION(located(lambda: locate.loss_site(ladder.prober, size)))
    elif failing := _first_size_changed_by_repeats(ladder, size):
        verdict = _size_dependent(ladder, failing, parameter)
    else:
        verdict = _size_independent(ladder, size, parameter, is_ordered)
    return verdict.at(size, parameter, errors.max()) if verdict.is_alarm else verdict


def order_matters(ladder: Ladder, size: int) -> bool:
    probes = _in_two_orders(ladder, size)
    if not (probes[0] and probes[1]):
        return False
    difference = ladder.rounding.difference(probes[0].sketch, probes[1].sketch)
    return not ladder.is_rounding(difference, size)


def _loss_follows_order(ladder: Ladder, size: int) -> bool:
    first, second = _in_two_orders(ladder, size)
    gap = abs(first.loss / second.loss - 1) if first and second and second.loss else 0
    return gap > ladder.rounding.values


def _in_two_orders(ladder: Ladder, size: int) -> list[Probe | None]:
    # Neither a rotation nor a reversal, which some faults survive.
    shuffled = [*range(1, size, 2), *range(0, size, 2)]
    return [ladder.attempt(samples) for samples in (range(size), shuffled)]


def _coupling(ladder: Ladder, size: int, is_ordered: bool) -> Coupling | None:
    prober, whole = ladder.prober, min(_TRACED_SIZE, ladder.top)
    if size == 2 * ladder.smallest < whole:  # it fails at every size, so take an unambiguous one
        with suppress(ProbeFailed, OverBudget):
            return find_coupling(prober, whole, whole - 1, order_matters=is_ordered)
    found = find_coupling(prober, size, ladder.parts(size)[-1].start, order_matters=is_ordered)
    if found is None and ladder.top == 2:  # one sample hides a broadcast, so repeat the two
        return located(lambda: find_coupling(prober, 4, 3, order_matters=is_ordered))
    return found


def _coupled(coupling: Coupling, prober: Prober) -> Verdict:
    if coupling.is_intended:
        is_local = prober.ranks.world_size > 1 and not prober.traits.collectives
        return messages.COUPLED(coupling.site, is_local=is_local)
    return (messages.PAIRED if coupling.is_pairwise else messages.MIXED)(
        coupling.site, is_made_up=not coupling.is_of_data
    )


def _first_size_changed_by_repeats(ladder: Ladder, first_bad: int) -> int | None:
    """Return the first size at which taking each sample twice changes the gradient.

    That leaves any mean as it is, whatever its weights and however many terms it has.
    """

    def change(size: int, start: int = 0) -> float:
        half = list(range(start, start + size // 2))
        once, twice = ladder.attempt(half), ladder.attempt(half + half)
        if not (once and twice and once.is_finite):
            return 0.0
        difference = ladder.rounding.difference(once.sketch, twice.sketch)
        return 0.0 if ladder.is_rounding(difference, len(half)) else difference

    sizes = [n for n in ladder.split_sizes() if n >= max(first_bad, min(4, ladder.top))]
    largest = change(sizes[-1])
    # Both halves must show it: a count that is clamped to one acts like a sum where it is zero.
    if not largest or not change(sizes[-1], start=sizes[-1] // 2):
        return None
    # A smoothing constant matters less in a larger batch, and a summed term matters more.
    if largest < _SMOOTHING and largest <= change(first_bad) and first_bad <= 4 * ladder.smallest:
        return None
    return next((size for size in sizes if change(size)), None)


def _size_dependent(ladder: Ladder, size: int, parameter: str) -> Verdict:
    prober, half = ladder.prober, list(range(size // 2))
    once, twice = prober.measure(half), prober.measure(half + half)
    scaling = located(lambda: prober.agreed(locate.scaling(prober, half)))
    if scaling is None:
        slack = ladder.rounding.values * abs(once.loss)
        is_sum = abs(twice.loss - 2 * once.loss) <= slack
        scaling = locate.Scaling(abs(twice.loss - once.loss) > slack, is_sum, None)
    if scaling.is_smoothed_ratio:
        return messages.BATCH_AVERAGES()
    if not scaling.changes_loss:
        return _wrong_backward(ladder, half, parameter)
    growth = np.linalg.norm(twice.sketch) / max(float(np.linalg.norm(once.sketch)), 1e-300)
    reason = messages.SUMMED if scaling.is_sum else messages.SCALED
    return reason(scaling.site, count=len(half), once=once.loss, twice=twice.loss, growth=growth)


def _size_independent(ladder: Ladder, size: int, parameter: str, is_ordered: bool) -> Verdict:
    is_mean = _loss_is_exactly_mean(ladder, size)
    if is_mean or is_ordered:
        half = list(range(max(size // 2, min(2, ladder.top // 2))))
        verdict = _wrong_backward(ladder, half, parameter)
        if (is_mean and is_ordered) or verdict.site is not None:
            return verdict
    if is_ordered:
        return messages.BY_POSITION(located(lambda: locate.loss_site(ladder.prober, size)))
    site = located(lambda: locate.loss_site(ladder.prober, size))
    return replace(messages.BATCH_AVERAGES(site), is_weighted=True, has_fixed_weights=True)


def _loss_is_exactly_mean(ladder: Ladder, size: int) -> bool:
    """Compare in float32: in less, an untrained model has the same loss for any weighting."""
    prober = ladder.prober

    def loss(samples: range) -> float:
        if not prober.traits.has_halves:
            return prober.measure(samples).loss
        return prober.read(prober.run(samples, STEADY, in_float32(prober.step)).loss)

    shares = located(lambda: [loss(part) * len(part) / size for part in ladder.parts(size)])
    if shares is None:
        return False
    return abs(loss(range(size)) - sum(shares)) <= Rounding().values * sum(map(abs, shares))


def _wrong_backward(ladder: Ladder, half: list[int], parameter: str) -> Verdict:
    prober = ladder.prober
    site = located(lambda: locate.backward_site(prober, half, parameter, ladder.tolerance))
    return messages.WRONG_BACKWARD(prober.agreed(site))
