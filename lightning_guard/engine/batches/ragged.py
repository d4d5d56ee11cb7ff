"""Recognise batches that cannot be split: their samples lie end to end, or index each other."""

from typing import Any

import torch
from torch import Tensor

from lightning_guard.engine.batches.geometric import is_graph_batch, select_graphs
from lightning_guard.engine.batches.layout import Layout, arrays_in
from lightning_guard.engine.batches.tree import leaves, tensor_leaves

_INDICES = (torch.int32, torch.int64)


def has_cross_references(batch: Any, layout: Layout) -> bool:
    """Say whether members index each other, as in graphs and concatenated samples.

    Selecting samples would leave such indices pointing at the wrong rows, or past the end.
    """
    nodes = (node for _, node in leaves(batch, is_leaf=is_graph_batch))
    if not all(map(_comes_apart, filter(is_graph_batch, nodes))):
        return True
    arrays = [a for a in arrays_in(batch) if isinstance(a, Tensor) and a.ndim]
    arrays = [a for a in arrays if a.layout == torch.strided and not a.is_nested and a.numel()]
    unbatched = [array for array in arrays if layout.axis_of(array) is None]
    totals = {len(array) for array in unbatched}
    vectors = (a.cpu() for a in arrays if totals and a.ndim == 1 and a.dtype in _INDICES)
    return any(_delimits(vector, layout.size, totals) for vector in vectors) or any(
        _names_samples(array.cpu(), layout.size) for array in unbatched if array.ndim <= 2
    )


def has_owners(batch: Any) -> bool:
    """Say whether a vector assigns rows to samples, as one that gives each node's graph does."""
    tensors = [t for t in tensor_leaves(batch).values() if t.ndim and not t.is_nested]
    vectors = (t for t in tensors if t.ndim == 1 and t.dtype in _INDICES and not t.is_sparse)
    return any(
        2 < len(other) < len(vector) and vector.unique().tolist() == list(range(len(other)))
        for vector in vectors
        for other in tensors
    )


def _comes_apart(graphs: Any) -> bool:
    """Say whether the graphs collate to this batch again. An edit after collation prevents it."""
    try:
        again = tensor_leaves(select_graphs(graphs, range(graphs.num_graphs)))
    except (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, ValueError):
        return False
    shapes = {place: tensor.shape for place, tensor in tensor_leaves(graphs).items()}
    return shapes == {place: tensor.shape for place, tensor in again.items()}


def _delimits(vector: Tensor, size: int, totals: set[int]) -> bool:
    """Say whether a vector holds the lengths or offsets of samples that lie end to end."""
    if len(vector) == size and int(vector.sum()) in totals - {0} and vector.min() > 0:
        return True
    is_rising = len(vector) in (size, size + 1) and vector[0] == 0 and (vector.diff() > 0).all()
    return bool(is_rising and len(vector) <= vector[-1] <= max(totals))


def _names_samples(array: Tensor, size: int) -> bool:
    """Say whether an array holds positions in the batch, as a graph's edges or a box list do."""
    if array.ndim == 2 and array.dtype not in _INDICES:
        column = array[:, 0]
        is_sorted = array.is_floating_point() and (column.diff() >= 0).all()
        if not (is_sorted and (column == column.round()).all()):
            return False
        array = column.long()
    if array.dtype not in _INDICES or array.numel() == array.unique().numel():
        return False
    return bool(array.min() >= 0 and size / 2 <= array.max() + 1 <= size and size > 2)
