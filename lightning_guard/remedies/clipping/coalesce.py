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

from lightning_guard.compat.devices import supports
from lightning_guard.compat.tensors import stored_indices, stored_values

Positions = NDArray[np.int64]

_BAG_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Below this size a copy costs less than planning how to do without one.
_SMALL_BYTES = 1 << 20
# From this size on a copy leaves the cache, and costs more than moving every row in place.
_LARGE_BYTES = 16 << 20
# Up to this share of repeats, it is quickest to leave the other rows where they are.
_FEW_REPEATS = 0.1
# One round's sums stay in the cache until they are written back.
_ROUND_BYTES = 1 << 20
# Frequent indices come first. Ending a round after this much input spreads them over the threads.
_ROUND_INPUT_BYTES = 8 << 20


def summed(sparse: Tensor, *, limit: float | None = None, overwrite: bool = False) -> Tensor:
    """Return the tensor with each index stored once: coalesced, unless it was overwritten.

    Args:
        limit: Clamp the sums as well, while they are in the cache.
        overwrite: The sums may go into the argument's buffer, which leaves it invalid.
    """
    values = stored_values(sparse)
    by_bag = values.is_cpu and values.dtype in _BAG_DTYPES
    if sparse.is_coalesced() or values.numel() == 0:
        return _clamp_(sparse.clone().coalesce(), limit)
    if not by_bag and supports(values.device, _coalesce):
        return _clamp_(sparse.coalesce(), limit)
    order, starts = _sorted_runs(sparse)
    rows = values if values.dim() == 2 else values.reshape(len(order), -1)
    few_repeats = len(starts) >= (1 - _FEW_REPEATS) * len(order)
    pays = rows.nbytes >= (_SMALL_BYTES if few_repeats else _LARGE_BYTES)
    if not (by_bag and overwrite and pays):
        sums = (_sum_runs if by_bag else _scatter_runs)(rows, order, starts)
        return _with_entries(sparse, order[starts], _clamp_(sums, limit), is_coalesced=True)
    kept = (_fill_holes_ if few_repeats else _fold_runs_)(rows, order, starts, limit)
    return _with_entries(sparse, kept, rows[: len(kept)], is_coalesced=False)


def _clamp_(tensor: Tensor, limit: float | None) -> Tensor:
    if limit is not None:
        stored_values(tensor).clamp_(-limit, limit)
    return tensor


def _fill_holes_(
    rows: Tensor, order: Positions, starts: Positions, limit: float | None
) -> Positions:
    """Sum each run into its first row, and move the last rows into the holes that this leaves.

    Returns:
        For each row that remains, the position that it came from.
    """
    count, kept = len(starts), np.arange(len(starts))
    if count < len(order):
        is_later = np.ones(len(order) + 1, bool)
        is_later[starts] = is_later[-1] = False
        repeats = (is_later[:-1] | is_later[1:]).nonzero()[0]
        members, is_first = order[repeats], ~is_later[repeats]
        sums = _sum_runs(rows, members, is_first.nonzero()[0])
        rows.index_copy_(0, torch.from_numpy(members[is_first]), sums)
        spent, firsts = members[~is_first], order[starts]
        holes, movers = spent[spent < count], firsts[firsts >= count]
        rows.index_copy_(0, torch.from_numpy(holes), rows.index_select(0, torch.from_numpy(movers)))
        kept[holes] = movers
    _clamp_(rows[:count], limit)
    return kept


def _fold_runs_(
    rows: Tensor, order: Positions, starts: Positions, limit: float | None
) -> Positions:
    """Write sum k over row k. In order of first appearance, no later sum needs that row.

    Returns:
        For each sum, the position of its first row.
    """
    order, starts = _by_first_appearance(order, starts)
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
    return order[starts]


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
    """Sum on a device without sparse kernels. Only the indices visit the CPU."""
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
    shape, sparse_dims = tuple(sparse.shape), indices.size(0)
    return torch.sparse_coo_tensor(
        indices,
        sums if len(shape) == sparse_dims + 1 else sums.view(len(kept), *shape[sparse_dims:]),
        shape,
        device=sums.device,
        is_coalesced=is_coalesced,
        check_invariants=False,
    )


def _coalesce(device: torch.device) -> Tensor:
    indices = torch.zeros((1, 2), dtype=torch.int64, device=device)
    values = torch.ones(2, dtype=torch.float32, device=device)
    return torch.sparse_coo_tensor(indices, values, (1,), check_invariants=False).coalesce()
