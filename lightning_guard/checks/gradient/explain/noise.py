"""Find randomness that was not held still, and so may itself have made the difference."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch

from lightning_guard.checks.gradient.compare.batch_sizes import Ladder
from lightning_guard.checks.gradient.explain.locate import traced_pair
from lightning_guard.checks.gradient.probe.conditions import NATURAL, STEADY
from lightning_guard.checks.gradient.probe.fixed_randomness import PythonStreams
from lightning_guard.checks.gradient.probe.prober import ProbeFailed
from lightning_guard.engine.ops.compare_values import distance, numbers
from lightning_guard.engine.ops.graph import Key, Trace, Value
from lightning_guard.engine.ops.source_location import Site

_SAME_NOISE = 1e-3
_RANKINGS = ("topk", "sort", "arg", "kthvalue")


def level_python_noise(ladder: Ladder) -> bool:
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


def draws_from_python(ladder: Ladder) -> bool:
    prober, positions = ladder.prober, set()
    streams = PythonStreams(prober.sandbox.generators)

    def note() -> None:
        positions.add(streams.position())

    prober.run(range(ladder.top), NATURAL, _around(note, note))
    return prober.anywhere(len(positions) > 1)


def is_still_noisy(ladder: Ladder) -> bool:
    """Say whether other random numbers give another gradient. A kernel may draw without a tag."""
    prober, samples = ladder.prober, range(2 * ladder.smallest)
    own = [each for each in prober.sandbox.generators if isinstance(each, torch.Generator)]

    def advance() -> None:
        # They draw, although their results are made constant.
        for device in {torch.device("cpu"), prober.device}:
            torch.rand(7, device=device)
        for generator in own:
            torch.rand(7, generator=generator, device=generator.device)
        if prober.traits.python_noise:
            prober.traits.python_noise.advance()

    try:
        other = prober.measure(samples, replace(STEADY, repeat=2), _around(before=advance))
    except ProbeFailed:
        return True
    spread = ladder.rounding.difference(prober.measure(samples).sketch, other.sketch)
    return spread > ladder.repeat_tolerance


def draws_by_sample(ladder: Ladder) -> bool:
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


def draw_that_follows_the_batch(ladder: Ladder) -> Site | None:
    """Return where noise depends on the batch's size, as a pick of rows or a stratified draw does.

    Noise that is held still has the same values at every size. These do not.
    """
    half = max(ladder.smallest, min(2, ladder.top // 2))
    runs = traced_pair(ladder.prober, (range(2 * half), STEADY), (range(half), STEADY))
    ours, theirs = (dict(_noise_in(run.trace)) for run in runs)
    if in_one_only := {site for site, _ in ours} ^ {site for site, _ in theirs}:
        return min(in_one_only, key=str)
    for key, first in ours.items():
        second = theirs.get(key)
        if first is not None and second is not None and distance(first, second) > _SAME_NOISE:
            return key[0]
    return None


def _noise_in(trace: Trace) -> Iterator[tuple[Key, torch.Tensor | None]]:
    """Outline the draws, and what is computed from them and from constants alone."""
    constant: set[Value] = set()
    noise: set[Value] = set()
    for call in trace.calls:
        is_free = all(
            v in constant or v in noise or not (v.shape or v.learned) for v in call.inputs
        )
        is_total = any(v.shape.numel() > w.shape.numel() for v in call.inputs for w in call.outputs)
        if call.draws or (is_free and not noise.isdisjoint(call.inputs)):
            if call.name.startswith(_RANKINGS):  # a constant ranks by position, among so many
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
def _around(
    before: Callable[[], None] = lambda: None, after: Callable[[], None] = lambda: None
) -> Iterator[None]:
    before()
    yield
    after()
