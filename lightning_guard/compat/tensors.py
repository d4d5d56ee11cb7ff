"""Private torch names for tensors and modules."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_guard.compat.private import private


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def stored_values(tensor: Tensor) -> Tensor:
    """Return the dense tensor behind a sparse, nested, sharded or quantized one, not a copy."""
    tensor = local_part(tensor)
    if tensor.is_sparse:
        return tensor._values()
    if tensor.layout != torch.strided or tensor.is_nested:
        return tensor.values()
    if type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__"):
        # Such a subclass lacks most ops. Quantized numbers cannot be NaN, but their scales can.
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        inexact = [part for part in parts if part.is_floating_point()]
        return stored_values(next(iter(inexact or parts)))
    return tensor


def is_readable(tensor: Tensor) -> bool:
    """Say whether a dense tensor still has its memory. A CUDA graph takes back its old outputs."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


def as_real(values: Tensor) -> Tensor:
    """Return dense complex values as pairs, with the same L2 norm. MPS lacks complex kernels."""
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def stored_indices(tensor: Tensor) -> Tensor:
    """Return a sparse COO tensor's indices, coalesced or not."""
    return tensor._indices()


def copy_on(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Return a detached copy. Quantized subclasses refuse `to(copy=True)`, or ignore it."""
    wrapper: Any = tensor.detach() if tensor.requires_grad else tensor
    if not hasattr(wrapper, "__tensor_flatten__") or local_part(tensor) is not tensor:
        return tensor.detach().to(device, copy=True)
    names, context = wrapper.__tensor_flatten__()
    inner = {name: copy_on(getattr(wrapper, name), device) for name in names}
    return type(wrapper).__tensor_unflatten__(inner, context, wrapper.shape, wrapper.stride())


def version_of(tensor: Tensor) -> int:
    """Return the count of in-place edits. Edits through `.data` do not count."""
    return 0 if tensor.is_inference() else tensor._version


def storage_key(tensor: Tensor) -> Any:
    """Return an object that views share, and that lives as long as their memory does."""
    return stored_values(tensor).untyped_storage()


def storage_of(tensor: Tensor) -> int:
    """Identify a tensor's memory while it lives. Views share the identity."""
    return id(tensor) if tensor.is_mkldnn else stored_values(tensor).untyped_storage()._cdata


def memory_of(tensor: Tensor) -> tuple[Any, ...]:
    """Identify the elements that a tensor shows. The storage comes first."""
    if tensor.is_mkldnn:
        return (id(tensor),)
    dense = stored_values(tensor)
    place = dense.storage_offset(), dense.shape, dense.stride(), dense.dtype, tensor.layout
    return dense.untyped_storage()._cdata, *place


def norms(
    tensors: Sequence[Tensor], dtype: torch.dtype | None = None, order: int = 2
) -> Sequence[Tensor]:
    """Return each dense tensor's norm, in one kernel where the device has one."""
    if hasattr(torch, "_foreach_norm"):
        return torch._foreach_norm(list(tensors), order, dtype=dtype)
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


def scale_all(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiply dense tensors in place, in one call where torch has one."""
    if tensors and hasattr(torch, "_foreach_mul_") and len({t.device for t in tensors}) == 1:
        torch._foreach_mul_(list(tensors), factor.to(tensors[0].device))
    else:
        for tensor in tensors:
            tensor.mul_(factor.to(tensor.device))


def clones(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Copy dense tensors that need no gradient. Only those of one kind can share a kernel."""
    if len(tensors) <= 2 or not hasattr(torch, "_foreach_clone"):
        return [tensor.clone() for tensor in tensors]
    kinds: dict[tuple[torch.dtype, torch.device], list[int]] = {}
    for place, tensor in enumerate(tensors):
        kinds.setdefault((tensor.dtype, tensor.device), []).append(place)
    copies = list(tensors)
    for places in kinds.values():
        made = torch._foreach_clone([tensors[place] for place in places])
        for place, copy in zip(places, made, strict=True):
            copies[place] = copy
    return copies


def buffer_registry(module: torch.nn.Module) -> dict[str, Any]:
    return _as_dict(module._buffers)


def child_registry(module: torch.nn.Module) -> dict[str, Any]:
    return _as_dict(module._modules)


def parameter_registry(module: torch.nn.Module) -> dict[str, Any]:
    return _as_dict(module._parameters)


def _as_dict(registry: Any) -> dict[str, Any]:
    """Return a module's live registry, or for TorchScript a copy of its entries."""
    return registry if isinstance(registry, dict) else dict(registry.items())


def unobserved() -> AbstractContextManager[Any]:
    """Keep subclasses and function modes from seeing our questions to tensors."""
    return getattr(torch._C, "DisableTorchFunction", nullcontext)()


def storage_users(tensor: Tensor) -> int:
    """Return how many tensors share this one's storage, not counting the base of a view."""
    if not hasattr(torch._C, "_storage_Use_Count"):
        return 1
    return max(_references(tensor) - 1 - tensor._is_view(), 1)


def owns_its_values(sparse: Tensor) -> bool:
    """Say whether no dense tensor, array or other process can see a sparse tensor's values."""
    if _references(sparse) != _references_when_fresh():
        return False
    storage = stored_values(sparse).untyped_storage()
    # Memory borrowed from NumPy is not resizable. All CUDA memory calls itself shared.
    return storage.resizable() and not (sparse.is_cpu and storage.is_shared())


@private
def _references(tensor: Tensor) -> int:
    values = stored_values(tensor)
    storage = values.untyped_storage()  # itself a user
    return torch._C._storage_Use_Count(storage._cdata)


@cache
def _references_when_fresh() -> int:
    """Count the references that counting itself makes, which may differ between versions."""
    return _references(torch.ones(1, device="cpu").to_sparse().clone())
