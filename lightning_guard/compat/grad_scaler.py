"""Private torch names for who holds a gradient's memory, and for the state of a `GradScaler`."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from lightning_guard.compat.private import private
from lightning_guard.compat.tensors import stored_values


def owns_its_values(sparse: Tensor) -> bool:
    """Say whether no dense tensor, array or other process can see a sparse tensor's values."""
    if _holders(sparse) != _holders_when_fresh():
        return False
    storage = stored_values(sparse).untyped_storage()
    # Memory borrowed from NumPy is not resizable. All CUDA memory calls itself shared.
    return storage.resizable() and not (sparse.is_cpu and storage.is_shared())


@private
def _holders(sparse: Tensor) -> int:
    values = stored_values(sparse)
    storage = values.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


@cache
def _holders_when_fresh() -> int:
    """Count the references that counting itself makes, which may differ between versions."""
    return _holders(torch.ones(1, device="cpu").to_sparse().clone())


@private
def is_unscaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    """Say whether `unscale_` has run on this very object since the scaler's last update."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"] is not OptState.READY


@private
def multiply_and_check_(tensors: Sequence[Tensor], factor: Tensor) -> Tensor:
    """Run the scaler's kernel on tensors of one device and dtype. Return 1 for an Inf or NaN."""
    device = tensors[0].device
    found = torch.zeros((), dtype=torch.float32, device=device)
    torch._amp_foreach_non_finite_check_and_unscale_(list(tensors), found, factor.to(device))
    return found
