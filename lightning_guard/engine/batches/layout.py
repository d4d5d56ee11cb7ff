"""Find the samples in a batch, and make other batches from them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from lightning_guard.engine.batches.geometric import is_graph_batch, select_graphs
from lightning_guard.engine.batches.tree import members, rebuild, tensor_leaves

Array = Tensor | np.ndarray

_MOST_FIELDS = 3
"""A list of up to this many arrays is more likely inputs and targets than samples."""


@dataclass(frozen=True)
class Layout:
    """One way to read a batch: it has `size` samples, along `axis` where a member allows it.

    Attributes:
        shared: The `id` of a member that all samples share, although it has an axis of that size.
    """

    size: int
    axis: int = 0
    shared: int | None = None

    def axis_of(self, array: Array) -> int | None:
        """Return the axis that holds the samples, or `None` for an unbatched member."""
        if id(array) == self.shared:
            return None
        shape = _shape(array)
        candidates = (self.axis, 1 - self.axis)
        return next((a for a in candidates if a < len(shape) and shape[a] == self.size), None)

    def axis_within(self, batch: Any, array: Array) -> int | None:
        """Like `axis_of`, but `None` for a member of a graph or of a single sample."""
        return self.axis_of(array) if any(array is other for other in arrays_in(batch)) else None

    def select(self, batch: Any, samples: Sequence[int]) -> Any:
        """Return a new batch of the given samples, which may repeat.

        >>> Layout(3).select({"name": ["a", "b", "c"], "grid": torch.zeros(2)}, [2, 2])
        {'name': ['c', 'c'], 'grid': tensor([0., 0.])}
        """

        def pick(node: Any) -> Any:
            if isinstance(node, (Tensor, np.ndarray)):
                axis = self.axis_of(node)
                return node if axis is None else _take(node, axis, samples)
            if isinstance(node, PackedSequence):
                sequences = unpack_sequence(node)
                return pack_sequence([sequences[n] for n in samples], enforce_sorted=False)
            if is_graph_batch(node) and node.num_graphs == self.size:
                return select_graphs(node, samples)
            if _is_sample_list(node, self.size) and id(node) != self.shared:
                return type(node)(node[sample] for sample in samples)
            return node

        return rebuild(batch, pick)

    def with_one_shared(self, batch: Any) -> list["Layout"]:
        """Return the readings in which one member has the batch's size by coincidence."""
        batched = [array for array in arrays_in(batch) if self.axis_of(array) is not None]
        batched.sort(key=lambda array: array.ndim)
        return [replace(self, shared=id(array)) for array in batched if len(batched) > 1]

    def count_batched(self, batch: Any) -> int:
        """Return how many members have the samples in this reading."""
        return sum(self.size in shape[:2] for shape in _shapes(batch))

    def is_ambiguous(self, batch: Any) -> bool:
        """Say whether a member has the batch's size along both of its first two axes."""
        return any(_shape(array)[:2] == (self.size, self.size) for array in arrays_in(batch))


def layouts(batch: Any, loader_size: int | None = None) -> list[Layout]:
    """Return the plausible readings of a batch, the likeliest first.

    >>> layouts((torch.zeros(24, 16, 5), torch.zeros(16, 3)))[0].size  # time-major inputs
    16
    """
    shapes = list(_shapes(batch, loader_size))
    votes = Counter(Layout(shape[0]) for shape in shapes if shape)
    votes.update(Layout(shape[1], axis=1) for shape in shapes if len(shape) > 1)

    def likelihood(layout: Layout) -> tuple[bool, int, bool]:
        explained = sum(layout.size in shape[: layout.axis + 1] for shape in shapes)
        return layout.size == loader_size, explained, layout.axis == 0

    return sorted((layout for layout in votes if layout.size), key=likelihood, reverse=True)


def sample_axes(batch: Any) -> dict[str, int]:
    """Return by place the axis that holds the samples, for each dense tensor that has one."""
    layout, batched = next(iter(layouts(batch)), None), set(map(id, arrays_in(batch)))
    return {
        place: axis
        for place, member in tensor_leaves(batch).items()
        if layout and id(member) in batched and member.layout is torch.strided
        if not member.is_nested and (axis := layout.axis_of(member)) is not None
    }


def _take(array: Array, axis: int, samples: Sequence[int]) -> Array:
    if isinstance(array, np.ndarray):
        return array.take(samples, axis)
    if array.is_nested:
        rows = array.unbind()
        return torch.nested.as_nested_tensor([rows[n] for n in samples], layout=array.layout)
    return array.index_select(axis, torch.tensor(list(samples)).to(array.device))


def _shape(array: Array) -> tuple[int, ...]:
    return (array.size(0),) if isinstance(array, Tensor) and array.is_nested else tuple(array.shape)


def arrays_in(node: Any) -> Iterator[Array]:
    """Yield the arrays that are not inside a list of samples or a batch of graphs."""
    if isinstance(node, (Tensor, np.ndarray)):
        yield node
    elif not (isinstance(node, PackedSequence) or is_graph_batch(node) or _is_ragged_list(node)):
        for _, child in members(node) or ():
            yield from arrays_in(child)


def _shapes(node: Any, loader_size: int | None = None) -> Iterator[tuple[int, ...]]:
    if isinstance(node, (Tensor, np.ndarray)):
        yield _shape(node)
    elif isinstance(node, PackedSequence):
        yield (int(node.batch_sizes[0]),)
    elif is_graph_batch(node):
        yield (node.num_graphs,)
    elif loader_size and _is_sample_list(node, loader_size):
        yield (loader_size,)
    else:
        inner = [shape for _, child in members(node) or () for shape in _shapes(child, loader_size)]
        are_fields = bool(inner) and all(loader_size in shape[:1] for shape in inner)
        yield from [(len(node),)] if not are_fields and _is_ragged_list(node) else inner


def _is_sample_list(node: Any, size: int) -> bool:
    """Tell a list of `size` samples from a list of fields that happens to be as long."""
    if type(node) not in (list, tuple) or len(node) != size or len(set(map(type, node))) != 1:
        return False
    if isinstance(node[0], (list, tuple)) and len({len(item) for item in node}) > 1:
        return True  # fields would all have one entry for each sample
    shapes = [shape for item in node for shape in list(_shapes(item, size)) or [()]]
    are_arrays_of_unlike_rank = members(node[0]) is None and len(set(map(len, shapes))) > 1
    are_all_batched = all(size in shape[:1] for shape in shapes)
    return not (are_arrays_of_unlike_rank or are_all_batched)


def _is_ragged_list(node: Any) -> bool:
    """Say whether a node is a list whose items cannot be fields of one batch."""
    if type(node) not in (list, tuple) or not _is_sample_list(node, len(node)):
        return False
    shapes = [shape for item in node for shape in _shapes(item) if shape]
    if not shapes:  # strings or numbers
        return True
    is_long = len(node) > _MOST_FIELDS
    if len({shape[0] for shape in shapes}) == 1:  # as fields are, and images of different sizes
        return is_long and len(set(shapes)) > 1 and len(set(map(len, shapes))) == 1
    # Time-major fields differ in their first axis too, but vectors have no second one to share.
    are_unrelated_vectors = all(len(s) == 1 for s in shapes) and len(set(shapes)) == len(shapes)
    return is_long or members(node[0]) is not None or are_unrelated_vectors
