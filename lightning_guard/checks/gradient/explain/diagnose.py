"""Test in turn whether the gradient is repeatable, finite and the mean of its parts."""

import math
from dataclasses import replace

import numpy as np

from lightning_guard.checks.gradient.compare.batch_sizes import BatchSizeSweep
from lightning_guard.checks.gradient.compare.real_size import RealSize
from lightning_guard.checks.gradient.compare.tolerance import Rounding
from lightning_guard.checks.gradient.explain import locate, noise
from lightning_guard.checks.gradient.explain.classify import explain
from lightning_guard.checks.gradient.explain.confirm import (
    confirmed,
    noisy_loss_multiplies,
    unconfirmed,
)
from lightning_guard.checks.gradient.explain.deliberate import deliberate_coupling
from lightning_guard.checks.gradient.explain.locate import located
from lightning_guard.checks.gradient.probe.conditions import NATURAL, STEADY, Survey
from lightning_guard.checks.gradient.probe.prober import Prober
from lightning_guard.checks.gradient.verdict import GradientVerdict, unchecked

_CLEARED = "The optimizer and the data loader: neither takes part in a probe."
_SINGLE = (
    "The gradient is repeatable and finite. Each batch is one sample, so no larger one was tried."
)
_LOOSEST_USEFUL_TOLERANCE = 0.5
"""Summing two samples is off by this much, so a looser pass would say nothing."""


def never_finite() -> GradientVerdict:
    why = "it is not finite, and the batch size is not the reason"
    return unchecked(why, "AnomalyLocator finds where such a value comes from.", may_retry=True)


def quick_pass(prober: Prober) -> tuple[BatchSizeSweep, GradientVerdict] | None:
    """Return a pass at the real size, if nothing about it is in doubt."""
    # Untraced probes round differently from traced ones, so the whole sweep must not reuse them.
    with prober.sandbox.untraced():
        sweep = RealSize(prober.branch(), [prober.size])
        if sweep.is_sound():
            return sweep, replace(_passing(sweep), table=sweep.table())
    # Only this repeat was made before other sizes could leave their mark on a kernel's workspace.
    if sweep.spreads.get(sweep.top, math.inf) <= sweep.rounding.gradients:
        prober.note_repeatable(range(sweep.top))
    return None


def diagnose(sweep: BatchSizeSweep) -> GradientVerdict:
    """Return the verdict on a batch whose prober has made its survey.

    Raises:
        ProbeFailed: The step does not run on parts of the batch.
    """
    verdict = _repeatability(sweep) or _after_other_sizes(sweep) or _finiteness(sweep)
    if verdict is not None:
        verdict.table = sweep.table(NATURAL)
        return verdict
    if sweep.top == 1:
        is_zero = not sweep.prober.measure([0], NATURAL).sketch.any()
        single = GradientVerdict("verified", _SINGLE, table=sweep.table(NATURAL))
        return _zero() if is_zero else replace(single, is_single=True, has_fixed_weights=True)
    verdict = _mean(sweep)
    is_doubtful = sweep.excused_size or sweep.weights
    if not verdict.is_alarm and is_doubtful and sweep.prober.traits.has_halves:
        # Rounding in half precision can be as large as a fault, which in float32 stands alone.
        sizes = [size for size in sweep.sizes if size <= max(2 * sweep.excused_size, 4)]
        wide = BatchSizeSweep(sweep.prober.widened(), sizes)
        if (closer := located(lambda: _mean(wide))) and closer.is_alarm:
            verdict, sweep = closer, wide
    verdict.table = sweep.table()
    return verdict


def _repeatability(sweep: BatchSizeSweep) -> GradientVerdict | None:
    """Run every size twice, and report the smallest that gives two gradients."""
    prober, tolerance = sweep.prober, sweep.repeat_tolerance
    # Under a mode, as the first run was: some composite ops round differently without one.
    prober.measure(range(sweep.top), NATURAL, Survey(), repeat=1)
    top_spread = sweep.spread(sweep.top, NATURAL)
    conditions = NATURAL if top_spread is None or top_spread > tolerance else STEADY
    for smaller in sweep.sizes[:-1]:
        sweep.spread(smaller, conditions)
    size = min((n for n, spread in sweep.spreads.items() if spread > tolerance), default=None)
    if size is None:
        return None
    first, second = (prober.measure(range(size), conditions, repeat=n) for n in (0, 1))
    further = filter(None, (sweep.attempt(range(size), conditions, repeat=n) for n in (3, 4, 5)))
    if all(sweep.rounding.difference(second.sketch, each.sketch) <= tolerance for each in further):
        return unconfirmed(size)  # only the very first run was unlike the rest
    differences = sweep.rounding.differences(first.sketch, second.sketch)
    parameter = prober.sketcher.names[int(differences.argmax())]
    same_loss = abs(first.loss - second.loss) <= sweep.rounding.values * abs(first.loss)
    loss = f"{first.loss:.6g} in one run and {second.loss:.6g} in the other."
    loss = "The same in both runs, so the fault is in the backward pass." if same_loss else loss
    return GradientVerdict(
        "not_repeatable",
        f"The same batch and seed give different gradients, from batch size {size} on.",
        site=located(lambda: locate.unrepeatable_site(prober, size, conditions, parameter)),
        facts={"Loss": loss, "Cleared": _CLEARED},
    ).at(size, parameter, differences.max())


def _after_other_sizes(sweep: BatchSizeSweep) -> GradientVerdict | None:
    """Run the real size again, now that smaller ones have run: a kernel may keep a workspace."""
    prober, size = sweep.prober, sweep.top
    first = prober.measure(range(size), NATURAL)
    for repeat in (6, 7) if len(sweep.sizes) > 1 and first.is_finite else ():
        later = prober.measure(range(size), NATURAL, Survey(), repeat=repeat)
        differences = sweep.rounding.differences(first.sketch, later.sketch)
        if differences.max() <= sweep.repeat_tolerance:
            break
        if repeat == 7:
            sweep.spreads[size] = float(differences.max())
            parameter = prober.sketcher.names[int(differences.argmax())]
            return GradientVerdict(
                "not_repeatable",
                f"At batch size {size}, the same batch and seed give another gradient once smaller "
                "batches have run, as they now have.",
                "Clear a kernel's workspace before each use; if it is a library's, upgrade it. A "
                "short last batch or validation has the same effect as this check.",
                facts={"Cleared": _CLEARED},
            ).at(size, parameter, differences.max())
        sweep.attempt(range(sweep.sizes[-2]), NATURAL, repeat=repeat)
    return None


def _finiteness(sweep: BatchSizeSweep) -> GradientVerdict | None:
    prober = sweep.prober
    for size in sweep.sizes:
        probe = sweep.attempt(range(size))
        if probe and not probe.is_finite and (group := _too_many(sweep, range(size))):
            backwards = sweep.attempt(group[::-1])
            if backwards and backwards.is_finite:
                return unconfirmed(len(group))
            return _nonfinite(sweep, group)
    if not prober.measure(range(sweep.top), NATURAL).is_finite:
        return never_finite()
    return None


def _too_many(sweep: BatchSizeSweep, samples: range) -> range | None:
    """Return non-finite samples whose halves are finite, unless particular samples are at fault."""
    halves = samples[: len(samples) // 2], samples[len(samples) // 2 :]
    probes = [sweep.attempt(half) for half in halves if len(samples) > 1]
    if not probes or None in probes:
        return None
    for half, probe in zip(halves, probes, strict=True):
        if probe and not probe.is_finite:
            return _too_many(sweep, half)
    more = sweep.attempt(range(min(2 * len(samples), sweep.top))) if samples[0] else None
    return None if more and more.is_finite else samples


def _nonfinite(sweep: BatchSizeSweep, samples: range) -> GradientVerdict:
    prober, size = sweep.prober, len(samples)
    probe = prober.measure(samples)
    parameter = prober.sketcher.names[int(np.isfinite(probe.sketch).all(axis=1).argmin())]
    return GradientVerdict(
        "nonfinite",
        f"The {'gradient' if np.isfinite(probe.loss) else 'loss'} is not finite at batch size "
        f"{size}, although it is for each half of those samples.",
        site=located(lambda: locate.nonfinite_site(prober, samples, parameter)),
        facts={"Cleared": "The optimizer and the data: smaller batches of these samples work."},
    ).at(size, parameter)


def _zero() -> GradientVerdict:
    return unchecked("it is zero", "Check that the loss uses the model.", may_retry=True)


def _mean(sweep: BatchSizeSweep) -> GradientVerdict:
    if not sweep.prober.measure(range(sweep.top)).sketch.any():
        return _zero()
    if (size := _first_bad_size(sweep)) is None:
        return _passing(sweep)
    if noise.is_still_noisy(sweep):
        return noise.too_noisy()
    if bias := located(lambda: noise.biased_by_noise(sweep)):
        if located(lambda: noisy_loss_multiplies(sweep)):  # a sum shows through any noise
            verdict = explain(sweep, size)
            return verdict if verdict.cause == "sum_reduction" else bias
        return bias
    verdict = explain(sweep, size)
    if _may_be_deliberate(sweep, verdict):
        note = located(lambda: sweep.prober.peers.first(deliberate_coupling(sweep)))
        verdict = note or verdict
    return confirmed(sweep, verdict) if verdict.is_alarm else verdict


def _may_be_deliberate(sweep: BatchSizeSweep, verdict: GradientVerdict) -> bool:
    if verdict.cause == "batch_coupled":  # then only a better line is to be had
        return verdict.site is None or sweep.prober.step.updates_itself
    is_about_order = verdict.cause in ("sample_mixing", "wrong_scale", "wrong_backward")
    return is_about_order and verdict.kind != "paired" and not verdict.is_in_custom_backward


def _first_bad_size(sweep: BatchSizeSweep) -> int | None:
    sweep.find_smallest()
    size = next((size for size in sweep.split_sizes() if not sweep.is_mean(size)), None)
    if size is None and sweep.weights:
        size = min(sweep.weights)
        if not sweep.order_matters(min(max(size, 4), sweep.top)):
            return None
        sweep.weights = {}  # they belong to positions, so the table must not excuse errors by them
        return size
    if size is not None and sweep.smallest == 1 and sweep.top >= 8:
        sweep.smallest = 2  # perhaps only a batch of one is special, as after `squeeze()`
        if all(sweep.errors(n).max() <= Rounding().gradients for n in sweep.split_sizes()):
            return None
        sweep.smallest = 1
    return size


def _passing(sweep: BatchSizeSweep) -> GradientVerdict:
    if sweep.tolerance > _LOOSEST_USEFUL_TOLERANCE:
        why = f"it is repeatable and finite, but rounding alone moves it by {sweep.tolerance:.0%}"
        return unchecked(why, how="on the model in float32 or float64")
    traits, sizes = sweep.prober.traits, [size for size in sweep.sizes if size >= sweep.smallest]
    mean = "a count-weighted mean" if sweep.weights else "the mean"
    span = f"sizes {sizes[0]} to {sizes[-1]}" if sizes[1:] else f"size {sizes[0]}"
    claim = f"gradient is repeatable, finite and {mean} of its parts at batch {span}."
    verdict = GradientVerdict("verified", f"The {claim}")
    if traits.statistics:
        summary = f"BatchNorm couples the samples by design; apart from that, the {claim}"
        verdict = GradientVerdict("batch_coupled", summary, is_routine=True)
    verdict.left_out += ["dropout and other noise, which were switched off"] * bool(traits.draws)
    verdict.left_out += ["a batch of one sample"] * (sweep.smallest > 1)
    return replace(verdict, is_weighted=bool(sweep.weights), has_fixed_weights=True)
