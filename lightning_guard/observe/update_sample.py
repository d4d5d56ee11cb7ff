"""One update, measured without a sync."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.compat.grad_scaler import is_unscaled, unscales_in_step
from lightning_guard.compat.tensors import stored_values
from lightning_guard.engine.host import Host
from lightning_guard.observe.elements import (
    ELEMENTS,
    Numbers,
    PendingNorms,
    arrived,
    gradients_of,
    is_trainable,
    request,
    sample,
    touched_places,
)

GroupKey = tuple[int, torch.dtype]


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


@dataclass
class UpdateSample:
    """What one update did. Each array has a row for each trainable parameter of the optimizer.

    The gradients are given without a GradScaler's scale.

    Attributes:
        update: How many the optimizer had made before.
        before, after, gradients: 64 elements of each parameter, whatever its size.
        norms: Of the whole gradients; 0 where there is none.
        with_gradient: The parameters whose `grad` is not `None`.
        sparse_rows: Those with a sparse gradient, whose sampled elements differ from time to time.
        shrinkage: The gradient's norm after backward, over its norm now. Only under a GradScaler.
    """

    update: int
    epoch: int
    progress: float | None
    parameters: dict[str, Tensor]
    groups: dict[GroupKey, ParameterGroup]
    before: Numbers
    after: Numbers
    gradients: Numbers
    norms: Numbers
    with_gradient: set[str]
    sparse_rows: list[int]
    scale: float | None
    shrinkage: float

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


class PendingSample:
    """An `UpdateSample` that is begun before an update, closed after it, and read a step later.

    Args:
        after_backward: The gradients' norms before any hook of the user's saw them.
    """

    def __init__(
        self,
        host: Host,
        optimizer: Optimizer,
        named: Mapping[str, Tensor],
        update: int,
        after_backward: PendingNorms | None,
    ) -> None:
        self._host, self._after_backward = host, after_backward
        self._when = update, host.epoch, host.progress
        self._parameters, self._groups = _members(optimizer, named)
        gradients = gradients_of(self._parameters)
        self._norms = PendingNorms.of(host, gradients)
        self._places = {
            name: touched_places(self._parameters[name], gradient)
            for name, gradient in gradients.items()
            if gradient.layout is not torch.strided
        }
        self._sampled = list(gradients)
        self._rows = [sample(p, self._places.get(name)) for name, p in self._parameters.items()]
        self._rows += [self._sample_of(name, gradient) for name, gradient in gradients.items()]
        self._scale, self._carries_scale = None, False
        if (scaler := host.scaler) is not None and scaler.is_enabled():
            self._scale = request(host, [scaler.scale(torch.ones((), device=host.device))])
            self._carries_scale = unscales_in_step(optimizer) and not is_unscaled(scaler, optimizer)

    def close(self) -> None:
        after = [sample(self._parameters[name], self._places.get(name)) for name in self._sampled]
        self._samples, self._rows = request(self._host, self._rows + after), []

    def read(self) -> UpdateSample:
        rows = {name: row for row, name in enumerate(self._parameters)}
        sampled, count = [rows[name] for name in self._sampled], len(rows)
        samples = arrived(self._samples).reshape(-1, ELEMENTS)
        before = samples[:count]
        after, gradients = before.copy(), np.zeros_like(before)
        gradients[sampled], after[sampled] = np.split(samples[count:], 2)
        measured = self._norms.read()
        norms = np.array([measured.get(name, 0.0) for name in rows])
        scale = self._scale.read()[0] if self._scale else None
        if scale and self._carries_scale:
            gradients, norms = gradients / scale, norms / scale
        shrinkage = 1.0
        if scale and self._after_backward and (norm := math.hypot(*norms)):
            earlier = self._after_backward.read()
            shrinkage = math.hypot(*(earlier.get(name, 0.0) for name in rows)) / scale / norm
        groups = {
            key: group._replace(rate=_number(group.rate), base_rate=_number(group.base_rate))
            for key, group in self._groups.items()
        }
        return UpdateSample(
            *self._when,
            parameters=self._parameters,
            groups=groups,
            before=before,
            after=after,
            gradients=gradients,
            norms=norms,
            with_gradient=set(self._sampled),
            sparse_rows=[rows[name] for name in self._places],
            scale=scale,
            shrinkage=shrinkage,
        )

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


def _number(rate: Any) -> float | None:
    return float(rate) if isinstance(rate, (int, float, np.number, Tensor)) else None
