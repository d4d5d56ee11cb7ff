"""Summing the values that a sparse COO tensor stores under one index.

On the CPU, `coalesce()` adds rows one at a time into fresh memory, and touching fresh memory costs
more than the sums. `embedding_bag` sums faster, and a large buffer can take its own sums.
"""

import math
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag

from lightning_guard.runtime.devices import supports
from lightning_guard.runtime.torch_private import stored_indices, stored_values

Positions = NDArray[np.int64]

_BAG_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# One round's sums stay in the cache until they are written back.
_ROUND_BYTES = 1 << 20
# Frequent indices come first. Ending a round after this much input spreads them over the threads.
_ROUND_INPUT_BYTES = 8 << 20


def coalesced(sparse: Tensor) -> Tensor:
    """Return what `coalesce()` returns, but always with values in memory of their own."""
    values = stored_values(sparse)
    if sparse.is_coalesced() or values.numel() == 0:
        return sparse.clone().coalesce()
    by_bag = sparse.is_cpu and sparse.dtype in _BAG_DTYPES
    if not by_bag and supports(sparse.device, _coalesce):
        return sparse.coalesce()
    order, starts = _sorted_runs(sparse)
    if by_bag:
        sums = _sum_runs(values.reshape(len(values), -1), order, starts)
    else:
        sums = _scatter_runs(values, order, starts)
    return _with_entries(sparse, order[starts], sums, is_coalesced=True)


def can_fold(sparse: Tensor) -> bool:
    """Say whether `folded` applies to this tensor, and is large enough to be worth it."""
    if not (sparse.is_sparse and sparse.is_cpu) or sparse.is_coalesced():
        return False
    values = stored_values(sparse)
    return values.dtype in _BAG_DTYPES and values.is_contiguous() and values.nbytes > _ROUND_BYTES


def folded(sparse: Tensor, limit: float | None = None) -> Tensor:
    """Sum duplicates inside the argument's own buffer, which leaves the argument invalid.

    The result has each index once, in order of first appearance, and values clamped to `limit`.
    In that order, sum k needs no row before row k, so it can overwrite that row.
    """
    values = stored_values(sparse)
    rows = values.view(len(values), -1)
    order, starts = _by_first_appearance(*_sorted_runs(sparse))
    ends = np.append(starts, len(order))
    row_bytes = rows.nbytes // len(rows)
    by_output = np.arange(0, len(starts), max(1, _ROUND_BYTES // row_bytes))
    by_input = starts.searchsorted(np.arange(0, len(order), 1 + _ROUND_INPUT_BYTES // row_bytes))
    for first, last in pairwise(sorted({*by_output.tolist(), *by_input.tolist(), len(starts)})):
        sums = _sum_runs(rows, order[ends[first] : ends[last]], starts[first:last] - ends[first])
        if limit is None:
            rows[first:last] = sums
        else:
            torch.clamp(sums, -limit, limit, out=rows[first:last])
    return _with_entries(sparse, order[starts], rows[: len(starts)], is_coalesced=False)


def _sorted_runs(sparse: Tensor) -> tuple[Positions, Positions]:
    """Return the entries' positions sorted by index, and where each run of one index starts."""
    indices = stored_indices(sparse).cpu().numpy()
    sizes = sparse.shape[: len(indices)]
    # Narrow keys halve the passes of torch's radix sort.
    keys = np.zeros(indices.shape[1], np.int32 if math.prod(sizes) < 2**31 else np.int64)
    for size, coordinates in zip(sizes, indices, strict=True):
        keys *= size
        keys += coordinates
    if len(keys) < 1 << 15 and keys.dtype == np.int32:
        # torch has no radix sort for few keys, and NumPy is quick only where it need not be stable.
        packed = np.sort(keys.astype(np.int64) << 15 | np.arange(len(keys)))
        keys, order = packed >> 15, packed & (1 << 15) - 1
    else:
        keys, order = (part.numpy() for part in torch.from_numpy(keys).sort(stable=True))
    return order, np.flatnonzero(np.concatenate(([True], keys[1:] != keys[:-1])))


def _by_first_appearance(order: Positions, starts: Positions) -> tuple[Positions, Positions]:
    """Reorder whole runs by their first position, with a counting sort."""
    firsts, lengths = order[starts], np.diff(starts, append=len(order))
    length_at = np.zeros_like(order)
    length_at[firsts] = lengths
    start_at = length_at.cumsum() - length_at
    reordered = np.empty_like(order)
    reordered[np.repeat(start_at[firsts] - starts, lengths) + np.arange(len(order))] = order
    return reordered, start_at[np.flatnonzero(length_at > 0)]


def _sum_runs(rows: Tensor, order: Positions, starts: Positions) -> Tensor:
    return embedding_bag(torch.from_numpy(order), rows, torch.from_numpy(starts), mode="sum")


def _scatter_runs(values: Tensor, order: Positions, starts: Positions) -> Tensor:
    """Sum on a device without sparse kernels. Only the indices visit the host."""
    run_of = np.empty_like(order)
    run_of[order] = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(order)))
    sums = values.new_zeros((len(starts), *values.shape[1:]))
    return sums.index_add_(0, torch.from_numpy(run_of).to(values.device), values)


def _with_entries(sparse: Tensor, kept: Positions, sums: Tensor, *, is_coalesced: bool) -> Tensor:
    indices = stored_indices(sparse)
    if indices.is_cpu:  # several times faster than torch's gather along the last dimension
        indices = torch.from_numpy(indices.numpy().take(kept, axis=1))
    else:
        indices = indices.index_select(1, torch.from_numpy(kept).to(indices.device))
    return torch.sparse_coo_tensor(
        indices,
        sums.view(len(kept), *sparse.shape[len(indices) :]),
        sparse.shape,
        device=sparse.device,
        is_coalesced=is_coalesced,
        check_invariants=False,
    )


def _coalesce(device: torch.device) -> Tensor:
    indices = torch.zeros((1, 2), dtype=torch.int64, device=device)
    values = torch.ones(2, dtype=torch.float32, device=device)
    return torch.sparse_coo_tensor(indices, values, (1,), check_invariants=False).coalesce()
