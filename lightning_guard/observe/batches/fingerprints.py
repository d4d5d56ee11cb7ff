"""Reduce a batch to numbers that tell it from any other."""

import zlib
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_guard.compat.tensors import stored_values
from lightning_guard.engine.batches.layout import layouts
from lightning_guard.engine.batches.tree import leaves

_MOST_ELEMENTS = 2048
"""So many of a sample are read. Samples may then look alike, which only silences the check."""


class Member(NamedTuple):
    """An array of a batch whose samples differ, and are in no order that could repeat by design.

    Attributes:
        is_noisy: It has floating-point values, and no two of its samples are equal.
        is_smooth: Each sample is like the one before it, as the time of day is along a series.
    """

    fingerprint: int
    is_noisy: bool
    is_smooth: bool


class Fingerprints(NamedTuple):
    """The checksums of a batch: of the whole, of each sample, and of each array."""

    whole: int
    samples: list[int]
    members: dict[str, Member]


def fingerprints_of(batch: Any, place: str, loader_size: int | None) -> Fingerprints | None:
    """Return `None` for a batch with a member that cannot be read."""
    layout = next(iter(layouts(batch, loader_size)), None)
    whole, samples, members = 0, [0] * (layout.size if layout else 0), {}
    for where, leaf in leaves(batch, place):
        if isinstance(leaf, (str, bytes, Number, np.generic, type(None))):
            whole = zlib.crc32(ascii(leaf).encode(), whole)
            continue
        if not isinstance(leaf, (Tensor, np.ndarray)) or str(leaf.dtype) == "object":
            return None
        axis = layout.axis_of(leaf) if layout and _is_dense(leaf) else None
        rows = _rows(leaf, axis)
        each = [zlib.crc32(row.tobytes()) for row in rows]
        own = zlib.crc32(np.array(each).tobytes())
        whole = zlib.crc32(own.to_bytes(4, "big"), whole)
        if axis is not None:
            pairs = zip(samples, each, strict=True)
            samples = [zlib.crc32(row.to_bytes(4, "big"), sample) for sample, row in pairs]
            if len(set(each)) > 1 and not _is_sorted(rows):
                is_noisy = rows.dtype.kind == "f" and len(set(each)) == len(each)
                members[where] = Member(own, is_noisy, _is_smooth(rows))
    return Fingerprints(whole, samples if any(samples) else [], members)


def _is_dense(array: Tensor | np.ndarray) -> bool:
    return isinstance(array, np.ndarray) or (array.layout is torch.strided and not array.is_nested)


def _rows(array: Tensor | np.ndarray, axis: int | None) -> np.ndarray:
    """Return a row of elements for each sample, or one row for an array without samples."""
    values: Any = stored_values(array.detach()) if isinstance(array, Tensor) else array
    values = values[None] if axis is None else values.swapaxes(0, axis)
    values = values.reshape(len(values), int(np.prod(values.shape[1:])))
    values = values[:, :: values.shape[1] // _MOST_ELEMENTS | 1]
    if isinstance(values, Tensor):  # NumPy lacks some of the narrow types
        is_narrow = values.is_floating_point() and values.itemsize < 4
        values = (values.float() if is_narrow else values).numpy(force=True)
    return values


def _is_sorted(rows: np.ndarray) -> bool:
    return rows.dtype.kind in "iuf" and bool((rows[1:] >= rows[:-1]).all())


def _is_smooth(rows: np.ndarray) -> bool:
    """Say whether neighbours differ by less than half as much as independent samples would."""
    if rows.dtype.kind not in "iuf":
        return False
    with np.errstate(all="ignore"):
        values = rows.astype(np.float64)
        return bool(np.square(np.diff(values, axis=0)).mean() < values.var(axis=0, ddof=1).mean())
