"""Say exactly whether and where a tensor holds NaN or Inf."""

import cmath
import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from lightning_guard.engine.tensors.norms import exact_values, measure, to_cpu

_LARGEST_PIECE = 2**19


def non_finite(tensors: Mapping[str, Tensor], device: torch.device) -> list[str]:
    """Return the names of the tensors that hold a NaN or an Inf. This syncs."""
    reading = measure(tensors)
    values = to_cpu(reading.norms, device)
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


def first_index(mask: Tensor) -> tuple[int, ...]:
    """Return the index of a mask's first true element."""
    position = mask.reshape(-1).view(torch.uint8).argmax().cpu()
    return tuple(map(int, torch.unravel_index(position, mask.shape)))
