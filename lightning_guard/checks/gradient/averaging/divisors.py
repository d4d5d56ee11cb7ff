"""Read what a loss is divided by. A mean of means is the mean only if the counts are equal."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_guard.checks.gradient.probe.conditions import UNFROZEN, Context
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


_Ranges = dict[tuple[tuple[Key, bool], ...], list[tuple[float, float]]]
"""For each term, the least and the most that each of its factors has been, and then their product.

A term is known by its factors' ops, and by whether each factor is a count.
"""


def loss_terms(prober: Prober, *also: Context) -> list[Term]:
    return terms_and_count(prober, *also)[0]


def terms_and_count(prober: Prober, *also: Context) -> tuple[list[Term], Any]:
    """Run the forward pass on the whole batch. Return each term's factors, and the step's count."""
    trace = Trace(prober.step.module)
    loss, _, count = prober.run(range(prober.size), UNFROZEN, *also, trace)
    # A mean inside a loop over the samples does not average over the batch.
    looped = {site for site, runs in trace.runs.items() if runs >= max(prober.size, 2)}
    terms = terms_of(trace.value_of(loss))
    return [tuple(f for f in term if f.site not in looped) for term in terms], count


def uneven_counts(
    batches: Sequence[list[Term]], weights: Sequence[float], ranks: Ranks
) -> Uneven | None:
    """Find a term whose elements count differently in the ranks' batches, given their weights."""
    by_keys = [{tuple((f.key, f.is_count) for f in t): t for t in terms} for terms in batches]
    # A batch with nothing to count has no such term.
    counted = [each if weight else {} for each, weight in zip(by_keys, weights, strict=True)]
    own: _Ranges = {}
    for terms, weight in zip(counted, weights, strict=True):
        for keys, term in terms.items():
            values = [*(factor.value for factor in term), _weight(term)]
            own = _widened(own, {keys: [(weight * value, weight * value) for value in values]})
    for keys, (*factors, product) in ranks.reduce(own, _widened).items():
        for index, ((site, _), is_count) in enumerate(keys):
            if is_count and _vary(factors[index]) and _vary(product):
                counts = [1 / each[keys][index].value if keys in each else 0 for each in counted]
                has_others = ranks.any(any(len(each) != 1 for each in by_keys))
                return Uneven(site, counts, is_only_term=not has_others)
    return None


def is_averaged(terms: list[Term], batches: int, size: int) -> bool | None:
    """Say whether a step divides its mean loss by the batches that it adds up, if that is plain."""

    def beyond_the_mean(term: Term) -> list[float] | None:
        explicit = [abs(factor.value) for factor in term if factor.site.op in _SCALINGS]
        if len(explicit) < len(term):
            return explicit
        if (by_size := next((f for f in explicit if not _vary([f * size, 1])), None)) is None:
            return None
        explicit.remove(by_size)
        return explicit

    scalings = list(map(beyond_the_mean, terms))
    heaviest = max((each for each in scalings if each is not None), key=math.prod, default=None)
    if heaviest is None or None in scalings:
        return None
    if any(not _vary([f * batches, 1]) for f in (*heaviest, math.prod(heaviest))):
        return True
    return False if min(heaviest, default=1) >= 1 else None


def divided_again(real: list[Term], alone: list[Term], by: int) -> Site | None:
    """Return where the loss becomes `by` times smaller than it is when nothing averages it."""
    pairs = zip(map(_weight, real), map(_weight, alone), strict=False)
    if len(real) != len(alone) or any(_vary([by * ours, theirs]) for ours, theirs in pairs):
        return None
    changed = (factor for term in real for factor in term if all(factor not in t for t in alone))
    return next((factor.site for factor in changed), None)


def _weight(term: Term) -> float:
    return math.prod(factor.value for factor in term)


def _widened(first: _Ranges, second: _Ranges) -> _Ranges:
    both = first | second
    for keys in first.keys() & second.keys():
        pairs = zip(first[keys], second[keys], strict=True)
        both[keys] = [(min(ours + theirs), max(ours + theirs)) for ours, theirs in pairs]
    return both


def _vary(values: Sequence[float]) -> bool:
    return max(values) - min(values) > _EQUAL_WITHIN * max(map(abs, values))


def terms_of(value: Value, depth: int = _DEEPEST) -> list[Term]:
    """Read a loss as a sum of terms, and return the numbers that multiply each."""
    call = value.call
    if call is None or not call.inputs or not depth:
        return [()]
    name, is_scalar = call.name.rstrip("_"), value.shape.numel() == 1
    if call.name in _PASSING_ON or (name == "sum" and is_scalar):
        return terms_of(call.inputs[0], depth - 1)
    if name in ("add", "sub", "rsub", "stack") and all(v.shape.numel() == 1 for v in call.inputs):
        parts = [terms_of(v, depth - 1) if v.learned else [] for v in call.inputs]
        if (alpha := call.settings.get("alpha", 1)) != 1:
            parts[-1] = _times(parts[-1], call, alpha, divides=False)
        return [term for part in parts for term in part] or [()]
    if name in ("mul", "div"):
        return _product_terms(call, depth)
    if not is_scalar or (name != "mean" and call.settings.get("reduction") != _MEAN_REDUCTION):
        return [()]
    # The class losses return their total weight as well.
    count = _number(call.outputs[1]) if "nll_loss" in name else call.inputs[0].shape.numel()
    inner: list[Term] = terms_of(call.inputs[0], depth - 1) if name == "mean" else [()]
    terms = _times(inner, call, count, divides=True)
    if "nll_loss" in name and count and count != call.inputs[1].shape.numel():
        return [(term[0]._replace(is_from_data=True), *term[1:]) for term in terms]
    return terms


def _product_terms(call: Call, depth: int) -> list[Term]:
    divides = call.name.startswith("div")
    left, *rest = call.inputs
    if not rest:
        return _times(terms_of(left, depth - 1), call, call.settings.get("other"), divides=divides)
    right = rest[0]
    if right.learned and not divides:
        left, right = right, left
    if right.learned:
        return [()]
    terms = terms_of(left, depth - 1)
    if right.shape.numel() == 1:
        return _times(terms, call, _number(right), divides=divides)
    if divides:
        return terms
    weights = terms_of(right, depth - 1)[0]  # as in `mask / mask.sum()`
    return [term + weights for term in terms]


def _times(terms: list[Term], call: Call, number: float | None, *, divides: bool) -> list[Term]:
    if not number or not math.isfinite(number):
        return terms
    is_tensor = len(call.inputs) > 1
    is_from_data = is_tensor and call.name.startswith("div") and call.inputs[1].call is not None
    factor = Factor(call.key, 1 / number if divides else number, divides, is_tensor, is_from_data)
    return [(factor, *term) for term in terms]


def _number(value: Value) -> float | None:
    return None if value.tensor is None or value.tensor.is_complex() else float(value.tensor.item())
