"""Test the loss against what will average it: gradient accumulation, DDP, or both."""

from collections.abc import Iterator
from dataclasses import replace

from lightning_guard.checks.gradient import messages
from lightning_guard.checks.gradient.averaging.divisors import (
    Term,
    divided_again,
    loss_terms,
    uneven_weighting,
)
from lightning_guard.checks.gradient.batch_check import BatchCheck
from lightning_guard.checks.gradient.probe.conditions import Context, Traits
from lightning_guard.checks.gradient.probe.prober import ProbeFailed, Prober
from lightning_guard.checks.gradient.verdict import Reason, Verdict
from lightning_guard.engine.host import Host
from lightning_guard.engine.refusals import CannotRerun

_MOST_BATCHES = 4
_MOST_WEIGHTED_BATCHES = 8


class CountsAcrossBatches:
    """Compares the loss's counts over the first few batches, at one forward pass for each."""

    def __init__(self, host: Host, passed: Verdict, traits: Traits) -> None:
        self._host = host
        self._traits = replace(traits, statistics={})
        self._window: list[list[Term]] = []
        self._first_size: int | None = None
        # Counts that differ between samples can be equal for two batches by chance.
        self._batches_left = _MOST_WEIGHTED_BATCHES
        if not passed.is_weighted:
            self._batches_left = min(host.accumulation, _MOST_BATCHES)

    @property
    def is_done(self) -> bool:
        return self._batches_left <= 0

    def look(self, check: BatchCheck, *, is_new: bool) -> Verdict | None:
        """Add a batch, which may open a new optimizer step. All ranks get the same answer."""
        self._batches_left -= 1
        ranks, size, is_first = check.ranks, check.size(), self._first_size is None
        self._first_size = self._first_size or size
        if is_new:
            self._window = []
        if ranks.any(self._host.is_last_batch and size < self._first_size):
            return None  # an epoch's short last batch is no fault of the loss
        try:
            with check.prober(check.settings.max_seconds) as prober:
                prober.size, prober.traits = size, self._traits
                terms = loss_terms(prober)
                verdict = (
                    next(_divided_twice(self._host, prober, terms), None) if is_first else None
                )
        except (ProbeFailed, CannotRerun):
            return None
        self._window += ranks.gather(terms)
        return verdict or uneven_weighting(self._window, ranks.world_size)


def _divided_twice(host: Host, prober: Prober, terms: list[Term]) -> Iterator[Verdict]:
    """Run the step as if nothing averaged it, and see whether it was doing that job itself."""
    if prober.step.updates_itself:
        return
    candidates: list[tuple[Context, int, Reason]] = []
    if (batches := host.accumulation) > 1:
        candidates.append((host.without_accumulation(), batches, messages.DIVIDED_BY_ACCUMULATION))
    if prober.ranks.world_size > 1 and not prober.traits.collectives:
        candidates.append((host.as_only_rank(), host.world_size, messages.DIVIDED_BY_RANKS))
    for alone, count, reason in candidates:
        verdict = divided_again(terms, loss_terms(prober, alone), count, reason)
        if verdict := prober.agreed(verdict):
            yield verdict
