"""Find where in a step the differences between samples vanish."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from lightning_guard.engine.batches.layout import sample_axes
from lightning_guard.engine.batches.tree import tensor_leaves
from lightning_guard.engine.ops.function_mode import FunctionCall
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.observe.call_listener import Around, BatchRerun, CallHook
from lightning_guard.observe.elements import is_plain

_SAME, _SQUASHED = 1e-3, 0.01


class Collapse(NamedTuple):
    """Why all samples may get the same prediction.

    Attributes:
        constant_input: The place of the batch's largest tensor, if all samples are equal in it.
        site: The last call whose input differs between the samples, and whose result does not.
    """

    constant_input: str | None
    site: Site | None


def find_collapse(rerun: BatchRerun) -> Collapse:
    members, axes = tensor_leaves(rerun.batch), sample_axes(rerun.batch)
    if not axes:
        return Collapse(None, None)
    place = max(axes, key=lambda each: members[each].numel())
    inputs = members[place].movedim(axes[place], 0)
    if len(inputs) > 1 and bool((inputs == inputs[0]).all()):
        return Collapse(place, None)
    sites: list[Site] = []

    def is_batched(value: Any) -> bool:
        is_activation = is_plain(value) and value.requires_grad and value.ndim > 1
        return is_activation and len(value) == len(inputs) > 1

    def compare_spreads(call: FunctionCall, site: Callable[[str], Site]) -> Around:
        if call.args and not call.is_attribute and is_batched(call.args[0]):
            before = spread_of(call.args[0])
            result = yield call
            if is_batched(result) and spread_of(result) < min(_SAME, _SQUASHED * before):
                sites.append(site(call.name))

    rerun.run(CallHook(rerun.step.module, compare_spreads))
    return Collapse(None, sites[-1] if sites else None)


def spread_of(rows: Tensor) -> float:
    """Return how much the rows of a tensor differ, over the size of its values."""
    values = rows.detach().reshape(len(rows), -1)[:, :4096].float()
    return float(values.std(0).norm() / values.square().mean(0).sqrt().norm().clamp(min=1e-30))
