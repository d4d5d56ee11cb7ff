"""Test the loss against what will average it: gradient accumulation, DDP, or both."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_guard.checks.gradient.averaging.divisors import (
    PlainLoss,
    Term,
    Uneven,
    divided_again,
    loss_terms,
    terms_and_count,
    uneven_counts,
)
from lightning_guard.checks.gradient.batch_check import BatchCheck
from lightning_guard.checks.gradient.compare.finite_difference import slope_ratio
from lightning_guard.checks.gradient.compare.projection import Sketch, condensed
from lightning_guard.checks.gradient.probe.conditions import UNFROZEN, Context, Traits
from lightning_guard.checks.gradient.probe.prober import ProbeFailed, Prober
from lightning_guard.checks.gradient.verdict import GradientVerdict
from lightning_guard.compat.autograd import running_node_number
from lightning_guard.engine.batches.tree import clone_batch
from lightning_guard.engine.host import Host
from lightning_guard.engine.ops.mode import OpCall, OpMode
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.refusals import CannotRerun

NOTICEABLE = 0.05
"""A gradient that uneven counts move by less than this share of its norm gets only a note."""
ALIKE = 1.15
"""So do counts within this factor: near an optimum, any change is a large share of the norm."""

_SLOPE_ERROR = 0.3
"""Wide, since a gradient that is divided by the window is off by a factor of 2 at least."""
_MOST_BATCHES = 4
_MOST_WEIGHTED_BATCHES = 8
_MOST_WITH_EQUAL_COUNTS = 32
_MOST_SHOWN = 32


class CountsAcrossBatches:
    """Compares the loss's counts over the first few batches, at one forward pass for each.

    Attributes:
        plain_loss: The terms of a manual step's loss, once its window has a second batch.
        is_cut_short: The window is longer than the batches that were compared.
        slight: The largest unevenness so far, while all are too small for an alarm.
        has_compared: Some update's batches or ranks could be compared.
    """

    def __init__(self, host: Host, passed: GradientVerdict, traits: Traits) -> None:
        self.plain_loss: PlainLoss | None = None
        self.is_cut_short = False
        self.slight: GradientVerdict | None = None
        self.has_compared = False
        self._host = host
        self._traits = replace(traits, statistics={})
        self._window: list[tuple[BatchCheck, list[Term], float]] = []  # with each batch's weight
        self._first_size: int | None = None
        self._batches = 0
        # Counts that differ between samples can be equal for two batches by chance.
        self._batches_left = _MOST_WEIGHTED_BATCHES
        if not (passed.is_weighted or passed.is_single or host.is_manual):
            self._batches_left = min(host.accumulation, _MOST_BATCHES)

    @property
    def is_done(self) -> bool:
        return self._batches_left <= 0

    def add(self, check: BatchCheck, *, is_new: bool) -> GradientVerdict | None:
        """Add a batch, which may open a new optimizer step. All ranks get the same answer."""
        host, ranks, size = self._host, check.ranks, check.split.size
        self._batches_left, self._batches = self._batches_left - 1, self._batches + 1
        is_first, self._first_size = self._first_size is None, self._first_size or size
        if is_new:
            self._window = []
        try:
            # An epoch's short last batch is no fault of the loss.
            if not ranks.any(host.is_last_batch and size < self._first_size):
                with self._prober(check) as prober:
                    terms, count = terms_and_count(prober)
                    if host.is_manual and len(self._window) == 1 and not self.plain_loss:
                        ratio = ranks.first(slope_ratio(prober, range(size)) or 0)
                        is_plain = abs(ratio - 1) < _SLOPE_ERROR
                        self.plain_loss = PlainLoss(terms, size) if is_plain else None
                    if is_first and (twice := _divided_twice(host, prober, terms)):
                        return twice
                kept = replace(check, batch=clone_batch(check.batch))
                self._window.append((kept, terms, _weight_of(host, count, size)))
            if self.is_done and self._may_differ_later(ranks):
                self._batches_left = 1
            # Only now are all the counts in, and the weights still those of the window.
            self.is_cut_short = self.is_done and not host.is_manual and host.is_accumulating
            is_due = self.is_done or host.is_manual or not host.is_accumulating
            has_several = len(self._window) * ranks.world_size > 1
            return self._judge(ranks) if is_due and has_several else None
        except (ProbeFailed, CannotRerun):
            return None

    def _may_differ_later(self, ranks: Ranks) -> bool:
        """Say whether a count is taken from the data, and has been the same so far by chance."""
        if self.slight or self._batches >= _MOST_WITH_EQUAL_COUNTS or ranks.any(not self._window):
            return False
        _, terms, declared = zip(*self._window, strict=True)
        has_one = ranks.any(any(factor.is_from_data for term in terms[-1] for factor in term))
        return has_one and uneven_counts(terms, declared, ranks) is None

    def _judge(self, ranks: Ranks) -> GradientVerdict | None:
        self.has_compared = True
        checks, terms, declared = zip(*self._window, strict=True)
        if (uneven := uneven_counts(terms, declared, ranks)) is None:
            return None
        error, norm = self._error(uneven, declared, ranks)
        weights = [given / n for given, n in zip(declared, uneven.counts, strict=True) if n]
        least = ranks.reduce(min(weights, default=math.inf), min)
        most = ranks.reduce(max(weights, default=-math.inf), max)
        is_slight = error < NOTICEABLE or most <= ALIKE * least
        numbered = [(batch, ranks.rank, count) for batch, count in enumerate(uneven.counts)]
        shown = ranks.reduce(numbered, lambda some, more: sorted(some + more)[:_MOST_SHOWN])
        counts = ", ".join(f"{count:.6g}" for *_, count in shown)
        if more := len(terms) * ranks.world_size - len(shown):
            counts += f" and {more} more"
        averagers = ["gradient accumulation"] * (len(terms) > 1) + ["DDP"] * (ranks.world_size > 1)
        what, hint = "Each batch divides its loss by a count of its own", None
        what += f", and {' with '.join(averagers)} averages those means"
        if self._host.is_exact:
            what = "This line divides by another count than the one that your step returns"
            hint = 'Return `{"loss": loss, "count": n}` with the count that this line divides by.'
        verdict = GradientVerdict(
            "uneven_weighting",
            f"{what}, so the gradient misses that of the combined batch by {error:.1%} of its "
            "norm.",
            hint,
            severity="note" if is_slight else "warning",
            site=uneven.site,
            facts={"Counts": f"{counts} in the batches of one update."},
            evidence={"gradient_error": error},
        )
        size = ranks.world_size * sum(check.split.size for check in checks)
        row = {"size": size, "gradient_norm": norm, "error": error}
        verdict.table = [row | {"spread": None, "tolerance": NOTICEABLE}]
        if is_slight and (self.slight is None or error > self.slight.evidence["gradient_error"]):
            self.slight = verdict
        return None if is_slight else verdict

    def _error(self, uneven: Uneven, declared: Any, ranks: Ranks) -> tuple[float, float]:
        """Return how far the update is from the combined batch's gradient, and that one's norm."""
        pairs = [self._gradients(check, uneven) for check, *_ in self._window]
        wholes, of_term = (np.stack(each) for each in zip(*pairs, strict=True))
        weights = np.array([declared, uneven.counts])
        actual, meant = weights / ranks.mean(weights.sum(axis=1, keepdims=True))
        gap, update = ranks.mean(np.stack([(actual - meant) @ of_term, actual @ wholes]))
        norm = float(np.linalg.norm(update - gap))
        return float(np.nan_to_num(np.linalg.norm(gap) / max(norm, 1e-300))), norm

    def _gradients(self, check: BatchCheck, uneven: Uneven) -> tuple[Sketch, Sketch]:
        """Return this rank's gradient on a batch, and the part that the uneven term gives."""
        with self._prober(check) as prober:
            samples = range(prober.size)
            whole = part = prober.measure_locally(samples, UNFROZEN).sketch
            if not uneven.is_only_term:
                doubling = _Doubling(prober.step.module, uneven.site)
                part = prober.measure_locally(samples, UNFROZEN, doubling).sketch - whole
        return condensed(np.nan_to_num(whole)), condensed(np.nan_to_num(part))

    @contextmanager
    def _prober(self, check: BatchCheck) -> Iterator[Prober]:
        with check.prober(check.settings.max_seconds) as prober:
            prober.split, prober.traits = check.split, self._traits
            yield prober


class _Doubling(OpMode):
    """Doubles the gradient that flows back through the op at one site."""

    def __init__(self, module: Any, site: Site) -> None:
        super().__init__(module)
        self._site = site._replace(backward=True, derivative=True)
        self._nodes: set[int | None] = set()

    def on_op(self, call: OpCall) -> Any:
        if call.site != self._site or running_node_number() in self._nodes:
            return call.run()
        self._nodes.add(running_node_number())
        return call._replace(args=(2 * call.args[0], *call.args[1:])).run()


def _weight_of(host: Host, count: Any, size: int) -> float:
    if not host.is_exact:
        return 1.0
    with suppress(TypeError, ValueError, RuntimeError):  # the real step will refuse it
        return float(count)
    return size


def _divided_twice(host: Host, prober: Prober, terms: list[Term]) -> GradientVerdict | None:
    """Run the step as if nothing averaged it, and see whether it was doing that job itself."""
    if host.is_manual:
        return None
    candidates: list[tuple[Context, int, str]] = []
    if host.accumulation > 1:
        candidates.append((host.without_averaging("batches"), host.accumulation, "Lightning"))
    if prober.ranks.world_size > 1 and not prober.traits.communicates:
        candidates.append((host.without_averaging("ranks"), host.world_size, "DDP"))
    for alone, count, averager in candidates:
        if site := prober.peers.first(divided_again(terms, loss_terms(prober, alone), count)):
            return GradientVerdict(
                "wrong_scale",
                f"The step divides its loss by {count}, and {averager} does so again.",
                "Return the plain mean over the batch; Lightning averages over batches and ranks.",
                site=site,
            )
    return None
