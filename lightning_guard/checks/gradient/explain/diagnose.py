"""Put a ladder's questions in order: is the gradient repeatable, is it finite, is it the mean."""

import math
from dataclasses import replace

import numpy as np

from lightning_guard.checks.gradient import messages
from lightning_guard.checks.gradient.compare.batch_sizes import Ladder
from lightning_guard.checks.gradient.compare.real_size import RealSize
from lightning_guard.checks.gradient.compare.tolerance import Rounding
from lightning_guard.checks.gradient.explain import locate, noise
from lightning_guard.checks.gradient.explain.classify import explain, located, order_matters
from lightning_guard.checks.gradient.explain.confirm import (
    confirmed,
    differs_again,
    is_written_by_hand,
    noisy_loss_multiplies,
    picks_samples,
)
from lightning_guard.checks.gradient.explain.deliberate import deliberate_coupling
from lightning_guard.checks.gradient.probe.conditions import NATURAL, Survey
from lightning_guard.checks.gradient.probe.prober import Prober
from lightning_guard.checks.gradient.verdict import Topic, Verdict

_LOOSEST_USEFUL_TOLERANCE = 0.5
"""Summing two samples is off by this much, so a looser pass would say nothing."""


def quick_pass(prober: Prober) -> tuple[Ladder, Verdict] | None:
    """Return a pass at the real size, if nothing about it is in doubt."""
    with prober.quickly() as discard:
        ladder = RealSize(prober)
        if ladder.is_sound():
            return ladder, replace(_passing(ladder), table=ladder.table())
        discard()
    return None


def diagnose(ladder: Ladder) -> Verdict:
    """Return the verdict on a batch whose prober has made its survey.

    Raises:
        ProbeFailed: The step does not run on parts of the batch.
    """
    ladder.prober.repeat_survey(range(ladder.top))
    if _is_never_finite(ladder):
        return messages.NEVER_FINITE()
    verdict = _repeatability(ladder) or _after_other_sizes(ladder) or _finiteness(ladder)
    if verdict is not None:
        verdict.table = ladder.table(NATURAL)
        return verdict
    if ladder.top == 1:
        is_zero = not ladder.prober.measure([0], NATURAL).sketch.any()
        single = replace(messages.SINGLE(), is_single=True, has_fixed_weights=True)
        return messages.ZERO() if is_zero else replace(single, table=ladder.table(NATURAL))
    verdict = _mean(ladder)
    is_doubtful = ladder.excused_size or ladder.is_weighted
    if not verdict.is_alarm and is_doubtful and ladder.prober.traits.has_halves:
        # Rounding in half precision can be as large as a fault, which in float32 stands alone.
        sizes = [size for size in ladder.sizes if size <= max(2 * ladder.excused_size, 4)]
        wide = Ladder(ladder.prober.widened(), sizes)
        if (closer := located(lambda: _mean(wide))) and closer.is_alarm:
            verdict, ladder = closer, wide
    verdict.table = ladder.table()
    return verdict


def _repeatability(ladder: Ladder) -> Verdict | None:
    prober = ladder.prober
    size = ladder.survey_spreads()
    if size is None:
        return None
    conditions = ladder.repeated_under
    if not differs_again(ladder, size, conditions):
        return messages.UNCONFIRMED(size=size)
    first, second = (prober.measure(range(size), replace(conditions, repeat=n)) for n in (0, 1))
    differences = ladder.rounding.differences(first.sketch, second.sketch)
    parameter = prober.sketcher.names[int(differences.argmax())]
    same_loss = abs(first.loss - second.loss) <= ladder.rounding.values * abs(first.loss)
    reason = messages.BACKWARD_NOT_REPEATED if same_loss else messages.LOSS_NOT_REPEATED
    site = located(lambda: locate.unrepeatable_site(prober, size, conditions, parameter))
    return reason(site, first=first.loss, second=second.loss).at(size, parameter, differences.max())


def _after_other_sizes(ladder: Ladder) -> Verdict | None:
    """Run the real size again, now that smaller ones have run: a kernel may keep a workspace."""
    prober, size = ladder.prober, ladder.top
    first = prober.measure(range(size), NATURAL)
    for repeat in (6, 7) if len(ladder.sizes) > 1 and first.is_finite else ():
        later = prober.measure(range(size), replace(NATURAL, repeat=repeat), Survey())
        differences = ladder.rounding.differences(first.sketch, later.sketch)
        if differences.max() <= ladder.repeat_tolerance:
            break
        if repeat == 7:
            ladder.spreads[size] = float(differences.max())
            parameter = prober.sketcher.names[int(differences.argmax())]
            return messages.AFTER_OTHER_SIZES().at(size, parameter, differences.max())
        ladder.attempt(range(ladder.sizes[-2]), replace(NATURAL, repeat=repeat))
    return None


def _finiteness(ladder: Ladder) -> Verdict | None:
    prober = ladder.prober
    for size in ladder.sizes:
        probe = ladder.attempt(range(size))
        if probe and not probe.is_finite and (group := _too_many(ladder, range(size))):
            backwards = ladder.attempt(group[::-1])
            if backwards and backwards.is_finite:
                return messages.UNCONFIRMED(size=len(group))
            return _nonfinite(ladder, group)
    if not prober.measure(range(ladder.top), NATURAL).is_finite:
        return messages.NEVER_FINITE()
    return None


def _is_never_finite(ladder: Ladder) -> bool:
    """Say whether the loss is NaN or Inf for single samples too, which no size can explain."""
    probes = (ladder.attempt(s, NATURAL) for s in (range(ladder.top), [0], [ladder.top - 1]))
    return all(probe is not None and not math.isfinite(probe.loss) for probe in probes)


def _too_many(ladder: Ladder, samples: range) -> range | None:
    """Return non-finite samples whose halves are finite, unless particular samples are at fault."""
    halves = samples[: len(samples) // 2], samples[len(samples) // 2 :]
    probes = [ladder.attempt(half) for half in halves if len(samples) > 1]
    if not probes or None in probes:
        return None
    for half, probe in zip(halves, probes, strict=True):
        if probe and not probe.is_finite:
            return _too_many(ladder, half)
    more = ladder.attempt(range(min(2 * len(samples), ladder.top))) if samples[0] else None
    return None if more and more.is_finite else samples


def _nonfinite(ladder: Ladder, samples: range) -> Verdict:
    prober, size = ladder.prober, len(samples)
    probe = prober.measure(samples)
    parameter = prober.sketcher.names[int(np.isfinite(probe.sketch).all(axis=1).argmin())]
    reason = messages.GRADIENT_NOT_FINITE if np.isfinite(probe.loss) else messages.LOSS_NOT_FINITE
    site = located(lambda: locate.nonfinite_site(prober, samples, parameter))
    return reason(site).at(size, parameter)


def _mean(ladder: Ladder) -> Verdict:
    if not ladder.prober.measure(range(ladder.top)).sketch.any():
        return messages.ZERO()
    size = _first_bad_size(ladder)
    if size is not None and noise.level_python_noise(ladder):
        size = _first_bad_size(ladder)
    if size is None:
        return _passing(ladder)
    if noise.is_still_noisy(ladder):
        return messages.NOISY()
    if picks := located(lambda: picks_samples(ladder)):
        if located(lambda: noisy_loss_multiplies(ladder)):  # a sum shows through any noise
            verdict = explain(ladder, size)
            return verdict if verdict.cause == "sum_reduction" else picks
        return picks
    verdict = explain(ladder, size)
    if _may_be_deliberate(ladder, verdict):
        note = located(lambda: ladder.prober.agreed(deliberate_coupling(ladder)))
        verdict = note or verdict
    return confirmed(ladder, verdict) if verdict.is_alarm else verdict


def _may_be_deliberate(ladder: Ladder, verdict: Verdict) -> bool:
    if verdict.cause == "batch_coupled":  # then only a better line is to be had
        return verdict.site is None or ladder.prober.step.updates_itself
    is_about_order = verdict.cause in ("sample_mixing", "wrong_scale", "wrong_backward")
    return (
        is_about_order
        and verdict.reason != messages.PAIRED
        and not is_written_by_hand(verdict.site)
    )


def _first_bad_size(ladder: Ladder) -> int | None:
    ladder.find_smallest()
    size = next((size for size in ladder.split_sizes() if not ladder.is_mean(size)), None)
    if size is None and ladder.is_weighted:
        # Counts belong to samples. Weights that belong to positions are a fault.
        size = ladder.first_weighted_size()
        if not order_matters(ladder, min(max(size, 4), ladder.top)):
            return None
        ladder.forget_weights()
        return size
    if size is not None and ladder.smallest == 1 and ladder.top >= 8:
        ladder.smallest = 2  # perhaps only a batch of one is special, as after `squeeze()`
        if all(ladder.errors(n).max() <= Rounding().gradients for n in ladder.split_sizes()):
            return None
        ladder.smallest = 1
    return size


def _passing(ladder: Ladder) -> Verdict:
    if ladder.tolerance > _LOOSEST_USEFUL_TOLERANCE:
        return messages.TOO_COARSE(tolerance=ladder.tolerance)
    reason = messages.BATCH_NORM if ladder.prober.traits.statistics else messages.VERIFIED
    verdict = reason(sizes=[size for size in ladder.sizes if size >= ladder.smallest])
    traits = ladder.prober.traits
    gaps: dict[Topic, object] = {"noise": traits.draws or traits.python_noise}
    gaps["one_sample"] = ladder.smallest > 1
    verdict.left_out = [topic for topic, applies in gaps.items() if applies]
    return replace(verdict, is_weighted=ladder.is_weighted, has_fixed_weights=True)
