"""Find collectives that shrink the gradient, which passes every test within one rank."""

import math
import operator

from lightning_guard.checks.gradient.averaging.divisors import loss_terms, terms_of
from lightning_guard.checks.gradient.compare.finite_difference import slope_ratio
from lightning_guard.checks.gradient.explain.locate import traced
from lightning_guard.checks.gradient.probe.prober import Prober
from lightning_guard.checks.gradient.verdict import GradientVerdict
from lightning_guard.engine.ops.graph import Value
from lightning_guard.engine.ops.graph_diff import ancestors

_NOTICEABLE = 0.15
"""A smaller share of the predicted change is within the error of a finite difference."""


def shrunk_by_collectives(prober: Prober) -> GradientVerdict | None:
    """Return an alarm on every rank, or on none."""
    if not prober.together:
        return None
    loss = traced(prober, range(prober.size)).loss
    return _lost_in_gather(prober, loss) or _divided_by_all_ranks(prober, loss)


def _lost_in_gather(prober: Prober, loss: Value) -> GradientVerdict | None:
    """Test whether the model's outputs are gathered in a way that no gradient flows back through.

    Rank zero alone moves its weights a little. If the other ranks' losses follow, its gradient must
    account for that.
    """
    ranks, gathers = prober.ranks, (call for call in ancestors(loss) if call.crosses_ranks)
    sites = (call.site for call in gathers if any(value.learned for value in call.inputs))
    if (site := ranks.first(next(sites, None))) is None:
        return None
    factors = (factor.value for term in loss_terms(prober) for factor in term)
    if ranks.first(any(math.isclose(factor, ranks.world_size) for factor in factors)):
        return None  # the usual remedy
    if (ratio := slope_ratio(prober, range(prober.size))) is None:
        return None
    total = ranks.reduce(ratio, operator.add)
    missed, others = total - 1, total - ranks.first(ratio)
    if abs(others) < _NOTICEABLE or abs(missed) < abs(others) / 2:
        return None
    return GradientVerdict(
        "wrong_scale",
        "The loss uses values from other ranks, but no gradient flows back to them, so DDP's "
        "average is not the gradient of the combined batch.",
        "Gather with `self.all_gather(x, sync_grads=True)`; if every rank computes the same loss, "
        "multiplying it by the world size does as well.",
        site=site,
        facts={"Measured": f"The loss changes {total:.3g} times as fast as the gradient says."},
    )


def _divided_by_all_ranks(prober: Prober, loss: Value) -> GradientVerdict | None:
    """Test whether one rank's sum is divided by the count of all ranks."""
    calls, world_size = ancestors(loss), prober.ranks.world_size
    shared = {call.index: call.inputs[-1] for call in calls if call.communicates and call.inputs}
    counts = [float(value.tensor) for value in shared.values() if value.tensor is not None]
    totals = prober.ranks.reduce(counts, lambda some, more: list(map(operator.add, some, more)))
    is_remedied = any(value.learned for value in shared.values()) or any(
        call.name.startswith("mul") and call.settings.get("other") == world_size for call in calls
    )
    sites = [
        term[0].site
        for term in terms_of(loss)
        if len(term) == 1 and term[0].is_count and term[0].is_tensor and not is_remedied
        if any(math.isclose(total * term[0].value, 1, rel_tol=1e-4) for total in totals)
    ]
    # A rank with nothing to count would make a local count look like the total.
    if prober.ranks.any(not (sites and all(counts))):
        return None
    return GradientVerdict(
        "wrong_scale",
        "Each rank divides its own sum by the count of all ranks, and DDP then averages, so the "
        f"gradient is {world_size} times too small.",
        "Multiply the loss by `self.trainer.world_size`, or divide by the ranks' mean count.",
        site=sites[0],
    )
