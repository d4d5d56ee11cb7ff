"""Put a ladder's questions in order: is the gradient repeatable, is it finite, is it the mean."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import torch

from lightning_guard.checks.gradient import messages
from lightning_guard.checks.gradient.compare.batch_sizes import Ladder
from lightning_guard.checks.gradient.compare.tolerance import Rounding
from lightning_guard.checks.gradient.explain import locate
from lightning_guard.checks.gradient.explain.classify import explain, located, order_matters
from lightning_guard.checks.gradient.probe.conditions import NATURAL, STEADY
from lightning_guard.checks.gradient.probe.fixed_randomness import PythonStreams
from lightning_guard.checks.gradient.probe.prober import ProbeFailed
from lightning_guard.checks.gradient.verdict import Verdict

_LOOSEST_USEFUL_TOLERANCE = 0.5
"""Summing two samples is off by this much, so a looser pass would say nothing."""


def diagnose(ladder: Ladder) -> Verdict:
    """Return the verdict on a batch whose prober has made its survey.

    Raises:
        ProbeFailed: The step does not run on parts of the batch.
    """
    if _is_never_finite(ladder):
        return messages.NEVER_FINITE()
    verdict = _repeatability(ladder) or _finiteness(ladder)
    if verdict is not None:
        verdict.table = ladder.table(NATURAL)
        return verdict
    verdict = _mean(ladder)
    is_doubtful = ladder.excused_size or ladder.is_weighted
    if not verdict.is_alarm and is_doubtful and ladder.prober.traits.has_halves:
        # Rounding in half precision can be as large as a fault, which in float32 stands alone.
        sizes = [size for size in ladder.sizes if size <= max(2 * ladder.excused_size, 4)]
        closer = located(lambda: _mean(Ladder(ladder.prober.widened(), sizes)))
        verdict = closer if closer and closer.is_alarm else verdict
    verdict.table = ladder.table()
    return verdict


def _repeatability(ladder: Ladder) -> Verdict | None:
    prober = ladder.prober
    size = ladder.survey_spreads()
    if size is None:
        return None
    conditions = ladder.repeated_under
    first, second = (prober.measure(range(size), replace(conditions, repeat=n)) for n in (0, 1))
    differences = ladder.rounding.differences(first.sketch, second.sketch)
    parameter = prober.sketcher.names[int(differences.argmax())]
    same_loss = abs(first.loss - second.loss) <= ladder.rounding.values * abs(first.loss)
    reason = messages.BACKWARD_NOT_REPEATED if same_loss else messages.LOSS_NOT_REPEATED
    site = located(lambda: locate.unrepeatable_site(prober, size, conditions, parameter))
    return reason(site, first=first.loss, second=second.loss).at(size, parameter, differences.max())


def _finiteness(ladder: Ladder) -> Verdict | None:
    prober = ladder.prober
    for size in ladder.sizes:
        probe = ladder.attempt(range(size))
        if probe and not probe.is_finite and (group := _too_many(ladder, range(size))):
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
    if size is not None and _level_python_noise(ladder):
        size = _first_bad_size(ladder)
    if size is None:
        return _passing(ladder)
    if _is_still_noisy(ladder):
        return messages.NOISY()
    verdict = explain(ladder, size)
    if verdict.is_alarm and verdict.cause != "sum_reduction" and _draws_by_sample(ladder):
        return messages.SEQUENCE()
    return verdict


def _draws_by_sample(ladder: Ladder) -> bool:
    """Say whether a gradient depends on how many copies of one sample the step before it had."""
    prober, size = ladder.prober, ladder.smallest
    if prober.sandbox.start is not None:
        return False
    sketches = []
    with suppress(ProbeFailed):
        for count in (max(size, 2), 2 * max(size, 2)):
            state = prober.state_after([0] * count)
            if not prober.anywhere(bool(state)):
                return False
            with prober.starting_from(state):
                sketches.append(prober.measure(range(2 * size)).sketch)
        return ladder.repeat_tolerance < ladder.rounding.difference(*sketches) < math.inf
    return False


def _first_bad_size(ladder: Ladder) -> int | None:
    ladder.find_smallest()
    size = next((size for size in ladder.split_sizes() if not ladder.is_mean(size)), None)
    if size is None and ladder.is_weighted:
        # Counts belong to samples. Weights that belong to positions are a fault.
        size = ladder.first_weighted_size()
        return size if order_matters(ladder, min(max(size, 4), ladder.top)) else None
    if size is not None and ladder.smallest == 1 and ladder.top >= 8:
        ladder.smallest = 2  # perhaps only a batch of one is special, as after `squeeze()`
        if all(ladder.errors(n).max() <= Rounding().gradients for n in ladder.split_sizes()):
            return None
        ladder.smallest = 1
    return size


def _level_python_noise(ladder: Ladder) -> bool:
    """Level noise from NumPy or Python too, if the step draws more of it for more samples."""
    prober = ladder.prober
    streams, positions = PythonStreams(prober.sandbox.generators), set()
    for size in (ladder.smallest, 2 * ladder.smallest):
        prober.run(range(size), STEADY, _around(after=lambda: positions.add(streams.position())))
    if not prober.agreed(len(positions) > 1):
        return False
    prober.traits.python_noise = streams
    prober.forget(lambda conditions: conditions.quiet)
    ladder.restart()
    return True


def _is_still_noisy(ladder: Ladder) -> bool:
    prober, samples = ladder.prober, range(2 * ladder.smallest)
    streams = prober.traits.python_noise
    if streams is None and not prober.traits.draws:
        return False

    def advance() -> None:
        for device in {torch.device("cpu"), prober.device}:
            torch.rand(7, device=device)  # it draws, although its result is made constant
        if streams:
            streams.advance()

    try:
        other = prober.measure(samples, replace(STEADY, repeat=2), _around(before=advance))
    except ProbeFailed:
        return True
    spread = ladder.rounding.difference(prober.measure(samples).sketch, other.sketch)
    return spread > ladder.repeat_tolerance


@contextmanager
def _around(
    before: Callable[[], None] = lambda: None, after: Callable[[], None] = lambda: None
) -> Iterator[None]:
    before()
    yield
    after()


def _passing(ladder: Ladder) -> Verdict:
    if ladder.tolerance > _LOOSEST_USEFUL_TOLERANCE:
        return messages.TOO_COARSE(tolerance=ladder.tolerance)
    reason = messages.BATCH_NORM if ladder.prober.traits.statistics else messages.VERIFIED
    verdict = reason(sizes=[size for size in ladder.sizes if size >= ladder.smallest])
    return replace(verdict, is_weighted=ladder.is_weighted, has_fixed_weights=True)
