"""Test the loss against what will average it: gradient accumulation, DDP, or both."""

from collections.abc import Iterator
from dataclasses import replace

from lightning.pytorch import Trainer

from lightning_guard.checks.gradient.averaging.divisors import (
    Term,
    divided_again,
    loss_terms,
    uneven_weighting,
)
from lightning_guard.checks.gradient.batch_check import Examination
from lightning_guard.checks.gradient.probe.conditions import Context, Traits
from lightning_guard.checks.gradient.probe.prober import ProbeFailed, Prober
from lightning_guard.checks.gradient.probe.relocation import as_only_process
from lightning_guard.checks.gradient.verdict import Verdict
from lightning_guard.compat.patching import replaced
from lightning_guard.engine.refusals import CannotRerun

_MOST_BATCHES = 4
_MOST_WEIGHTED_BATCHES = 8


class Averaging:
    """Compares the loss's counts over the first few batches, at one forward pass for each."""

    def __init__(self, trainer: Trainer, passed: Verdict, traits: Traits) -> None:
        self._traits = replace(traits, statistics={})
        self._window: list[list[Term]] = []
        self._first_size: int | None = None
        # Counts that differ between samples can be equal for two batches by chance.
        self._batches_left = _MOST_WEIGHTED_BATCHES
        if not passed.is_weighted:
            self._batches_left = min(trainer.accumulate_grad_batches, _MOST_BATCHES)

    @property
    def is_done(self) -> bool:
        return self._batches_left <= 0

    def look(self, trainer: Trainer, examination: Examination, *, is_new: bool) -> Verdict | None:
        """Add a batch, which may open a new optimizer step. All ranks get the same answer."""
        self._batches_left -= 1
        ranks, size, is_first = examination.ranks, examination.size(), self._first_size is None
        self._first_size = self._first_size or size
        if is_new:
            self._window = []
        if ranks.any(trainer.is_last_batch and size < self._first_size):
            return None  # an epoch's short last batch is no fault of the loss
        try:
            with examination.prober(examination.settings.max_seconds) as prober:
                prober.size, prober.traits = size, self._traits
                terms = loss_terms(prober)
                verdict = next(_divided_twice(trainer, prober, terms), None) if is_first else None
        except (ProbeFailed, CannotRerun):
            return None
        self._window += ranks.gather(terms)
        averagers = ["gradient accumulation"] * (len(self._window) > ranks.world_size)
        averagers += ["DDP"] * (ranks.world_size > 1)
        return verdict or uneven_weighting(self._window, " with ".join(averagers))


def _divided_twice(trainer: Trainer, prober: Prober, terms: list[Term]) -> Iterator[Verdict]:
    """Run the step as if nothing averaged it, and see whether it was doing that job itself."""
    if not prober.step.module.automatic_optimization:
        return
    candidates: list[tuple[Context, int, str]] = []
    if (batches := trainer.accumulate_grad_batches) > 1:
        candidates.append((replaced(trainer, "accumulate_grad_batches", 1), batches, "Lightning"))
    if prober.ranks.world_size > 1 and not prober.traits.collectives:
        candidates.append((as_only_process(trainer), prober.ranks.world_size, "DDP"))
    for alone, count, averager in candidates:
        verdict = divided_again(terms, loss_terms(prober, alone), count, averager)
        if verdict := prober.agreed(verdict):
            yield verdict
