"""Find the line behind each kind of failure, by tracing probes and comparing them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

from lightning_guard.checks.gradient.compare.tolerance import Rounding
from lightning_guard.checks.gradient.probe.conditions import ON_CPU, STEADY, UNFROZEN, Conditions
from lightning_guard.checks.gradient.probe.observer import copy_of
from lightning_guard.checks.gradient.probe.prober import ProbeFailed, Prober, Samples
from lightning_guard.engine.ops.compare_values import Comparison, Relation, distance, numbers
from lightning_guard.engine.ops.float32 import in_float32
from lightning_guard.engine.ops.graph import Trace, Value
from lightning_guard.engine.ops.graph_diff import (
    Difference,
    ancestors,
    blamed_site,
    differences,
    last_custom_backward,
    origins,
    reachable,
)
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.ops.thinning import Thinning
from lightning_guard.engine.refusals import OverBudget
from lightning_guard.engine.tensors.finite import is_finite

T = TypeVar("T")

_ADDING = frozenset({"add", "add_", "sub", "sub_", "rsub", "stack", "cat"})


class Traced(NamedTuple):
    """One traced probe, with the values that a walk starts from."""

    trace: Trace
    loss: Value
    gradient: Value | None
    rounding: Rounding


def located(search: Callable[[], T]) -> T | None:
    """Return what a traced search finds. A trace that fails costs the line, not the finding."""
    try:
        return search()
    except (ProbeFailed, OverBudget):
        return None


def traced(
    prober: Prober,
    samples: Samples,
    conditions: Conditions = STEADY,
    *,
    parameter: str | None = None,
    widened: bool = False,
    **options: Any,
) -> Traced:
    """Trace the forward pass, and the backward pass too if a parameter's gradient is wanted.

    Args:
        options: Those of `Trace`, which by default keeps only scalars.
    """
    trace = Trace(prober.step.module, **options)
    widened = widened and prober.traits.has_halves
    precision = in_float32(prober.step) if widened else nullcontext()
    scale, keep = 1 if parameter else None, copy_of(parameter or "")
    try:
        outcome = prober.run(samples, conditions, precision, trace, scale=scale, keep=keep)
    except ProbeFailed:
        if widened:  # some kernels exist in half precision only
            return traced(prober, samples, conditions, parameter=parameter, **options)
        raise
    gradient = outcome.gradients.get(parameter or "")
    value = None if gradient is None else trace.value_of(gradient)
    rounding = Rounding.of(trace.dtypes, prober.device)
    return Traced(trace, trace.value_of(outcome.loss), value, rounding)


def traced_pair(
    prober: Prober, *runs: tuple[Samples, Conditions], **options: Any
) -> tuple[Traced, Traced]:
    """Trace two runs with values that can be compared: all of them, or else a part of each."""
    first, second = (traced(prober, *run, keep="all", **options) for run in runs)
    is_complete = first.trace.is_complete and second.trace.is_complete
    if not prober.peers.any(not is_complete):
        return first, second
    shapes = first.trace.shapes, second.trace.shapes
    del first, second
    return (
        traced(prober, *runs[0], keep=Thinning(*shapes), **options),
        traced(prober, *runs[1], keep=Thinning(*shapes[::-1]), **options),
    )


def unrepeatable_site(
    prober: Prober, size: int, conditions: Conditions, parameter: str
) -> Site | None:
    run = range(size), conditions
    first, second = traced_pair(prober, run, run, parameter=parameter)
    return _first_difference(first, second, Comparison(size, size, first.rounding.values))


def nonfinite_site(prober: Prober, samples: Samples, parameter: str) -> Site | None:
    def finiteness(value: Value, twin: Value) -> Relation:
        return Relation.POOLED if value.measurement is False else Relation.SAME

    run = traced(prober, samples, parameter=parameter, measure=is_finite)
    return _first_difference(run, run, finiteness)


def loss_site(prober: Prober, size: int) -> Site | None:
    call = traced(prober, range(size)).loss.call
    return call.site if call else None


class Scaling(NamedTuple):
    """What taking each sample twice does to the loss, and where."""

    changes_loss: bool
    is_sum: bool
    site: Site | None
    is_smoothed_ratio: bool = False


def scaling(prober: Prober, part: Sequence[int]) -> Scaling:
    twice, once = traced_pair(prober, ([*part, *part], STEADY), (part, STEADY), widened=True)
    tolerance = twice.rounding.values
    compare = Comparison(2 * len(part), len(part), tolerance)
    found = differences(twice.loss, once.loss, compare)
    # A term can be too small to show in the loss, and still be all that some parameter gets.
    has_wrong_term = len(found) > 1 and found[-1].call.name in _ADDING
    if not found or (compare(twice.loss, once.loss) is Relation.SAME and not has_wrong_term):
        return Scaling(False, False, None)

    def is_doubled(difference: Difference) -> bool:
        ours, theirs = numbers(difference.value), numbers(difference.twin)
        if ours is None or theirs is None or ours.shape != theirs.shape:
            return False
        return distance(ours, 2 * theirs) <= tolerance

    starts = _beyond_ratios(found)
    if not starts:
        return Scaling(True, False, None, is_smoothed_ratio=True)
    start = next((d for d in starts if d.value.learned), starts[0])
    path = start.downstream()
    # Adding another term hides the factor; after that, only a number that differs shows.
    added = next((n for n, d in enumerate(path) if n and d.call.name in _ADDING), len(path))
    rescaling = [d for d in path[:added] if not is_doubled(d)]
    rescaling += filter(_has_other_settings, path[added:])
    return Scaling(True, not rescaling, (rescaling or path)[0].call.site)


def _beyond_ratios(found: list[Difference]) -> list[Difference]:
    """Return the origins that reach the loss other than through a ratio of two sums.

    Such a ratio, as in a Dice loss, would not change at all but for its smoothing constant.
    """

    def is_ratio(difference: Difference) -> bool:
        call, differing = difference.call, [source.value for source in difference.sources]
        if not (call.name.startswith("div") and len(call.inputs) == 2):
            return False
        dividend, divisor = call.inputs
        return divisor in differing and (divisor.learned or dividend in differing)

    direct = reachable(found[-1:], lambda each: [] if is_ratio(each) else each.sources)
    return origins(direct) or list(filter(_has_other_settings, direct))


def _has_other_settings(difference: Difference) -> bool:
    twin = difference.twin.call
    return twin is not None and twin.settings != difference.call.settings


def backward_site(
    prober: Prober, part: Sequence[int], parameter: str, tolerance: float
) -> Site | None:
    """Return where the backward pass goes wrong when samples are repeated."""
    runs = ([*part, *part], STEADY), (part, STEADY)
    twice, once = traced_pair(prober, *runs, parameter=parameter, widened=True)
    if twice.gradient is None or once.gradient is None:
        return None
    tolerance = tolerance if twice.rounding == prober.traits.rounding else twice.rounding.gradients
    halves = [Comparison(2 * len(part), len(part), tolerance, end, 0.5) for end in (False, True)]

    def compare(ours: Value, theirs: Value) -> Relation:
        relations = (half(ours, theirs) for half in halves)
        return next((found for found in relations if found is not Relation.SAME), Relation.SAME)

    if compare(twice.gradient, once.gradient) is Relation.SAME:
        return last_custom_backward(ancestors(twice.gradient))
    return _earliest(differences(twice.gradient, once.gradient, compare))


def device_site(prober: Prober, size: int, parameter: str) -> Site | None:
    """Return the first op that gives another result on the CPU.

    Back ends split one call into different ops, so this goes by time and not along the graph.
    """
    runs = (range(size), UNFROZEN), (range(size), ON_CPU)
    ours, theirs = traced_pair(prober, *runs, parameter=parameter)
    twins = {call.key: call for call in theirs.trace.calls}
    compare = Comparison(size, size, 10 * ours.rounding.gradients)
    for call in ancestors(ours.gradient or ours.loss):
        twin = twins.get(call.key)
        if twin and twin.name == call.name and not call.is_view and "empty" not in call.name:
            for value, other in zip(call.outputs, twin.outputs, strict=False):
                if value.is_float and compare(value, other) is Relation.POOLED:
                    return call.site
    return None


def _first_difference(
    first: Traced, second: Traced, relate: Callable[[Value, Value], Relation]
) -> Site | None:
    """Return where two runs part on the way to the loss, or else on the way to the gradient."""
    for ours, theirs in ((first.loss, second.loss), (first.gradient, second.gradient)):
        if ours and theirs and relate(ours, theirs) is not Relation.SAME:
            return _earliest(differences(ours, theirs, relate))
    return None


def _earliest(found: list[Difference]) -> Site | None:
    return blamed_site(found[0]) if found else None
