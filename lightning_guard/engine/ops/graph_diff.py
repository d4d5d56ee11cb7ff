"""Walk back from a result that is wrong to the ops whose inputs are right."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from lightning_guard.engine.ops.compare_values import Relation
from lightning_guard.engine.ops.graph import Call, Value
from lightning_guard.engine.ops.source_location import Site

T = TypeVar("T")


@dataclass(eq=False)
class Difference:
    """A value that disagrees with its twin in another run.

    Attributes:
        sources: The inputs of its op that disagree too. An origin has none.
        users: The disagreeing values that it goes into.
    """

    value: Value
    twin: Value
    call: Call
    relation: Relation
    sources: list["Difference"] = field(default_factory=list)
    users: list["Difference"] = field(default_factory=list)

    def downstream(self) -> list["Difference"]:
        return reachable([self], lambda difference: difference.users)


def differences(
    result: Value, twin: Value, relate: Callable[[Value, Value], Relation]
) -> list[Difference]:
    """Return the result and the disagreeing values that lead to it, in the order they were made."""
    if result.call is None:
        return []
    root = Difference(result, twin, result.call, Relation.POOLED)
    seen: dict[Value, Difference | None] = {result: root}
    stack = [root]
    while stack:
        current = stack.pop()
        other = current.twin.call
        if other is None or other.key != current.call.key:
            continue  # the runs took different paths here
        for ours, theirs in zip(current.call.inputs, other.inputs, strict=False):
            if ours not in seen:
                seen[ours] = None
                if ours.call and (relation := relate(ours, theirs)) is not Relation.SAME:
                    stack.append(found := Difference(ours, theirs, ours.call, relation))
                    seen[ours] = found
            if source := seen[ours]:
                current.sources.append(source)
                source.users.append(current)
    return _in_order(filter(None, seen.values()))


def reachable(
    starts: Iterable[Difference], neighbours: Callable[[Difference], list[Difference]]
) -> list[Difference]:
    return _in_order(_closure(starts, neighbours))


def origins(found: Iterable[Difference]) -> list[Difference]:
    return [difference for difference in found if not difference.sources]


def blamed_site(origin: Difference) -> Site:
    """Return an origin's site. In a custom `backward`, that of the last op to write its result."""
    call = origin.call
    in_node = (each.call for each in origin.downstream() if each.call.node == call.node)
    is_custom = call.site.backward and not call.site.derivative
    return (is_custom and last_custom_backward(in_node)) or call.site


def ancestors(result: Value, *, with_gradient: bool = False) -> list[Call]:
    """Return in order the ops that a value depends on, or only those that backward reaches."""

    def sources(call: Call) -> list[Call]:
        return [v.call for v in (call.differentiated if with_gradient else call.inputs) if v.call]

    return sorted(_closure(filter(None, [result.call]), sources), key=lambda call: call.index)


def last_custom_backward(calls: Iterable[Call]) -> Site | None:
    """Return the last line of a custom `backward` or a hook among some ops."""
    sites = [call.site for call in calls if call.site.is_custom_backward and not call.is_view]
    return sites[-1] if sites else None


def _closure(starts: Iterable[T], neighbours: Callable[[T], list[T]]) -> set[T]:
    stack = list(starts)
    seen = set(stack)
    while stack:
        new = set(neighbours(stack.pop())) - seen
        seen |= new
        stack += new
    return seen


def _in_order(found: Iterable[Difference]) -> list[Difference]:
    return sorted(found, key=lambda difference: difference.call.index)
