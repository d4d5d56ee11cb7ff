"""Find the samples in a batch, and make other batches from them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_guard.step.batch import members, rebuild


@dataclass(frozen=True)
class Layout:
    """One reading of a batch: it has `size` samples, along `axis` where a member allows it."""

    size: int
    axis: int = 0

    def axis_of(self, array: Tensor | np.ndarray) -> int | None:
        """Return the axis that holds the samples, or `None` for an unbatched member."""
        candidates = (self.axis, 1 - self.axis)
        return next((a for a in candidates if a < array.ndim and array.shape[a] == self.size), None)

    def select(self, batch: Any, samples: Sequence[int]) -> Any:
        """Return a new batch of the given samples, which may repeat."""

        def pick(node: Any) -> Any:
            if isinstance(node, (Tensor, np.ndarray)):
                axis = self.axis_of(node)
                if axis is None:
                    return node
                if isinstance(node, np.ndarray):
                    return node.take(samples, axis)
                return node.index_select(axis, torch.tensor(samples, device=node.device))
            if _is_sample_list(node, self.size):
                return type(node)(node[sample] for sample in samples)
            return node

        return rebuild(batch, pick)


def layouts(batch: Any, loader_size: int | None = None) -> list[Layout]:
    """Return the plausible readings of a batch, the likeliest first."""
    shapes = list(_shapes(batch))
    votes = Counter(Layout(shape[0]) for shape in shapes if shape)
    votes.update(Layout(shape[1], axis=1) for shape in shapes if len(shape) > 1)

    def likelihood(layout: Layout) -> tuple[bool, int, bool]:
        explained = sum(layout.size in shape[: layout.axis + 1] for shape in shapes)
        return layout.size == loader_size, explained, layout.axis == 0

    return sorted((layout for layout in votes if layout.size), key=likelihood, reverse=True)


def _shapes(node: Any) -> Iterator[tuple[int, ...]]:
    if isinstance(node, (Tensor, np.ndarray)):
        yield tuple(node.shape)
    elif type(node) in (list, tuple) and _is_sample_list(node, len(node)) and _is_ragged(node):
        yield (len(node),)
    else:
        for _, child in members(node) or ():
            yield from _shapes(child)


def _is_sample_list(node: Any, size: int) -> bool:
    """Tell a list of samples from a list of fields that happens to be as long."""
    if type(node) not in (list, tuple) or len(node) != size or len(set(map(type, node))) != 1:
        return False
    return not all(size in shape[:1] for item in node for shape in list(_shapes(item)) or [()])


def _is_ragged(items: Sequence[Any]) -> bool:
    """Say whether the items cannot be fields of one batch."""
    shapes = [shape for item in items for shape in _shapes(item)]
    if not shapes:
        return True
    same_rank = len({len(shape) for shape in shapes}) == 1
    return len({shape[:1] for shape in shapes}) > 1 and (same_rank or members(items[0]) is not None)
