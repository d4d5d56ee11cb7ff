"""Judge a loss that is written by hand, by rerunning the step with other samples' labels."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_guard.compat.dispatch import tensors_in
from lightning_guard.engine.batches.layout import sample_axes
from lightning_guard.engine.batches.tree import tensor_leaves
from lightning_guard.engine.ops.function_mode import FunctionCall
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.observe.call_listener import Around, BatchRerun, CallHook
from lightning_guard.observe.elements import is_plain, sample
from lightning_guard.observe.losses.fit import LossPair

_MOST_MEMBERS = 6


class LabelSwap:
    """Reruns of one batch in which some of its tensors are rolled by half the batch."""

    def __init__(self, rerun: BatchRerun) -> None:
        self._rerun = rerun
        self._axes, self._members = sample_axes(rerun.batch), tensor_leaves(rerun.batch)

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
        own, other = sum(self._rerun.run()), sum(self._rerun.run(changes=self._rolled(labels)))
        rows = self._members[labels[0]].shape[self._axes[labels[0]]]
        checksum = sample(self._members[labels[0]]).float().cumsum(0).nansum()
        return LossPair(own, other, float(checksum), rows) if math.isfinite(own + other) else None

    def _is_safe(self) -> bool:
        """Say whether swapped labels cannot cause a device-side assert, as they may with a mask."""
        members = [self._members[place] for place in self._axes]
        is_pair = len(members) == 2 and any(x.is_floating_point() or x.ndim == 1 for x in members)
        return is_pair or all(each.is_cpu for each in self._rerun.step.module.parameters())

    def _is_weight(self, place: str, plain: float) -> bool:
        """Halving the samples' weights halves a sum, and leaves a weighted mean as it is."""
        if not (member := self._members[place]).is_floating_point():
            return member.dtype == torch.bool and member.ndim > 1  # a mask
        halved = sum(self._rerun.run(changes={place: member / 2}))
        return _are_close(halved, plain) or _are_close(halved, plain / 2)

    def _rolled(self, places: list[str]) -> dict[str, Tensor]:
        members = {place: (self._members[place], self._axes[place]) for place in places}
        return {p: each.roll(each.shape[axis] // 2, axis) for p, (each, axis) in members.items()}

    def _run_watched(self, changes: dict[str, Tensor]) -> tuple[float, list[float]]:
        """Return the loss, and a few elements from each call that is handed a parameter."""
        outputs: list[float] = []

        def sample_layer(call: FunctionCall, _: Any) -> Around:
            given = tensors_in([*call.args, *call.kwargs.values()])
            if any(isinstance(each, nn.Parameter) for each in given):
                result = yield call
                for each in filter(is_plain, tensors_in([result])):
                    outputs.extend(sample(each).float().tolist())

        losses = self._rerun.run(CallHook(self._rerun.step.module, sample_layer), changes=changes)
        return sum(losses), outputs


def _are_close(first: Any, second: Any) -> bool:
    are_alike = np.shape(first) == np.shape(second)
    return are_alike and np.allclose(first, second, 1e-5, 1e-7, equal_nan=True)
