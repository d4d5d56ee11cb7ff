"""One update, measured without a sync."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.compat.grad_scaler import is_unscaled, unscales_in_step
from lightning_guard.compat.tensors import stored_values
from lightning_guard.engine.host import Host
from lightning_guard.engine.readback import QueuedCopy
from lightning_guard.observe.elements import (
    ELEMENTS,
    Numbers,
    PendingCopy,
    gradients_of,
    is_trainable,
    request_norms,
    sample,
    touched_places,
)

GroupKey = tuple[int, torch.dtype]
_ZEROS = np.zeros(ELEMENTS)


class ParameterGroup(NamedTuple):
    """The parameters of one dtype in one of an optimizer's groups.

    Attributes:
        rows: Its parameters' places in an `UpdateSample`.
        base_rate: What a scheduler takes as the full rate.
        is_adaptive: Its updates are of about the rate's size, whatever the gradient's.
    """

    rows: list[int]
    rate: Any
    base_rate: Any
    is_adaptive: bool


class UpdateSample:
    """What one update did. Each array has a row for each trainable parameter of the optimizer.

    It is made before the update, closed after it, and read a step later. The gradients are given
    without a GradScaler's scale.

    Args:
        after_backward: The gradients' norms before any hook of the user's saw them.

    Attributes:
        update: How many the optimizer had made before.
        before, after, gradients: 64 elements of each parameter, whatever its size.
        norms: Of the whole gradients; 0 where there is none.
        with_gradient: The parameters whose `grad` is not `None`.
        sparse_rows: Those with a sparse gradient, whose sampled elements differ from time to time.
        shrinkage: The gradient's norm after backward, over its norm now. Only under a GradScaler.
    """

    def __init__(
        self,
        host: Host,
        optimizer: Optimizer,
        named: Mapping[str, Tensor],
        update: int,
        after_backward: PendingCopy | None,
    ) -> None:
        self.update, self.epoch, self.progress = update, host.epoch, host.progress
        self.parameters, self.groups = _members(optimizer, named)
        gradients = gradients_of(self.parameters)
        self.with_gradient = set(gradients)
        self._norms, self._after_backward = request_norms(host, gradients), after_backward
        self._places = {
            name: touched_places(self.parameters[name], gradient)
            for name, gradient in gradients.items()
            if gradient.layout is not torch.strided
        }
        self.sparse_rows = [row for row, name in enumerate(self.names) if name in self._places]
        self._rows = self._weights("before", self.parameters)
        self._rows |= {("gradient", n): self._sample_of(n, each) for n, each in gradients.items()}
        self._scale, self._carries_scale = None, False
        if (scaler := host.scaler) is not None and scaler.is_enabled():
            self._scale = QueuedCopy(scaler.scale(torch.ones((), device=host.device)))
            self._carries_scale = unscales_in_step(optimizer) and not is_unscaled(scaler, optimizer)

    @property
    def names(self) -> list[str]:
        return list(self.parameters)

    @property
    def norm(self) -> float:
        return math.hypot(*self.norms)

    def gradient_size(self, rows: list[int]) -> float:
        """Return the root mean square of the sampled elements that have a gradient."""
        elements = self.gradients[rows]
        return float(np.linalg.norm(elements)) / math.sqrt(np.count_nonzero(elements) or 1)

    def close(self, host: Host) -> None:
        rows, self._rows = self._rows | self._weights("after", self.with_gradient), {}
        self._elements = PendingCopy(host, rows)

    def read(self) -> None:
        """Fill in the arrays and the rates, which waits for the device if they have not arrived."""
        elements, norms, names = self._elements.read(), self._norms.read(), self.names
        self.scale = float(self._scale.on_cpu()) if self._scale else None
        divisor = self.scale if self.scale and self._carries_scale else 1
        self.before = _matrix([elements["before", name] for name in names])
        self.after = _matrix([elements.get(("after", n), elements["before", n]) for n in names])
        self.gradients = _matrix([elements.get(("gradient", n), _ZEROS) for n in names]) / divisor
        self.norms = np.array([norms.get(name, 0.0) for name in names]) / divisor
        self.shrinkage = 1.0
        if self.scale and self._after_backward and self.norm:
            earlier = self._after_backward.read()
            scaled_norm = math.hypot(*(earlier.get(name, 0.0) for name in names))
            self.shrinkage = scaled_norm / self.scale / self.norm
        self.groups = {
            key: group._replace(rate=_number(group.rate), base_rate=_number(group.base_rate))
            for key, group in self.groups.items()
        }
        del self._elements, self._norms, self._places

    def _weights(self, when: str, names: Iterable[str]) -> dict[tuple[str, str], Tensor]:
        return {(when, n): sample(self.parameters[n], self._places.get(n)) for n in names}

    def _sample_of(self, name: str, gradient: Tensor) -> Tensor:
        if name not in self._places:
            return sample(gradient)
        values = sample(stored_values(gradient))
        return values * 0 if self._places[name] is None else values


def _members(
    optimizer: Optimizer, named: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[GroupKey, ParameterGroup]]:
    names = {id(parameter): name for name, parameter in named.items()}
    members: dict[str, Tensor] = {}
    groups: dict[GroupKey, ParameterGroup] = {}
    for index, group in enumerate(optimizer.param_groups):
        rate = group.get("lr")
        rate = rate.clone() if isinstance(rate, Tensor) else rate  # schedulers fill it in place
        is_adaptive = "eps" in group or "betas" in group
        for parameter in filter(is_trainable, group["params"]):
            if (name := names[id(parameter)]) not in members:
                empty = ParameterGroup([], rate, group.get("initial_lr"), is_adaptive)
                groups.setdefault((index, parameter.dtype), empty).rows.append(len(members))
                members[name] = parameter
    return members, groups


def _matrix(rows: list[Numbers]) -> Numbers:
    return np.array(rows).reshape(-1, ELEMENTS)  # there may be no rows


def _number(rate: Any) -> float | None:
    return float(rate) if isinstance(rate, (int, float, np.number, Tensor)) else None
