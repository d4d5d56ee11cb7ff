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
# A smaller copy stays in the cache, and is as quick as overwriting.
_LARGE_BYTES = 16 << 20
# One round's sums stay in the cache until they are written back.
_ROUND_BYTES = 1 << 20
# Frequent indices come first. Ending a round after this much input spreads them over the threads.
_ROUND_INPUT_BYTES = 8 << 20


def is_worth_overwriting(sparse: Tensor) -> bool:
    return sparse.is_cpu and stored_values(sparse).nbytes >= _LARGE_BYTES


def summed(sparse: Tensor, *, limit: float | None = None, overwrite: bool = False) -> Tensor:
    """Return the tensor with each index stored once: coalesced, unless it was overwritten.

    Args:
        limit: Clamp the sums as well, while they are in the cache.
        overwrite: The sums may go into the argument's buffer, which leaves it invalid.
    """
    values = stored_values(sparse)
    by_bag = sparse.is_cpu and sparse.dtype in _BAG_DTYPES
    if sparse.is_coalesced() or values.numel() == 0:
        result = sparse.clone().coalesce()
    elif not by_bag and supports(sparse.device, _coalesce):
        result = sparse.coalesce()
    else:
        order, starts = _sorted_runs(sparse)
        rows = values if values.dim() == 2 else values.reshape(len(values), -1)
        if by_bag and overwrite:
            order, starts = _by_first_appearance(order, starts)
            sums = _fold_runs_(rows, order, starts, limit)
            return _with_entries(sparse, order[starts], sums, is_coalesced=False)
        sums = (_sum_runs if by_bag else _scatter_runs)(rows, order, starts)
        result = _with_entries(sparse, order[starts], sums, is_coalesced=True)
    if limit is not None:
        stored_values(result).clamp_(-limit, limit)
    return result


def _fold_runs_(rows: Tensor, order: Positions, starts: Positions, limit: float | None) -> Tensor:
    """Write sum k over row k. In order of first appearance, no later sum needs that row."""
    bounds = np.append(starts, len(order))
    row_bytes = rows[0].nbytes
    by_output = np.arange(0, len(starts), 1 + _ROUND_BYTES // row_bytes)
    by_input = starts.searchsorted(np.arange(0, len(order), 1 + _ROUND_INPUT_BYTES // row_bytes))
    for first, last in pairwise(sorted({*by_output.tolist(), *by_input.tolist(), len(starts)})):
        begin, end = bounds[first], bounds[last]
        sums = _sum_runs(rows, order[begin:end], starts[first:last] - begin)
        if limit is None:
            rows[first:last] = sums
        else:
            torch.clamp(sums, -limit, limit, out=rows[first:last])
    return rows[: len(starts)]


def _sorted_runs(sparse: Tensor) -> tuple[Positions, Positions]:
    """Return the entries' positions sorted by index, and where each run of one index starts."""
    indices = stored_indices(sparse).cpu().numpy()
    sizes = sparse.shape[: len(indices)]
    # Narrow keys halve the passes of torch's radix sort.
    keys = indices[0] if sizes else np.zeros(indices.shape[1], np.int64)
    for size, coordinates in zip(sizes[1:], indices[1:], strict=True):
        keys = keys * size + coordinates
    # NumPy has a radix sort, but only for 16 bits at a time.
    shifts = range(0, math.prod(sizes).bit_length(), 16)
    order = np.lexsort([(keys >> shift).astype(np.uint16) for shift in shifts])
    keys = keys.take(order)
    is_first = np.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    return order, is_first.nonzero()[0]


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


def _scatter_runs(rows: Tensor, order: Positions, starts: Positions) -> Tensor:
    """Sum on a device without sparse kernels. Only the indices visit the host."""
    run_of = np.empty_like(order)
    run_of[order] = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(order)))
    sums = rows.new_zeros((len(starts), rows.shape[1]))
    return sums.index_add_(0, torch.from_numpy(run_of).to(rows.device), rows)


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
