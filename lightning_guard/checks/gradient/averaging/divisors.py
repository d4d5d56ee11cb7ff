"""Read what a loss is divided by. A mean of means is the mean only if the counts are equal."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lightning_guard.checks.gradient import messages
from lightning_guard.checks.gradient.probe.conditions import Conditions, Context
from lightning_guard.checks.gradient.probe.prober import Prober
from lightning_guard.checks.gradient.verdict import Reason, Verdict
from lightning_guard.engine.ops.graph import Call, Key, Trace, Value
from lightning_guard.engine.ops.source_location import Site

_PASSING_ON = frozenset({"neg", "_to_copy", "clone", "view", "_unsafe_view", "squeeze", "alias"})
_MEAN_REDUCTION = 1
_DEEPEST = 40
_EQUAL_WITHIN = 1e-3


class Factor(NamedTuple):
    """A number that multiplies a term of the loss. For a count, it is the reciprocal."""

    key: Key
    value: float
    is_count: bool
    is_tensor: bool = False

    @property
    def site(self) -> Site:
        return self.key[0]


Term = tuple[Factor, ...]


def loss_terms(prober: Prober, *also: Context) -> list[Term]:
    """Run the forward pass on the whole batch, and return the factors of each term."""
    trace = Trace(prober.step.module)
    loss = prober.run(range(prober.size), Conditions(frozen=False), *also, trace).loss
    # A mean inside a loop over the samples is each sample's own affair.
    looped = {site for site, runs in trace.runs.items() if runs >= max(prober.size, 2)}
    terms = terms_of(trace.value_of(loss))
    return [tuple(factor for factor in term if factor.site not in looped) for term in terms]


def terms_of(loss: Value) -> list[Term]:
    return _terms(loss, _DEEPEST)


def uneven_weighting(batches: Sequence[list[Term]], ranks: int) -> Verdict | None:
    """Return an alarm if batches that are averaged were divided by different counts."""
    first, *others = ({tuple(f.key for f in term): term for term in terms} for terms in batches)
    for keys, term in first.items():
        twins = [term, *(other[keys] for other in others if keys in other)]
        if _vary([math.prod(factor.value for factor in twin) for twin in twins]):
            for factors in zip(*twins, strict=True):
                if factors[0].is_count and _vary([factor.value for factor in factors]):
                    return messages.UNEVEN_COUNTS(
                        factors[0].site,
                        counts=[1 / factor.value for factor in factors],
                        accumulates=len(batches) > ranks,
                        has_ranks=ranks > 1,
                    )
    return None


def divided_again(real: list[Term], alone: list[Term], by: int, reason: Reason) -> Verdict | None:
    """Return an alarm if the loss is `by` times smaller than when it is not averaged."""

    def weights(terms: list[Term]) -> list[float]:
        return [math.prod(factor.value for factor in term) for term in terms]

    pairs = list(zip(weights(real), weights(alone), strict=False))
    if len(real) != len(alone) or any(_vary([by * ours, theirs]) for ours, theirs in pairs):
        return None
    changed = (factor for term in real for factor in term if all(factor not in t for t in alone))
    return next((reason(factor.site, count=by) for factor in changed), None)


def _vary(values: Sequence[float]) -> bool:
    return max(values) - min(values) > _EQUAL_WITHIN * max(map(abs, values))


def _terms(value: Value, depth: int) -> list[Term]:
    call = value.call
    if call is None or not call.inputs or not depth:
        return [()]
    name, is_scalar = call.name.rstrip("_"), value.shape.numel() == 1
    if call.name in _PASSING_ON or (name == "sum" and is_scalar):
        return _terms(call.inputs[0], depth - 1)
    if name in ("add", "sub", "rsub", "stack") and all(v.shape.numel() == 1 for v in call.inputs):
        return [term for v in call.inputs if v.learned for term in _terms(v, depth - 1)] or [()]
    if name in ("mul", "div"):
        return _product_terms(call, depth)
    if not is_scalar or (name != "mean" and call.settings.get("reduction") != _MEAN_REDUCTION):
        return [()]
    # The class losses return their total weight as well.
    count = _number(call.outputs[1]) if "nll_loss" in name else call.inputs[0].shape.numel()
    inner: list[Term] = _terms(call.inputs[0], depth - 1) if name == "mean" else [()]
    return _times(inner, call, count, divides=True)


def _product_terms(call: Call, depth: int) -> list[Term]:
    divides = call.name.startswith("div")
    left, *rest = call.inputs
    if not rest:
        return _times(_terms(left, depth - 1), call, call.settings.get("other"), divides=divides)
    right = rest[0]
    if right.learned and not divides:
        left, right = right, left
    if right.learned:
        return [()]
    terms = _terms(left, depth - 1)
    if right.shape.numel() == 1:
        return _times(terms, call, _number(right), divides=divides)
    if divides:
        return terms
    weights = _terms(right, depth - 1)[0]  # as in `mask / mask.sum()`
    return [term + weights for term in terms]


def _times(terms: list[Term], call: Call, number: float | None, *, divides: bool) -> list[Term]:
    if not number or not math.isfinite(number):
        return terms
    factor = Factor(call.key, 1 / number if divides else number, divides, len(call.inputs) > 1)
    return [(factor, *term) for term in terms]


def _number(value: Value) -> float | None:
    return None if value.tensor is None or value.tensor.is_complex() else float(value.tensor.item())
