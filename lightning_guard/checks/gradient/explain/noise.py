"""Find randomness that was not held still, and so may itself have made the difference."""

import math
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch

from lightning_guard.checks.gradient.compare.batch_sizes import BatchSizeSweep
from lightning_guard.checks.gradient.explain.locate import traced_pair
from lightning_guard.checks.gradient.probe.conditions import NATURAL, STEADY, Conditions
from lightning_guard.checks.gradient.probe.prober import ProbeFailed, Prober
from lightning_guard.checks.gradient.verdict import GradientVerdict, unchecked
from lightning_guard.compat.patching import Method, do_nothing
from lightning_guard.engine.ops.compare_values import distance, numbers
from lightning_guard.engine.ops.graph import Key, Trace, Value
from lightning_guard.engine.ops.source_location import Site

_SAME_NOISE = 1e-3
_RANKINGS = ("topk", "sort", "arg", "kthvalue")


def too_noisy() -> GradientVerdict:
    return unchecked(
        "it is repeatable and finite, but the step draws noise that cannot be held still",
        how="with the noise switched off, or drawn by torch",
    )


def biased_by_noise(sweep: BatchSizeSweep) -> GradientVerdict | None:
    """Return a note if a batch and its parts cannot be given the same random numbers."""
    prober, sizes = sweep.prober, (sweep.smallest, 2 * sweep.smallest)
    # Only torch's draws can be made constant.
    if prober.peers.first(len({_python_streams_after(prober, size, STEADY) for size in sizes}) > 1):
        return too_noisy()
    has_draws = prober.peers.any(prober.traits.draws > 0)
    if not (site := has_draws and prober.peers.first(_draw_that_follows_the_batch(sweep))):
        return None
    return unchecked(
        "it is repeatable and finite, but the step's draws depend on the batch's size, as when "
        "they pick or order samples, and holding them still would bias the result",
        how="with that sampling switched off",
        site=site,
    )


def draws_from_python(sweep: BatchSizeSweep) -> bool:
    prober = sweep.prober
    return prober.peers.any(
        _python_streams(prober) != _python_streams_after(prober, sweep.top, NATURAL)
    )


def is_still_noisy(sweep: BatchSizeSweep) -> bool:
    """Say whether other random numbers give another gradient. A kernel may draw without a tag."""
    prober, samples = sweep.prober, range(2 * sweep.smallest)
    own = [each for each in prober.sandbox.generators if isinstance(each, torch.Generator)]

    def advance() -> None:
        # They draw, although their results are made constant.
        for device in {torch.device("cpu"), prober.device}:
            torch.rand(7, device=device)
        for generator in own:
            torch.rand(7, generator=generator, device=generator.device)

    try:
        other = prober.measure(samples, STEADY, _around(before=advance), repeat=2)
    except ProbeFailed:
        return True
    spread = sweep.rounding.difference(prober.measure(samples).sketch, other.sketch)
    return spread > sweep.repeat_tolerance


def draws_by_sample(sweep: BatchSizeSweep) -> bool:
    """Say whether a gradient depends on how many copies of one sample the step before it had."""
    prober, size = sweep.prober, sweep.smallest
    if prober.sandbox.start is not None:
        return False
    sketches = []
    with suppress(ProbeFailed):
        for count in (max(size, 2), 2 * max(size, 2)):
            state = prober.state_after([0] * count)
            if not prober.peers.any(bool(state)):
                return False
            with prober.starting_from(state):
                sketches.append(prober.measure(range(2 * size)).sketch)
        return sweep.repeat_tolerance < sweep.rounding.difference(*sketches) < math.inf
    return False


def _draw_that_follows_the_batch(sweep: BatchSizeSweep) -> Site | None:
    """Return where noise depends on the batch's size, as a pick of rows or a stratified draw does.

    Noise that is held still has the same values at every size. These do not.
    """
    half = max(sweep.smallest, min(2, sweep.top // 2))
    runs = traced_pair(sweep.prober, (range(2 * half), STEADY), (range(half), STEADY))
    ours, theirs = (dict(_noise_in(run.trace)) for run in runs)
    if in_one_only := {site for site, _ in ours} ^ {site for site, _ in theirs}:
        return min(in_one_only, key=str)
    for key, first in ours.items():
        second = theirs.get(key)
        if first is not None and second is not None and distance(first, second) > _SAME_NOISE:
            return key[0]
    return None


def _python_streams(prober: Prober) -> bytes:
    """Return a value that changes with every draw from Python or NumPy."""
    own = [each for each in prober.sandbox.generators if not isinstance(each, torch.Generator)]
    return pickle.dumps((random.getstate(), np.random.get_state(False), own))


def _python_streams_after(prober: Prober, size: int, conditions: Conditions) -> bytes:
    states: list[bytes] = []
    noting = _around(after=lambda: states.append(_python_streams(prober)))
    prober.run(range(size), conditions, noting)
    return states[0]


def _noise_in(trace: Trace) -> Iterator[tuple[Key, torch.Tensor | None]]:
    """Summarise each random draw, and each value computed from draws and constants alone."""
    constant: set[Value] = set()
    noise: set[Value] = set()
    for call in trace.calls:
        is_free = all(
            v in constant or v in noise or not (v.shape or v.learned) for v in call.inputs
        )
        is_total = any(v.shape.numel() > w.shape.numel() for v in call.inputs for w in call.outputs)
        if call.draws or (is_free and not noise.isdisjoint(call.inputs)):
            if call.name.startswith(_RANKINGS):  # equal values rank by position, so count them
                shape, axis = call.inputs[0].shape, call.settings.get("dim")
                yield call.key, torch.tensor(shape.numel() if axis is None else shape[axis])
            elif call.draws or call.is_view or not is_total:
                noise.update(call.outputs)
                yield from ((call.key, _outline(value)) for value in call.outputs[-1:])
        elif is_free:
            constant.update(call.outputs)


def _outline(value: Value) -> torch.Tensor | None:
    values = numbers(value)
    if values is None or not values.numel():
        return None
    return torch.stack([values.double().min(), values.double().mean(), values.double().max()])


@contextmanager
def _around(before: Method = do_nothing, after: Method = do_nothing) -> Iterator[None]:
    before()
    yield
    after()
