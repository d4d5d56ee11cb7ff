"""Find the samples behind a fault, by replacing suspects with an innocent one and rerunning.

The batch keeps its shape, so random draws, collectives and kernels stay as they were.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_guard.engine.batches.layout import Layout, layouts
from lightning_guard.engine.batches.ragged import has_cross_references
from lightning_guard.engine.batches.tree import tensor_leaves
from lightning_guard.engine.tensors.finite import is_inexact

MOST_EXPERIMENTS = 22
OUTLIER_FACTOR = 20


class _OutOfExperiments(Exception):
    pass


def sample_layout(batch: Any, loader_size: int | None) -> Layout | None:
    """Return how the batch holds its samples, if they can be told apart and exchanged."""
    layout = next(iter(layouts(batch, loader_size)), None)
    return None if layout is None or has_cross_references(batch, layout) else layout


class SampleSearch:
    """A bounded number of experiments, in which `is_faulty` reruns the step on a batch.

    Attributes:
        is_guess: No experiment has confirmed the samples that `find` has returned.
    """

    def __init__(self, batch: Any, layout: Layout, is_faulty: Callable[[Any], bool]) -> None:
        self._batch = batch
        self._layout = layout
        self._is_faulty = is_faulty
        self._everyone = list(range(layout.size))
        self.is_guess = False
        self._guilty: list[int] = []
        self._results: dict[tuple[int, ...], bool] = {}

    def find(self, bad: Sequence[Tensor] = (), hints: Sequence[list[int]] = ()) -> list[int] | None:
        """Return the culprits, or `None` when the fault belongs to no particular samples.

        Args:
            bad: By axis, the indices that went bad first, which suggest suspects.
            hints: Other groups of suspects.
        """
        size, everyone = self._layout.size, self._everyone
        if size == 1:
            return [0]
        exact = _distinct(_where(indices) for indices in bad if len(indices) == size)
        placed = [*hints, *exact, *_along_folded_axes(bad, size)]
        with suppress(_OutOfExperiments):
            for guess in _distinct([*placed, *self._outliers()]):
                if guess != everyone and not self._fails(self._replacing(guess)):
                    if guess in placed:
                        return guess
                    self._narrow(guess, donor=next(s for s in everyone if s not in guess))
                    return self._guilty
            for donor in (0, size - 1):
                if not self._fails([donor] * size):
                    self._narrow([sample for sample in everyone if sample != donor], donor)
                    break
        if self._guilty:
            return self._guilty
        # A fault that follows a random draw stays in its place, whichever sample stands there.
        self.is_guess = True
        return next((guess for guess in exact if guess != everyone), None)

    def without(self, suspects: Sequence[int]) -> Any:
        """Return the batch with the suspects replaced by other samples."""
        return self._layout.select(self._batch, self._replacing(suspects))

    def _replacing(self, suspects: Sequence[int]) -> list[int]:
        innocent = sorted(set(self._everyone) - set(suspects))
        stand_ins = {suspect: innocent[n % len(innocent)] for n, suspect in enumerate(suspects)}
        return [stand_ins.get(sample, sample) for sample in self._everyone]

    def _fails(self, samples: list[int]) -> bool:
        key = tuple(samples)
        if key not in self._results:
            if len(self._results) == MOST_EXPERIMENTS:
                raise _OutOfExperiments
            try:
                self._results[key] = self._is_faulty(self._layout.select(self._batch, samples))
            except (RuntimeError, IndexError, ValueError, AssertionError) as error:
                raise _OutOfExperiments from error  # this batch does not survive rearranging
        return self._results[key]

    def _narrow(self, suspects: list[int], donor: int) -> None:
        """Find the guilty in a group that is known to fail when all other samples are the donor."""

        def fails_alone(group: list[int]) -> bool:
            kept = set(group)
            return self._fails([s if s in kept else donor for s in self._everyone])

        if len(suspects) == 1:
            self._guilty += suspects
            return
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        if is_in_first := fails_alone(first):
            self._narrow(first, donor)
        if not is_in_first or fails_alone(second):
            self._narrow(second, donor)

    def _outliers(self) -> Iterator[list[int]]:
        for leaf in tensor_leaves(self._batch).values():
            if is_inexact(leaf) and leaf.layout == torch.strided and leaf.numel():
                axis = self._layout.axis_within(self._batch, leaf)
                if axis is not None:
                    sizes = leaf.detach().abs().float().nan_to_num(0).movedim(axis, 0)
                    peaks = sizes.reshape(self._layout.size, -1).amax(1).cpu()
                    yield _where(peaks > OUTLIER_FACTOR * peaks.median())


def _along_folded_axes(bad: Sequence[Tensor], size: int) -> Iterator[list[int]]:
    """Read a first axis such as batch * time, in either order."""
    if bad and len(rows := bad[0]) > size and len(rows) % size == 0:
        yield _where(rows.view(size, -1).any(1))
        yield _where(rows.view(-1, size).any(0))


def _where(flags: Tensor) -> list[int]:
    return flags.nonzero().flatten().tolist()


def _distinct(guesses: Any) -> list[list[int]]:
    """Return the non-empty guesses, the most specific first."""
    return sorted(map(list, dict.fromkeys(map(tuple, filter(None, guesses)))), key=len)
