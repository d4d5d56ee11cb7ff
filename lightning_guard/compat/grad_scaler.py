"""Private torch names for the state of a `GradScaler`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from lightning_guard.compat.private import private

UNSCALING_KERNEL = "amp_foreach_non_finite_check_and_unscale"
FIRST_SCALING = "_lazy_init_scale_growth_tracker"
"""The method that a scaler calls when it first scales a loss."""


@private
def is_unscaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    """Say whether `unscale_` has run on this very object since the scaler's last update."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"] is not OptState.READY


@private
def overflow_flags(scaler: GradScaler, optimizer: Optimizer | None) -> list[Tensor]:
    """Return the scaler's `found_inf` flags, so that our sync can replace the scaler's own."""
    if optimizer is None or type(scaler).update is not GradScaler.update:
        return []
    if unscales_in_step(optimizer) or not is_unscaled(scaler, optimizer):
        return []
    flags = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
    return [flag.reshape(()) for flag in flags.values()]


@private
def keep_flags_on_cpu(scaler: GradScaler, optimizer: Optimizer | None, values: list[float]) -> None:
    """Put the values of `overflow_flags` where the scaler reads them. Its `update` moves them."""
    flags = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
    for (device, flag), value in zip(list(flags.items()), values, strict=True):
        flags[device] = torch.full(flag.shape, value, dtype=flag.dtype, device="cpu")


@private
def multiply_and_check_(tensors: Sequence[Tensor], factor: Tensor) -> Tensor:
    """Run the scaler's kernel on tensors of one device and dtype. Return 1 for an Inf or NaN."""
    device = tensors[0].device
    found = torch.zeros((), dtype=torch.float32, device=device)
    torch._amp_foreach_non_finite_check_and_unscale_(list(tensors), found, factor.to(device))
    return found


def unscales_in_step(optimizer: torch.optim.Optimizer) -> bool:
    """Say whether a GradScaler leaves the unscaling to this (fused) optimizer's own kernel."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)
