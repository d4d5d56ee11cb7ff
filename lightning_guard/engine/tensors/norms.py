"""The norms of many tensors in one fused pass."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_guard.compat.devices import CPU, widest_dtype
from lightning_guard.compat.tensors import as_real, local_part, norms, stored_values

_FEW = 16
_WIDE_ENOUGH = (torch.float32, torch.float64, torch.complex64, torch.complex128)


class Norms(NamedTuple):
    """Norms that are still on the device. A norm is NaN or Inf if its tensor holds one.

    The reverse does not hold, since a float32 norm overflows from 2e19: `non_finite` confirms.
    """

    names: list[str]
    norms: list[Tensor]


def measure(tensors: Mapping[Any, Tensor], order: int = 2) -> Norms:
    """Start the pass over floating-point tensors of any layout, without a sync."""
    groups: dict[tuple[torch.dtype, torch.device], tuple[list[str], list[Tensor]]] = {}
    for name, tensor in tensors.items():
        if type(tensor) is not Tensor or tensor.layout is not torch.strided:
            tensor = _dense_stand_in(tensor)
        key = (tensor.dtype, tensor.device)
        names, members = groups.get(key) or groups.setdefault(key, ([], []))
        names.append(name)
        members.append(tensor)
    result = Norms([], [])
    for (dtype, _), (names, members) in groups.items():
        if dtype.itemsize == 1:  # float8 has no norm kernel
            members = [member.half() for member in members]
        elif dtype.is_complex:
            members = list(map(as_real, members))
        result.names.extend(names)
        result.norms.extend(norms(members, norm_dtype(dtype), order))
    return result


def norm_dtype(dtype: torch.dtype) -> torch.dtype | None:
    return None if dtype in _WIDE_ENOUGH else torch.float32


def stacked(values: list[Tensor], device: torch.device) -> Tensor:
    """Gather scalars in one vector, so that one sync reads them all."""
    if not values:
        return torch.zeros(0, device=device)
    try:
        return _moved(torch.stack(values), device)
    except (RuntimeError, TypeError):  # a model spread over several devices
        return torch.stack([_moved(value, device) for value in values])


def to_cpu(values: list[Tensor], device: torch.device) -> list[float]:
    """Read scalars in one sync."""
    if len(values) <= _FEW and device == CPU:  # no sync to save, and `stack` costs more
        return [value.item() for value in values]
    return stacked(values, device).detach().cpu().tolist()


def exact_values(tensor: Tensor) -> Tensor:
    """Return a tensor's entries, with a sparse tensor's repeated indices summed."""
    tensor = local_part(tensor.detach() if tensor.requires_grad else tensor)
    return stored_values(tensor.coalesce() if tensor.is_sparse else tensor)


def exact_norm(tensor: Tensor) -> float:
    """Return an L2 norm that does not overflow while the entries are finite. This syncs."""
    values = exact_values(tensor).abs()
    peak = float(values.max()) if values.numel() else 0.0
    if peak == 0 or not math.isfinite(peak):
        return peak
    return peak * float((values.to(widest_dtype(values.device)) / peak).norm())


def _moved(values: Tensor, device: torch.device) -> Tensor:
    """Narrow float64 for a device that lacks it. What is finite stays so."""
    if values.dtype is torch.float64 and widest_dtype(device) is not torch.float64:
        largest = torch.finfo(torch.float32).max
        values = values.clamp(-largest, largest).where(values.isfinite(), values).float()
    return values.to(device)


def _dense_stand_in(tensor: Tensor) -> Tensor:
    # Repeated indices can sum to Inf, but only float16 gets there while the norm stays finite.
    if tensor.is_sparse and tensor.dtype == torch.float16:
        return exact_values(tensor)
    return stored_values(tensor.detach() if tensor.requires_grad else tensor)
