"""Judge a loss that is written by hand, by rerunning the step with other samples' labels."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lightning_guard.compat.dispatch import tensors_in
from lightning_guard.engine.batches.layout import sample_axes
from lightning_guard.engine.batches.tree import clone_batch, tensor_leaves, with_members
from lightning_guard.engine.ops.function_mode import FunctionCall
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.sandbox import Sandbox
from lightning_guard.engine.step import LossCollector, Step
from lightning_guard.observe.call_listener import CallListener
from lightning_guard.observe.elements import sample
from lightning_guard.observe.losses.calls import is_plain
from lightning_guard.observe.losses.fit import LossPair

_MOST_MEMBERS = 6


class LabelSwap:
    """Reruns of one batch in which some of its tensors are rolled by half the batch."""

    def __init__(self, sandbox: Sandbox, step: Step, batch: Any) -> None:
        self._sandbox, self._step, self._batch = sandbox, step, batch
        self._axes = sample_axes(batch)
        self._members = tensor_leaves(batch)

    def find_labels(self) -> list[str]:
        """Return the places of the tensors that reach the loss, but not the model's layers."""
        if not 1 < len(self._axes) <= _MOST_MEMBERS:
            return []
        if not self._is_safe():
            raise CannotRerun("with other samples' labels, an index could be out of range")
        plain, outputs = self._run_watched({})
        labels, has_input = [], False
        for place in self._axes:
            loss, other_outputs = self._run_watched(self._rolled([place]))
            if not _are_close(outputs, other_outputs):
                has_input = True
            elif not _are_close(loss, plain) and not self._is_weight(place, plain):
                labels.append(place)
        return labels if has_input else []

    def compare(self, labels: list[str]) -> LossPair | None:
        if not self._axes.keys() >= set(labels):
            return None
        own, other = float(self._run({})), float(self._run(self._rolled(labels)))
        rows = self._members[labels[0]].shape[self._axes[labels[0]]]
        checksum = sample(self._members[labels[0]]).float().cumsum(0).nansum()
        return LossPair(own, other, float(checksum), rows) if math.isfinite(own + other) else None

    def _is_safe(self) -> bool:
        """A mask beside other samples' labels may pick a wrong index, which ends a GPU's run."""
        members = [self._members[place] for place in self._axes]
        is_pair = len(members) == 2 and any(x.is_floating_point() or x.ndim == 1 for x in members)
        return is_pair or all(each.is_cpu for each in self._sandbox.module.parameters())

    def _is_weight(self, place: str, plain: Tensor) -> bool:
        """Halving the samples' weights halves a sum, and leaves a weighted mean as it is."""
        if not (member := self._members[place]).is_floating_point():
            return member.dtype == torch.bool and member.ndim > 1  # a mask
        halved = self._run({place: member / 2})
        return _are_close(halved, plain) or _are_close(halved, plain / 2)

    def _rolled(self, places: list[str]) -> dict[str, Tensor]:
        members = {place: (self._members[place], self._axes[place]) for place in places}
        return {p: each.roll(each.shape[axis] // 2, axis) for p, (each, axis) in members.items()}

    def _run_watched(self, changes: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        layers = _LayerOutputs(self._step.module)
        loss = self._run(changes, layers.listening(is_rerun=True))
        return loss, torch.cat([torch.zeros(0), *layers.samples])

    def _run(self, changes: dict[str, Tensor], *modes: Any) -> Tensor:
        batch = with_members(self._batch, changes)
        with self._sandbox.attempt(*modes):
            self._step.run(clone_batch(batch), seen := LossCollector(factor=None))
            return sum((loss.float().sum().cpu() for loss in seen.losses), torch.zeros(()))


class _LayerOutputs(CallListener):
    """Keeps a few elements from the result of each call that is handed a parameter."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__(root)
        self.samples: list[Tensor] = []

    def before(self, call: FunctionCall) -> bool | None:
        given = tensors_in([*call.args, *call.kwargs.values()])
        return any(isinstance(each, nn.Parameter) for each in given) or None

    def after(self, call: FunctionCall, noted: Any, result: Any) -> None:
        self.samples += [
            sample(each).float().cpu() for each in tensors_in([result]) if is_plain(each)
        ]


def _are_close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.allclose(second, 1e-5, 1e-7, equal_nan=True)
