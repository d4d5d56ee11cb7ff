"""Copy a few elements of each parameter, and the gradients' norms, to the CPU without a sync."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_guard.compat.devices import widest_dtype
from lightning_guard.compat.tensors import is_readable, local_part, stored_indices, stored_values
from lightning_guard.engine.host import Host
from lightning_guard.engine.readback import QueuedCopy
from lightning_guard.engine.tensors.norms import measure, stacked

ELEMENTS = 64
Numbers = NDArray[np.float64]
# Multiples of the golden ratio spread evenly, and follow no row or column.
_SPREAD = np.arange(1, ELEMENTS + 1) * 0.6180339887498949 % 1
_INTEGERS = {1: torch.int8, 2: torch.int16}


def is_trainable(parameter: Tensor) -> bool:
    """Leave out what cannot be sampled too: tensors that are not made yet, or are sparse."""
    is_dense = parameter.layout is torch.strided
    return parameter.requires_grad and is_dense and not (is_lazy(parameter) or parameter.is_meta)


def is_plain(value: Any) -> TypeGuard[Tensor]:
    """Leave out sparse, nested and sharded tensors, and those that `vmap` has wrapped."""
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_nested:
        return False
    return local_part(value) is value and not value.is_complex() and is_readable(value)


def sample(tensor: Tensor, places: Tensor | None = None) -> Tensor:
    """Return elements of this rank's part of a tensor: by default, always the same ones."""
    part = local_part(tensor)
    if part.requires_grad:
        part = part.detach()
    if part.dtype.is_complex:
        part = part.real
    if not (count := part.numel()):
        return part.new_zeros(ELEMENTS)
    if places is not None or part.is_contiguous():
        flat = part if part.ndim == 1 else part.view(-1)
        return flat.index_select(0, _places((count,), part.device)[0] if places is None else places)
    places_by_axis = _places(part.shape, part.device)
    if part.itemsize == 1:  # torch 2.6 cannot index float8
        return part.view(torch.int8)[places_by_axis].view(part.dtype)
    return part[places_by_axis]


def checksum(parameter: Tensor) -> Tensor:
    """Add up the bits as integers, which gives one result in any order and on any device."""
    dtype = _INTEGERS.get(parameter.itemsize, torch.int32)
    values = local_part(parameter).detach()
    if parameter.itemsize != dtype.itemsize:
        values = values.reshape(-1)
    return values.view(dtype).sum(dtype=dtype)


def touched_places(parameter: Tensor, gradient: Tensor) -> Tensor | None:
    """Return places in the rows of a sparse gradient, since an update leaves the others alone."""
    if not (gradient.is_sparse and gradient.sparse_dim() == 1 and parameter.is_contiguous()):
        return None
    if not stored_values(gradient).numel():
        return None
    width = parameter.numel() // len(parameter)
    return sample(stored_indices(gradient)) * width + _places((width,), parameter.device)[0]


@lru_cache(maxsize=1024)
def _places(shape: Sequence[int], device: torch.device) -> tuple[Tensor, ...]:
    flat = (_SPREAD * np.prod(shape)).astype(np.int64)
    return tuple(torch.from_numpy(each.copy()).to(device) for each in np.unravel_index(flat, shape))


class PendingCopy:
    """Named tensors of one shape, on their way to the CPU in one copy."""

    def __init__(self, host: Host, tensors: Mapping[Any, Tensor]) -> None:
        self._names, self._copy = list(tensors), None
        if values := [x.float() if x.itemsize == 1 else x for x in tensors.values()]:  # float8
            numbers = stacked(values, values[0].device)
            dtype = widest_dtype(host.device) if numbers.dtype == torch.float64 else torch.float32
            self._copy = QueuedCopy(numbers.to(host.device, dtype))

    def read(self) -> dict[Any, Any]:
        """Return NumPy values by name, and wait for them if they have not arrived."""
        values = self._copy.on_cpu().double().numpy() if self._copy else ()
        return dict(zip(self._names, values, strict=True))


def request_norms(host: Host, tensors: Mapping[str, Tensor]) -> PendingCopy:
    return PendingCopy(host, dict(zip(*measure(tensors), strict=True)))


def request_elements(host: Host, tensors: Mapping[str, Tensor]) -> PendingCopy:
    return PendingCopy(host, {name: sample(tensor) for name, tensor in tensors.items()})


def trainable_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in module.named_parameters() if is_trainable(each)}


def gradients_of(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: g for name, parameter in parameters.items() if (g := parameter.grad) is not None}
