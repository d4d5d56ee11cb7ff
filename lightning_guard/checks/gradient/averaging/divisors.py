"""Read what a loss is divided by. A mean of means is the mean only if the counts are equal."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_guard.checks.gradient.probe.conditions import Conditions, Context
from lightning_guard.checks.gradient.probe.prober import Prober
from lightning_guard.engine.ops.graph import Call, Key, Trace, Value
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.ranks import Ranks

_PASSING_ON = frozenset({"neg", "_to_copy", "clone", "view", "_unsafe_view", "squeeze", "alias"})
_SCALINGS = ("div", "mul", "add", "sub")
_MEAN_REDUCTION = 1
_DEEPEST = 40
_EQUAL_WITHIN = 1e-3


class Factor(NamedTuple):
    """A number that multiplies a term of the loss. For a count, it is the reciprocal.

    Attributes:
        is_from_data: It counts some of the batch's values, such as the tokens that are no padding.
    """

    key: Key
    value: float
    is_count: bool
    is_tensor: bool = False
    is_from_data: bool = False

    @property
    def site(self) -> Site:
        return self.key[0]


Term = tuple[Factor, ...]


class PlainLoss(NamedTuple):
    """The terms of a loss on `size` samples, whose gradient no hook or argument rescales."""

    terms: list[Term]
    size: int


class Uneven(NamedTuple):
    """Where a term of the loss is divided by a count that differs between batches.

    Attributes:
        counts: Those of this rank's batches.
    """

    site: Site
    counts: list[float]
    is_only_term: bool


class _Extremes(NamedTuple):
    """The least and the most that a term's factors have weighed, and last their product."""

    are_counts: list[bool]
    least: list[float]
    most: list[float]

    @classmethod
    def of(cls, term: Term, weight: float) -> "_Extremes":
        values = [factor.value for factor in term]
        weighed = [weight * value for value in (*values, math.prod(values))]
        return cls([factor.is_count for factor in term], weighed, weighed)

    def uneven_factor(self) -> int | None:
        *factors, product = map(_vary, zip(self.least, self.most, strict=True))
        uneven = (n for n, varies in enumerate(factors) if varies and self.are_counts[n])
        return next(uneven, None) if product else None


_ByTerm = dict[tuple[Key, ...], _Extremes]


def loss_terms(prober: Prober, *also: Context) -> list[Term]:
    return terms_and_count(prober, *also)[0]


def terms_and_count(prober: Prober, *also: Context) -> tuple[list[Term], Any]:
    """Run the forward pass on the whole batch. Return each term's factors, and the step's count."""
    trace = Trace(prober.step.module)
    loss, _, count = prober.run(range(prober.size), Conditions(frozen=False), *also, trace)
    # A mean inside a loop over the samples is each sample's own affair.
    looped = {site for site, runs in trace.runs.items() if runs >= max(prober.size, 2)}
    terms = [
        tuple(f for f in term if f.site not in looped) for term in terms_of(trace.value_of(loss))
    ]
    return terms, count


def terms_of(loss: Value) -> list[Term]:
    return _terms(loss, _DEEPEST)


def uneven_counts(
    batches: Sequence[list[Term]], weights: Sequence[float], ranks: Ranks
) -> Uneven | None:
    """Find a term whose elements count differently in the ranks' batches, given their weights."""
    by_keys = [{tuple(f.key for f in term): term for term in terms} for terms in batches]
    # A batch with nothing to count has no such term.
    counted = [each if weight else {} for each, weight in zip(by_keys, weights, strict=True)]
    own = [
        {keys: _Extremes.of(term, weight) for keys, term in each.items()}
        for each, weight in zip(counted, weights, strict=True)
    ]
    for keys, extremes in ranks.reduce(functools.reduce(_widened, own), _widened).items():
        if (index := extremes.uneven_factor()) is not None:
            counts = [1 / each[keys][index].value if keys in each else 0 for each in counted]
            has_others = ranks.any(any(len(each) != 1 for each in by_keys))
            return Uneven(keys[index][0], counts, is_only_term=not has_others)
    return None


def is_averaged(terms: list[Term], batches: int, size: int) -> bool | None:
    """Say whether a step divides its mean loss by the batches that it adds up, if that is plain."""

    def beyond_the_mean(term: Term) -> list[float] | None:
        explicit = [abs(factor.value) for factor in term if factor.site.op in _SCALINGS]
        if len(explicit) < len(term):
            return explicit
        by_size = next((f for f in explicit if not _vary([f * size, 1])), None)
        return (
            None
            if by_size is None
            else explicit[: (n := explicit.index(by_size))] + explicit[n + 1 :]
        )

    scalings = list(map(beyond_the_mean, terms))
    heaviest = max((each for each in scalings if each is not None), key=math.prod, default=None)
    if heaviest is None or None in scalings:
        return None
    if any(not _vary([f * batches, 1]) for f in (*heaviest, math.prod(heaviest))):
        return True
    return False if min(heaviest, default=1) >= 1 else None


def divided_again(real: list[Term], alone: list[Term], by: int) -> Site | None:
    """Return where the loss becomes `by` times smaller than it is when nothing averages it."""

    def weights(terms: list[Term]) -> list[float]:
        return [math.prod(factor.value for factor in term) for term in terms]

    pairs = list(zip(weights(real), weights(alone), strict=False))
    if len(real) != len(alone) or any(_vary([by * ours, theirs]) for ours, theirs in pairs):
        return None
    changed = (factor for term in real for factor in term if all(factor not in t for t in alone))
    return next((factor.site for factor in changed), None)


def _widened(first: _ByTerm, second: _ByTerm) -> _ByTerm:
    both = first | second
    for keys in first.keys() & second.keys():
        ours, theirs = first[keys], second[keys]
        least, most = map(min, ours.least, theirs.least), map(max, ours.most, theirs.most)
        both[keys] = _Extremes(ours.are_counts, list(least), list(most))
    return both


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
        parts = [_terms(v, depth - 1) if v.learned else [] for v in call.inputs]
        if (alpha := call.settings.get("alpha", 1)) != 1:
            parts[-1] = _times(parts[-1], call, alpha, divides=False)
        return [term for part in parts for term in part] or [()]
    if name in ("mul", "div"):
        return _product_terms(call, depth)
    if not is_scalar or (name != "mean" and call.settings.get("reduction") != _MEAN_REDUCTION):
        return [()]
    # The class losses return their total weight as well.
    count = _number(call.outputs[1]) if "nll_loss" in name else call.inputs[0].shape.numel()
    inner: list[Term] = _terms(call.inputs[0], depth - 1) if name == "mean" else [()]
    terms = _times(inner, call, count, divides=True)
    if "nll_loss" in name and count and count != call.inputs[1].shape.numel():
        return [(term[0]._replace(is_from_data=True), *term[1:]) for term in terms]
    return terms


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
    if divides and call.name.startswith("div") and len(call.inputs) > 1:
        factor = factor._replace(is_from_data=call.inputs[1].call is not None)
    return [(factor, *term) for term in terms]


def _number(value: Value) -> float | None:
    return None if value.tensor is None or value.tensor.is_complex() else float(value.tensor.item())
