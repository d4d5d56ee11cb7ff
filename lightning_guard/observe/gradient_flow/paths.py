"""Say from a recorded flow why a parameter got no gradient."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

from lightning_guard.engine.ops.source_location import Site
from lightning_guard.observe.gradient_flow.graph import FlowValue
from lightning_guard.observe.gradient_flow.recorder import FlowRecorder


class Connection(IntEnum):
    """How a value is connected to the loss. Of several paths, the closest counts."""

    DECLARED = 0
    SWITCHED_OFF = 1
    CUT = 2
    BLOCKED = 3
    """It is in the graph, and only zeros come back."""
    FLOWING = 4


class GradientPath(NamedTuple):
    """What happens to the gradient on its way from the loss to a value.

    Attributes:
        reason: Why it stops. There is none for what the data may lift, such as a mask.
        passes_layers: Before it stops, it passes a layer that trains.
    """

    connection: Connection
    reason: str | None = None
    site: Site | None = None
    passes_layers: bool = False


def paths_to(flow: FlowRecorder, ends: Iterable[FlowValue]) -> dict[str, GradientPath]:
    """Work back from some values. A parameter that does not lead to them is left out."""
    found = dict.fromkeys(ends, GradientPath(Connection.FLOWING))
    for value in reversed(flow.values):
        if path := found.get(value):
            for source, is_lost in value.inputs:
                onward = _through(value, source, is_lost, path)
                if source not in found or onward.connection > found[source].connection:
                    found[source] = onward
    return {name: found[value] for name, value in flow.sources.items() if value in found}


def by_line(paths: Mapping[str, GradientPath], undeclared: Container[str]) -> list[list[str]]:
    """Group the parameters whose gradients stop at one line, unless they are frozen on purpose."""
    groups = defaultdict(list)
    for name, path in paths.items():
        # A frozen teacher feeds the loss directly. A part that feeds trained layers is a backbone.
        if name in undeclared or path.passes_layers:
            groups[path.reason, path.site and (path.site.file, path.site.line)].append(name)
    return list(groups.values())


def _through(
    value: FlowValue, source: FlowValue, is_lost: bool, path: GradientPath
) -> GradientPath:
    call = value.call
    assert call is not None
    function = call.function
    if call.is_declared or path.connection is Connection.DECLARED:
        return GradientPath(Connection.DECLARED)
    if call.is_switched_off:
        return GradientPath(Connection.SWITCHED_OFF, site=call.site)
    is_cut = is_lost and not (function and function.has_graph)
    if is_cut and path.connection is Connection.BLOCKED:
        return GradientPath(Connection.SWITCHED_OFF)
    if path.connection is not Connection.FLOWING:
        return path
    if is_cut:
        how = "rewrapped" if call.is_wrapping else "cut"
        why, site = ("function_without_graph", function.site) if function else (how, call.site)
        return GradientPath(Connection.CUT, why, site, path.passes_layers)
    if source.arrivals is None or any(source.arrivals):
        return path._replace(passes_layers=path.passes_layers or call.is_layer)
    if function and not source.arrivals:
        return GradientPath(Connection.BLOCKED, "custom_backward", function.site)
    reason = None
    if source.arrivals and not function and call.is_elementwise:
        reason = None if value.is_term else "flat"  # a margin that every sample has reached
    elif source.arrivals and call.factors and not any(call.factors):
        reason = "zero_factors"
    return GradientPath(Connection.BLOCKED, reason, call.site, path.passes_layers)
