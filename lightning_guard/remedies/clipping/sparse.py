"""Making sparse gradients safe to edit like dense ones: each entry once, in memory of its own."""

import warnings
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_guard.compat.private import Unsupported
from lightning_guard.compat.tensors import owns_its_values, storage_of, stored_values
from lightning_guard.findings.errors import DegradedWarning
from lightning_guard.remedies.clipping.coalesce import summed

_SPARSE_LAYOUTS = frozenset(
    (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
)


def has_sparse_gradient(parameter: Tensor) -> bool:
    return (gradient := parameter.grad) is not None and gradient.layout in _SPARSE_LAYOUTS


def entries_of(gradient: Tensor) -> Tensor:
    """Return this rank's entries of any gradient as a dense tensor, and change nothing."""
    return stored_values(summed(gradient) if _may_repeat(gradient) else gradient)


@torch.no_grad()
def sum_duplicates_(
    parameters: Sequence[Tensor], *, limit: float | None = None, coalesce: bool = False
) -> None:
    """Leave each sparse gradient with one stored value per entry, in a buffer that it alone uses.

    Args:
        limit: Clamp the sums as well, while they are in the cache.
        coalesce: Sort the indices even where that needs a copy of the values.
    """
    shared = _with_shared_values(parameters)
    for parameter in dict.fromkeys(filter(has_sparse_gradient, parameters)):
        gradient = parameter.grad
        assert gradient is not None
        if not _may_repeat(gradient):
            if parameter in shared or not _may_edit(gradient):
                parameter.grad = gradient = gradient.clone()
            if limit is not None:
                stored_values(gradient).clamp_(-limit, limit)
        elif parameter in shared:
            parameter.grad = summed(gradient, limit=limit)
        else:
            overwrite = not coalesce and gradient.is_cpu and _may_edit(gradient)
            # Through `.data`, whoever holds the gradient sees it clipped, as with torch.
            gradient.data = summed(gradient, limit=limit, overwrite=overwrite)


@torch.no_grad()
def unshare_(parameters: Sequence[Tensor]) -> None:
    """Copy sparse gradients whose buffer is another gradient's too, as after `a(i) + b(i)`."""
    for parameter in _with_shared_values(parameters):
        assert parameter.grad is not None
        parameter.grad = parameter.grad.clone()


def stand_in(values: Tensor) -> Tensor:
    """Return a parameter for torch's clipping functions whose dense gradient is `values`."""
    parameter = values.detach()
    parameter.grad = values.detach()
    return parameter


def _may_repeat(gradient: Tensor) -> bool:
    return gradient.is_sparse and not gradient.is_coalesced()


def _may_edit(gradient: Tensor) -> bool:
    # An expanded tensor shares memory with itself.
    if gradient.requires_grad or not stored_values(gradient).is_contiguous():
        return False
    try:
        return owns_its_values(gradient)
    except Unsupported as error:
        message = f"lightning_guard copies sparse gradients to clip them, which is slower: {error}"
        warnings.warn(message, DegradedWarning, stacklevel=1)
        return False


def _with_shared_values(parameters: Sequence[Tensor]) -> set[Tensor]:
    if len(parameters) < 2 or not any(map(has_sparse_gradient, parameters)):
        return set()
    buffers = {p: storage_of(p.grad) for p in parameters if p.grad is not None}
    users = Counter(buffers.values())
    return {p for p, buffer in buffers.items() if users[buffer] > 1 and has_sparse_gradient(p)}
