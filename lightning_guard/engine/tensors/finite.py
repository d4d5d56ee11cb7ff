"""The cheap test: one fused pass that reduces every tensor to its norm."""

import cmath
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_guard.compat.devices import widest_dtype
from lightning_guard.compat.tensors import local_part, norms, stored_values

_LARGEST_PIECE = 2**19
_WIDE_ENOUGH = (torch.float32, torch.float64, torch.complex64, torch.complex128)


class Reading(NamedTuple):
    """Norms that are still on the device. A norm is NaN or Inf if its tensor holds one.

    The reverse does not hold, since a float32 norm overflows from 2e19: `non_finite` confirms.
    """

    names: list[str]
    norms: list[Tensor]


def measure(tensors: Mapping[str, Tensor], order: int = 2) -> Reading:
    """Start the pass over floating-point tensors of any layout, without a sync."""
    groups: dict[tuple[torch.dtype, torch.device], tuple[list[str], list[Tensor]]] = {}
    for name, tensor in tensors.items():
        if type(tensor) is not Tensor or tensor.layout is not torch.strided:
            tensor = _dense_stand_in(tensor)
        key = (tensor.dtype, tensor.device)
        names, members = groups.get(key) or groups.setdefault(key, ([], []))
        names.append(name)
        members.append(tensor)
    reading = Reading([], [])
    for (dtype, _), (names, members) in groups.items():
        if dtype.itemsize == 1:  # float8 has no norm kernel
            members = [member.half() for member in members]
        reading.names.extend(names)
        reading.norms.extend(
            norms(members, None if dtype in _WIDE_ENOUGH else torch.float32, order)
        )
    return reading


def stacked(values: list[Tensor], device: torch.device) -> Tensor:
    """Gather scalars in one vector, so that one sync reads them all."""
    if not values:
        return torch.zeros(0, device=device)
    try:
        return torch.stack(values).to(device)
    except RuntimeError:  # a model spread over several devices
        return torch.stack([value.to(device) for value in values])


def to_host(values: list[Tensor], device: torch.device) -> list[float]:
    """Read scalars in one sync."""
    if device.type == "cpu":  # no sync to save, and `stack` costs more than it gains
        return [value.item() for value in values]
    return stacked(values, device).detach().cpu().tolist()


def non_finite(tensors: Mapping[str, Tensor], device: torch.device) -> list[str]:
    """Return the names of the tensors that hold a NaN or an Inf. This syncs."""
    reading = measure(tensors)
    values = to_host(reading.norms, device)
    return [name for name in suspects(reading.names, values) if not is_finite(tensors[name])]


def suspects(names: Iterable[str], values: Iterable[float]) -> list[str]:
    return [name for name, value in zip(names, values, strict=True) if not math.isfinite(value)]


def is_inexact(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and not tensor.is_meta


def is_finite(tensor: Tensor) -> bool:
    """Test one tensor exactly. This syncs."""
    if not is_inexact(tensor):
        return True
    values = exact_values(tensor)
    if values.itemsize == 1:
        values = values.half()
    # A sum is several times quicker than `isfinite`, and settles all but the bad tensors.
    if cmath.isfinite(values.sum().item()):
        return True
    return all(bool(piece.isfinite().all()) for piece in pieces(values))


def has_nan(tensor: Tensor) -> bool:
    return any(bool(piece.isnan().any()) for piece in pieces(exact_values(tensor)))


def pieces(values: Tensor) -> Iterator[Tensor]:
    """Yield views that make up a dense tensor. Work on a piece needs little further memory."""
    if values.numel() <= _LARGEST_PIECE:
        yield values
    else:
        outermost = next(axis for axis, length in enumerate(values.shape) if length > 1)
        for half in values.tensor_split(2, outermost):
            yield from pieces(half)


def non_finite_mask(values: Tensor) -> Tensor:
    """Return `~values.isfinite()` without its temporaries, which are several times the input."""
    mask = torch.empty(values.shape, dtype=torch.bool, device=values.device)
    for piece, target in zip(pieces(values), pieces(mask), strict=True):
        target.copy_(~piece.isfinite())
    return mask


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


def _dense_stand_in(tensor: Tensor) -> Tensor:
    # Repeated indices can sum to Inf, but only float16 gets there while the norm stays finite.
    if tensor.is_sparse and tensor.dtype == torch.float16:
        return exact_values(tensor)
    return stored_values(tensor.detach() if tensor.requires_grad else tensor)
