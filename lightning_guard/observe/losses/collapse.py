"""Find where in a step the differences between samples vanish."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_guard.engine.batches.layout import sample_axes
from lightning_guard.engine.batches.tree import clone_batch, tensor_leaves
from lightning_guard.engine.ops.function_mode import FunctionCall
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.rerun.sandbox import Sandbox
from lightning_guard.engine.step import LossCollector, Step
from lightning_guard.observe.call_listener import CallListener
from lightning_guard.observe.losses.calls import is_plain

_SAME, _SQUASHED = 1e-3, 0.01


class Collapse(NamedTuple):
    """Why all samples may get the same prediction.

    Attributes:
        constant_input: The place of the batch's largest tensor, if all samples are equal in it.
        site: The last call whose input differs between the samples, and whose result does not.
    """

    constant_input: str | None
    site: Site | None


def find_collapse(sandbox: Sandbox, step: Step, batch: Any) -> Collapse:
    members, axes = tensor_leaves(batch), sample_axes(batch)
    if not axes:
        return Collapse(None, None)
    place = max(axes, key=lambda each: members[each].numel())
    inputs = members[place].movedim(axes[place], 0)
    if len(inputs) > 1 and bool((inputs == inputs[0]).all()):
        return Collapse(place, None)
    spreads = _Spreads(step.module, len(inputs))
    with sandbox.attempt(spreads.listening(is_rerun=True)):
        step.run(clone_batch(batch), LossCollector(factor=None))
    return Collapse(None, spreads.collapsed_at)


def spread_of(rows: Tensor) -> float:
    """Return how much the rows of a tensor differ, over the size of its values."""
    values = rows.detach().reshape(len(rows), -1)[:, :4096].float()
    return float(values.std(0).norm() / values.square().mean(0).sqrt().norm().clamp(min=1e-30))


class _Spreads(CallListener):
    def __init__(self, root: nn.Module, samples: int) -> None:
        super().__init__(root)
        self.collapsed_at: Site | None = None
        self._samples = samples

    def before(self, call: FunctionCall) -> float | None:
        return self._spread(call.args[0]) if call.args and not call.is_attribute else None

    def after(self, call: FunctionCall, noted: float, result: Any) -> None:
        spread = self._spread(result)
        if spread is not None and spread < min(_SAME, _SQUASHED * noted):
            self.collapsed_at = self.site(call.name)

    def _spread(self, value: Any) -> float | None:
        is_batched = is_plain(value) and value.requires_grad and value.ndim > 1
        return spread_of(value) if is_batched and len(value) == self._samples > 1 else None
