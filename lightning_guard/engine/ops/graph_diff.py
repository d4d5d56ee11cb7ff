"""Walk back from a result that is wrong to the ops whose inputs are right."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from lightning_guard.engine.ops.compare_values import Relation
from lightning_guard.engine.ops.graph import Call, Value
from lightning_guard.engine.ops.source_location import Site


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
    stack = list(starts)
    seen = set(stack)
    while stack:
        new = [other for other in neighbours(stack.pop()) if other not in seen]
        seen.update(new)
        stack += new
    return _in_order(seen)


def origins(found: Iterable[Difference]) -> list[Difference]:
    return [difference for difference in found if not difference.sources]


def blamed_site(origin: Difference) -> Site:
    """Return an origin's site. In a custom `backward`, that of the last op to write its result."""
    call = origin.call
    if call.site.backward and not call.site.derivative:
        in_node = (d.call for d in origin.downstream() if d.call.node == call.node)
        writers = [other for other in in_node if _is_written_by_hand(other)]
        return writers[-1].site if writers else call.site
    return call.site


def ancestors(result: Value, *, with_gradient: bool = False) -> list[Call]:
    """Return in order the ops that a value depends on, or only those that backward reaches."""
    stack, seen = [result], {result}
    while stack:
        if call := stack.pop().call:
            new = [
                v for v in (call.differentiated if with_gradient else call.inputs) if v not in seen
            ]
            seen.update(new)
            stack += new
    return sorted({value.call for value in seen if value.call}, key=lambda call: call.index)


def last_custom_backward(gradient: Value) -> Site | None:
    """Return the last line of a custom `backward` or a hook that a gradient passed through."""
    sites = [call.site for call in ancestors(gradient) if _is_written_by_hand(call)]
    return sites[-1] if sites else None


def _is_written_by_hand(call: Call) -> bool:
    site = call.site
    return site.backward and not site.derivative and site.file is not None and not call.is_view


def _in_order(found: Iterable[Difference]) -> list[Difference]:
    return sorted(found, key=lambda difference: difference.call.index)
