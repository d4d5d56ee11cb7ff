"""Samples whose parts lie end to end beside a vector of their owners, as nodes and points do."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_guard.engine.batches.ragged import Splitter
from lightning_guard.engine.batches.tree import leaves, rebuild

_INDICES = (torch.int32, torch.int64)

Owners = dict[int, Tensor]
"""By the length of an axis, the sample that each of its rows belongs to."""


class _Member(NamedTuple):
    """Where a tensor has its rows, and the length of the axis that its values index, if any."""

    axis: int
    indexes: int | None


def owner_splitter(batch: Any, stated_size: int | None) -> tuple[int, Splitter] | None:
    """Return the number of samples and a function that selects some, if every member is understood.

    >>> edges, owners = torch.tensor([[0, 2, 3, 4], [1, 3, 4, 2]]), torch.tensor([0, 0, 1, 1, 1])
    >>> size, select = owner_splitter((edges, owners, torch.zeros(2)), 2)
    >>> select((edges, owners, torch.zeros(2)), [1])[0].tolist()
    [[0, 1, 2], [1, 2, 0]]
    """
    tensors = _tensors(batch)
    for vector in (t.cpu() for t in tensors if t.ndim == 1 and t.dtype in _INDICES and len(t)):
        size = int(vector[-1]) + 1
        is_owners = 1 < size < len(vector) and vector.unique_consecutive().equal(torch.arange(size))
        is_size = size == stated_size or any(len(tensor) == size for tensor in tensors)
        if is_owners and is_size and _has_only_known_leaves(batch, size):
            owners = _with_edges(tensors, {size: torch.arange(size), len(vector): vector.long()})
            if all(_read(tensor, owners) for tensor in tensors):
                return size, partial(_select, size, owners)
    return None


def _tensors(batch: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim]


def _has_only_known_leaves(batch: Any, size: int) -> bool:
    """Any other number might be a length or an offset, which a selection would make wrong."""
    return all(
        leaf is None
        or (isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested)
        or (type(leaf) is int and leaf == size)
        for _, leaf in leaves(batch)
    )


def _with_edges(tensors: list[Tensor], owners: Owners) -> Owners:
    """Add the axes of members whose entries name several rows of one sample."""
    nodes = owners[max(owners)]
    for tensor in (t.cpu() for t in tensors if t.ndim == 2 and t.dtype in _INDICES and t.numel()):
        ends = tensor if len(tensor) <= tensor.shape[1] else tensor.T
        if len(ends) > 1 and 0 <= ends.min() <= ends.max() < len(nodes):
            found = nodes[ends]
            if (found == found[0]).all() and found.max() > 0:
                owners.setdefault(ends.shape[1], found[0])
    return owners


def _read(tensor: Tensor, owners: Owners) -> _Member | None:
    axes = [axis for axis, length in enumerate(tensor.shape[:2]) if length in owners]
    if tensor.dtype in _INDICES and tensor.numel() and tensor.min() >= 0:
        for axis in axes:
            rows = tensor.cpu().movedim(axis, -1)
            for length, target in owners.items():
                is_in_range = rows.max() < length and tensor.shape[axis] > min(owners)
                if is_in_range and (target[rows] == owners[tensor.shape[axis]]).all():
                    return _Member(axis, length)
    return _Member(0, None) if axes[:1] == [0] else None


def _select(size: int, owners: Owners, batch: Any, samples: list[int]) -> Any:
    rows = {n: [(each == s).nonzero().flatten() for s in samples] for n, each in owners.items()}

    def pick(node: Any) -> Any:
        if type(node) is int and node == size:
            return len(samples)
        member = isinstance(node, Tensor) and node.ndim and _read(node, owners)
        if not member:
            return node
        parts = [
            node.index_select(member.axis, r.to(node.device)) for r in rows[node.shape[member.axis]]
        ]
        if member.indexes is not None:
            start = 0
            for place, kept in enumerate(rows[member.indexes]):
                renumbered = torch.searchsorted(kept.to(node.device), parts[place].contiguous())
                parts[place], start = (renumbered + start).to(node.dtype), start + len(kept)
        return torch.cat(parts, member.axis)

    return rebuild(batch, pick)
