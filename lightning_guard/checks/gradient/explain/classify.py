"""Tell apart the reasons why a repeatable, finite gradient is not the mean of its parts."""

from contextlib import suppress

import numpy as np

from lightning_guard.checks.gradient.compare.batch_sizes import BatchSizeSweep
from lightning_guard.checks.gradient.compare.tolerance import Rounding
from lightning_guard.checks.gradient.explain import locate
from lightning_guard.checks.gradient.explain.locate import located
from lightning_guard.checks.gradient.explain.sample_mixing import Coupling, find_coupling
from lightning_guard.checks.gradient.probe.conditions import STEADY
from lightning_guard.checks.gradient.probe.prober import ProbeFailed, Prober
from lightning_guard.checks.gradient.verdict import GradientVerdict, coupled, unchecked
from lightning_guard.engine.ops.float32 import in_float32
from lightning_guard.engine.refusals import OverBudget

# Enough samples to tell pairs from rows, and few enough to keep every value.
_TRACED_SIZE = 6
# How far a smoothing constant, as in a Dice loss, may move the gradient at the largest size.
_SMOOTHING = 0.01
_BATCH_AVERAGES = (
    "The gradient is repeatable, finite and independent of the batch size; the loss combines "
    "several batch-wide averages, so it is no plain mean of its parts."
)


def explain(sweep: BatchSizeSweep, size: int) -> GradientVerdict:
    """Return the verdict on a sweep whose first failure is at `size`."""
    errors = sweep.errors(size)
    parameter = sweep.prober.sketcher.names[int(errors.argmax())]
    shuffled_size = min(max(size, _TRACED_SIZE), sweep.top)
    is_ordered = sweep.order_matters(shuffled_size)
    try:
        coupling = _coupling(sweep, size, is_ordered)
    except (ProbeFailed, OverBudget) as error:
        return unchecked(
            f"at batch size {size} it is not the mean of its parts, but the trace that tells a "
            f"fault from a design failed ({error})",
            how="with smaller inputs",
        )
    if coupling:
        verdict = _coupled(coupling, sweep.prober)
    elif is_ordered and _loss_follows_order(sweep, shuffled_size):
        verdict = _by_position(sweep, size)
    elif failing := _first_size_changed_by_repeats(sweep, size):
        verdict = _size_dependent(sweep, failing, parameter)
    else:
        verdict = _size_independent(sweep, size, parameter, is_ordered)
    return verdict.at(size, parameter, errors.max()) if verdict.is_alarm else verdict


def _loss_follows_order(sweep: BatchSizeSweep, size: int) -> bool:
    first, second = (probe.loss for probe in sweep.in_two_orders(size) or ())
    return second != 0 and abs(first / second - 1) > sweep.rounding.values


def _coupling(sweep: BatchSizeSweep, size: int, is_ordered: bool) -> Coupling | None:
    prober, whole = sweep.prober, min(_TRACED_SIZE, sweep.top)
    if size == 2 * sweep.smallest < whole:  # it fails at every size, so take an unambiguous one
        with suppress(ProbeFailed, OverBudget):
            return find_coupling(prober, whole, whole - 1, order_matters=is_ordered)
    found = find_coupling(prober, size, sweep.parts(size)[-1].start, order_matters=is_ordered)
    if found is None and sweep.top == 2:  # one sample hides a broadcast, so repeat the two
        return located(lambda: find_coupling(prober, 4, 3, order_matters=is_ordered))
    return found


def _coupled(coupling: Coupling, prober: Prober) -> GradientVerdict:
    site, kind = coupling.site, coupling.kind
    if coupling.is_intended:
        verdict = coupled(f"`{site.op}` couples the samples in a way that looks intended", site)
        if prober.ranks.world_size > 1 and not prober.traits.communicates:
            verdict.summary += (
                " Each rank sees only its own samples there, such as its own negatives, so more "
                "ranks do not make a larger batch."
            )
        return verdict
    how = "pairs every sample with every other" if kind == "paired" else "mixes the samples"
    summary = f"One sample's loss depends on the others in its batch: `{site.op}` {how}."
    return GradientVerdict("sample_mixing", summary, site=site, kind=kind)


def _by_position(sweep: BatchSizeSweep, size: int) -> GradientVerdict:
    return GradientVerdict(
        "wrong_scale",
        "A sample's weight in the gradient depends on its position in the batch.",
        "Give every sample the same weight; look for an index or a loop that drops some.",
        site=located(lambda: locate.loss_site(sweep.prober, size)),
        kind="by_position",
    )


def _first_size_changed_by_repeats(sweep: BatchSizeSweep, first_bad: int) -> int | None:
    """Return the first size at which taking each sample twice changes the gradient.

    That leaves any mean as it is, whatever its weights and however many terms it has.
    """

    def change(size: int, start: int = 0) -> float:
        half = list(range(start, start + size // 2))
        once, twice = sweep.attempt(half), sweep.attempt(half + half)
        if not (once and twice and once.is_finite):
            return 0.0
        difference = sweep.rounding.difference(once.sketch, twice.sketch)
        return 0.0 if sweep.is_rounding(difference, len(half)) else difference

    sizes = [n for n in sweep.split_sizes() if n >= max(first_bad, min(4, sweep.top))]
    largest = change(sizes[-1])
    # Both halves must show it: a count that is clamped to one acts like a sum where it is zero.
    if not largest or not change(sizes[-1], start=sizes[-1] // 2):
        return None
    # A smoothing constant matters less in a larger batch, and a summed term matters more.
    if largest < _SMOOTHING and largest <= change(first_bad) and first_bad <= 4 * sweep.smallest:
        return None
    return next((size for size in sizes if change(size)), None)


def _size_dependent(sweep: BatchSizeSweep, size: int, parameter: str) -> GradientVerdict:
    prober, half = sweep.prober, list(range(size // 2))
    once, twice = prober.measure(half), prober.measure(half + half)
    scaling = located(lambda: prober.peers.first(locate.scaling(prober, half)))
    if scaling is None:
        slack = sweep.rounding.values * abs(once.loss)
        is_sum = abs(twice.loss - 2 * once.loss) <= slack
        scaling = locate.Scaling(abs(twice.loss - once.loss) > slack, is_sum, None)
    if scaling.is_smoothed_ratio:
        return GradientVerdict("batch_coupled", _BATCH_AVERAGES)
    if not scaling.changes_loss:
        return _wrong_backward(sweep, half, parameter)
    growth = np.linalg.norm(twice.sketch) / max(float(np.linalg.norm(once.sketch)), 1e-300)
    facts = {
        "Repeated": f"With each of {len(half)} samples taken twice, the loss goes from "
        f"{once.loss:.4g} to {twice.loss:.4g} and the gradient's norm changes by a factor of "
        f"{growth:.3g}; a mean would stay the same."
    }
    if scaling.is_sum:
        summary = "The loss, or a term of it, is a sum over the batch and grows with its size."
        return GradientVerdict("sum_reduction", summary, site=scaling.site, facts=facts)
    summary = "The scale of the loss depends on the batch size."
    return GradientVerdict("wrong_scale", summary, site=scaling.site, facts=facts, kind="scaled")


def _size_independent(
    sweep: BatchSizeSweep, size: int, parameter: str, is_ordered: bool
) -> GradientVerdict:
    is_mean = _loss_is_exactly_mean(sweep, size)
    if is_mean or is_ordered:
        half = list(range(max(size // 2, min(2, sweep.top // 2))))
        verdict = _wrong_backward(sweep, half, parameter)
        if (is_mean and is_ordered) or verdict.site is not None:
            return verdict
    if is_ordered:
        return _by_position(sweep, size)
    site = located(lambda: locate.loss_site(sweep.prober, size))
    return GradientVerdict(
        "batch_coupled", _BATCH_AVERAGES, site=site, is_weighted=True, has_fixed_weights=True
    )


def _loss_is_exactly_mean(sweep: BatchSizeSweep, size: int) -> bool:
    """Compare in float32, since half precision gives one loss for any weighting at the start."""
    prober = sweep.prober

    def loss(samples: range) -> float:
        if not prober.traits.has_halves:
            return prober.measure(samples).loss
        return prober.loss(samples, STEADY, in_float32(prober.step))

    shares = located(lambda: [loss(part) * len(part) / size for part in sweep.parts(size)])
    if shares is None:
        return False
    return abs(loss(range(size)) - sum(shares)) <= Rounding().values * sum(map(abs, shares))


def _wrong_backward(sweep: BatchSizeSweep, half: list[int], parameter: str) -> GradientVerdict:
    prober = sweep.prober
    site = located(lambda: locate.backward_site(prober, half, parameter, sweep.tolerance))
    summary = "The loss is the mean over the batch, but its gradient is not: backward is wrong."
    return GradientVerdict("wrong_backward", summary, site=prober.peers.first(site))
