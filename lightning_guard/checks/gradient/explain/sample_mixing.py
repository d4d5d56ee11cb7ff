"""Find where one sample's values come to depend on another's, and whether that looks intended."""

import math
from typing import Literal, NamedTuple

from lightning_guard.checks.gradient.explain.deliberate import selects
from lightning_guard.checks.gradient.explain.locate import Traced, traced, traced_pair
from lightning_guard.checks.gradient.probe.conditions import STEADY
from lightning_guard.checks.gradient.probe.prober import Prober
from lightning_guard.engine.ops.compare_values import Comparison, Relation, distance, numbers
from lightning_guard.engine.ops.graph import Key, Value
from lightning_guard.engine.ops.graph_diff import (
    Difference,
    ancestors,
    differences,
    origins,
    reachable,
)
from lightning_guard.engine.ops.source_location import Site

_SIMILARITIES = ("mm", "dist", "linear")
_REORDERINGS = frozenset({"roll", "flip"})


class Coupling(NamedTuple):
    """An op that ties samples together.

    Attributes:
        kind: It pairs every sample with every other, or mixes values that come from the batch or
            the model, or mixes values that the step has made up, such as noise.
        rolls: The op, input and axis for each operand of a broadcast that may be accidental.
    """

    site: Site
    is_intended: bool
    kind: Literal["paired", "mixed", "made_up"] = "mixed"
    rolls: tuple[tuple[Key, int, int], ...] = ()


def find_coupling(prober: Prober, whole: int, part: int, *, order_matters: bool) -> Coupling | None:
    """Return the first accidental coupling, or else the first intended one.

    Args:
        order_matters: The loss changes with the samples' order, so moving them is coupling too.
    """
    couplings: list[Coupling] = []
    # The first samples are unaffected by a recurrence over the batch.
    for samples in (range(part), range(whole - part, whole)):
        if not couplings:
            runs = (range(whole), STEADY), (samples, STEADY)
            run, other = traced_pair(prober, *runs, widened=True)
            compare = Comparison(whole, part, run.rounding.values, at_end=samples[0] > 0)
            couplings = prober.peers.first(_couplings(run, other, compare, order_matters))
    for coupling in couplings:
        if not coupling.is_intended or _ignores_pairing(prober, whole, run, coupling):
            return coupling._replace(is_intended=False)
    return couplings[0] if couplings else None


def _couplings(
    run: Traced, other: Traced, compare: Comparison, order_matters: bool
) -> list[Coupling]:
    def is_evidence(difference: Difference) -> bool:
        site = difference.call.site
        if run.trace.runs[site] != other.trace.runs[site]:
            return False  # in a loop over the samples, where ops of the two runs do not pair up
        return (
            difference.relation is Relation.PAIRWISE
            or (difference.relation is Relation.MIXED and difference.value.is_float)
            or (difference.relation in (Relation.MOVED, Relation.MIXED) and order_matters)
        )

    found = differences(run.loss, other.loss, compare)
    starts = origins(reachable(filter(is_evidence, found), lambda difference: difference.sources))
    if order_matters and not starts:
        starts = [start for start in origins(found) if _pairs_unlike_orders(start, compare)]
    reordered = [start for start in starts if start.call.name in _REORDERINGS]
    is_mixup = len({_base(start.call.inputs[0]) for start in reordered}) > 1
    compares_pairs = any(start.relation is Relation.PAIRWISE for start in starts)
    couplings, with_gradient = [], set(ancestors(run.loss, with_gradient=True))
    for start in starts:
        call, value, site = start.call, start.value, start.call.site
        in_loss = not any(map(_is_layer, start.downstream()[1:]))
        if call.keeps_statistics or "batch_norm" in call.name or (start in reordered and is_mixup):
            couplings.append(Coupling(site, is_intended=True))
        elif start.relation is Relation.PAIRWISE:
            rolls = _suspect_operands(start, compare)
            couplings.append(Coupling(site, in_loss or not call.inputs, "paired", rolls))
        elif start in reordered:  # the next sample as a negative
            is_negative = in_loss and value.learned and _is_also_used_in_place(start, run)
            couplings.append(Coupling(site, is_intended=is_negative))
        elif not order_matters and (selects(call) or call not in with_gradient):
            # Statistics of the batch that serve as constants: baselines, weights or targets.
            couplings.append(Coupling(site, is_intended=True))
        elif value.learned or not (compares_pairs and in_loss):  # else a mask of the pairs
            couplings.append(Coupling(site, False, "mixed" if _is_of_data(value) else "made_up"))
    # An index such as `arange(len(x))` is a poorer answer than an op on the data.
    on_data = {start.call.site for start in starts if start.call.inputs}
    return sorted(couplings, key=lambda coupling: coupling.site not in on_data)


def _pairs_unlike_orders(start: Difference, compare: Comparison) -> bool:
    """Say whether a reduction's inputs list the samples differently, as by time and by sample."""
    twins = start.twin.call.inputs if start.twin.call else []
    axes = set(filter(None, map(compare.merged_axis, start.call.inputs, twins)))
    return len(axes) > len({length for length, _ in axes})


def _is_of_data(value: Value) -> bool:
    calls = (call for call in ancestors(value) if not (call.draws or call.name == "lift_fresh"))
    return value.learned or any(v.call is None and v.shape for c in calls for v in c.inputs)


def _is_layer(difference: Difference) -> bool:
    """Say whether weights are applied to each sample here. A loss has no layers after it."""
    has_weights = any(value.static and len(value.shape) > 1 for value in difference.call.inputs)
    return has_weights and difference.relation is not Relation.PAIRWISE


def _is_also_used_in_place(start: Difference, run: Traced) -> bool:
    source = start.call.inputs[0]
    return any(source in call.inputs for call in run.trace.calls if call is not start.call)


def _suspect_operands(start: Difference, compare: Comparison) -> tuple[tuple[Key, int, int], ...]:
    call, twin = start.call, start.twin.call
    if twin is None or not start.value.is_float:
        return ()
    compares_features = start.value.shape.numel() > compare.whole**2 and len(call.inputs) > 1
    if (
        any(part in call.name for part in _SIMILARITIES)
        or len(set(map(_base, call.inputs))) < len(call.inputs)
        or (compares_features and all(value.learned for value in call.inputs))
    ):
        return ()
    axes = map(compare.sample_axes, call.inputs, twin.inputs)
    return tuple((call.key, place, found[0]) for place, found in enumerate(axes) if found)


def _ignores_pairing(prober: Prober, whole: int, run: Traced, coupling: Coupling) -> bool:
    """Say whether the loss is blind to which entries of a broadcast belong to the same sample."""
    for roll in coupling.rolls:
        rolled = traced(prober, range(whole), widened=True, roll=roll)
        before, after = numbers(run.loss), numbers(rolled.loss)
        change = math.inf if before is None or after is None else distance(before, after)
        if prober.peers.first(change <= run.rounding.values / 4):
            return True
    return False


def _base(value: Value) -> Value:
    while value.call is not None and value.call.is_view:
        value = value.call.inputs[0]
    return value
