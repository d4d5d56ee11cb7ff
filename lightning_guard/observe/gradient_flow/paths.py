"""Say from a recorded flow why a parameter got no gradient."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from lightning_guard.checks.update.verdict import Reason
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.observe.gradient_flow.graph import Value
from lightning_guard.observe.gradient_flow.recorder import Flow


class Tie(IntEnum):
    """How a value is tied to the loss. Of several paths, the closest counts."""

    DECLARED = 0
    SWITCHED_OFF = 1
    CUT = 2
    BLOCKED = 3
    """It is in the graph, and only zeros come back."""
    FLOWING = 4


class Fate(NamedTuple):
    """What happens to the gradient on its way from the loss to a value.

    Attributes:
        reason: Is `None` for a block that the data or the code may lift, such as a mask.
        passes_layers: The way to where it ends leads through a layer that trains.
    """

    tie: Tie
    reason: Reason | None = None
    site: Site | None = None
    passes_layers: bool = False


def fates(flow: Flow, ends: Iterable[Value]) -> dict[str, Fate]:
    """Work back from some values. A parameter that does not lead to them is left out."""
    found = dict.fromkeys(ends, Fate(Tie.FLOWING))
    for value in reversed(flow.values):
        if fate := found.get(value):
            for source, is_lost in value.inputs:
                onward = _through(value, source, is_lost, fate)
                if source not in found or onward.tie > found[source].tie:
                    found[source] = onward
    return {name: found[value] for name, value in flow.sources.items() if value in found}


def _through(value: Value, source: Value, is_lost: bool, fate: Fate) -> Fate:
    call = value.call
    assert call is not None
    function = call.function
    if call.is_declared or fate.tie is Tie.DECLARED:
        return Fate(Tie.DECLARED)
    if call.is_switched_off:
        return Fate(Tie.SWITCHED_OFF, site=call.site)
    is_cut = is_lost and not (function and function.has_graph)
    if fate.tie is not Tie.FLOWING:
        return Fate(Tie.SWITCHED_OFF) if is_cut and fate.tie is Tie.BLOCKED else fate
    if is_cut and function:
        return Fate(Tie.CUT, Reason.FUNCTION_WITHOUT_GRAPH, function.site, fate.passes_layers)
    if is_cut:
        how = Reason.REWRAPPED if call.is_wrapping else Reason.CUT
        return Fate(Tie.CUT, how, call.site, fate.passes_layers)
    if source.arrivals is None or any(source.arrivals):
        return fate._replace(passes_layers=fate.passes_layers or call.is_layer)
    if function and not source.arrivals:
        return Fate(Tie.BLOCKED, Reason.CUSTOM_BACKWARD, function.site)
    reason = None
    if source.arrivals and not function and call.is_elementwise:
        reason = None if value.is_term else Reason.FLAT  # a margin that every sample has reached
    elif source.arrivals and call.factors and not any(call.factors):
        reason = Reason.ZERO_FACTORS
    return Fate(Tie.BLOCKED, reason, call.site, fate.passes_layers)
