"""Clipping true gradients while a `GradScaler` still believes them scaled."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from lightning_guard.compat.grad_scaler import is_unscaled, multiply_and_check_
from lightning_guard.compat.tensors import stored_values


def active_scaler(plugin: Any) -> GradScaler | None:
    scaler = getattr(plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def scale_left_in(
    parameters: Sequence[Tensor], scaler: GradScaler | None, *optimizers: Optimizer
) -> Tensor | None:
    """Return the factor by which the gradients are too large, or `None` if they are true.

    Args:
        optimizers: The optimizer and any wrapper of it; the scaler knows them apart.
    """
    if scaler is None or any(is_unscaled(scaler, optimizer) for optimizer in optimizers):
        return None
    device = next((p.grad.device for p in parameters if p.grad is not None), None)
    if device is None:
        return None
    return scaler.scale(torch.ones((), dtype=torch.float32, device=device))  # makes no sync


@contextmanager
def unscaled(parameters: Sequence[Tensor], scale: Tensor | None) -> Iterator[None]:
    """Divide the gradients by `scale`, and multiply them again on exit.

    `scaler.unscale_` will not do. Lightning calls it too, which then raises; a later backward adds
    scaled gradients; and one optimizer's step makes the scaler forget that it unscaled another's.
    An overflow that clipping has hidden meanwhile is put back, so the scaler still skips the step.
    """
    if scale is None:
        yield
        return
    overflowed = _multiply_(parameters, scale.reciprocal())
    try:
        yield
    finally:
        _multiply_(parameters, scale.masked_fill(overflowed, math.inf))


@torch.no_grad()
def _multiply_(parameters: Sequence[Tensor], factor: Tensor) -> Tensor:
    """Multiply the gradients, and say on the device whether one held an Inf or NaN."""
    alike = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None:
            values = stored_values(parameter.grad)
            alike[values.device, values.dtype].append(values)
    found = [multiply_and_check_(tensors, factor).to(factor.device) for tensors in alike.values()]
    return torch.stack(found).sum() > 0
