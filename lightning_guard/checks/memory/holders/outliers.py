"""Find the few large things in a large container, which a sample of its items would miss."""

import gc
import itertools
import math
import mmap
import types
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from lightning_guard.checks.memory.holders import containers

_LARGE = 4096
_DEPTH = 4
_RUN = 32  # neighbours in a container mostly share their pages
_LONGEST_GAP = 2048  # the items that other workers read
_SHARED = (type, types.ModuleType, types.FunctionType, types.CodeType)
_SMALL = frozenset({int, float, bool, type(None)})


class Sieve:
    """Goes through a container's items without adding up their sizes, which is far quicker.

    Args:
        objects: How many it may touch.
        page_bytes: How much memory those may lie in. Beside a fork, each touched page is copied.
        known: The `id`s of objects that have been counted elsewhere.
    """

    def __init__(self, objects: int, page_bytes: float, known: Container[int]) -> None:
        self._most_objects, self._most_pages = objects, page_bytes / mmap.PAGESIZE
        self._known = known
        self._pages: set[int] = set()
        self.objects = 0

    @property
    def page_bytes(self) -> int:
        return len(self._pages) * mmap.PAGESIZE

    def sift(self, container: Any, base: Any) -> tuple[list[tuple[list[Any], float]], float]:
        """Return the large objects under some of the items, and what share of the items that is.

        The objects come in groups, each with the number of like objects that one stands for.
        """
        # Some of the allowance is for the containers that come later.
        objects = (self.objects + 3 * self._most_objects) / 4
        pages = (len(self._pages) + 3 * self._most_pages) / 4
        size, start, groups = base.__len__(container), 0, []
        if base in (list, tuple):
            # Items that are read in order grow at the front, too close together for a spread.
            half = (self.objects + objects) / 2, (len(self._pages) + pages) / 2
            large, start = self._scan(_in_order(container, base), *half, patience=_LONGEST_GAP)
            groups.append((large, 1.0))
            runs = _spread(container, base, start)
        else:
            runs = _in_order(container, base)
        large, done = self._scan(runs, objects, pages, patience=size)
        groups.append((large, (size - start) / (done or 1)))
        return groups, (start + done) / size

    def _scan(
        self, runs: Iterator[list[Any]], objects: float, pages: float, patience: int
    ) -> tuple[list[Any], int]:
        """Stop at either allowance, or after `patience` items with nothing large."""
        found: dict[int, Any] = {}
        done = last_find = 0
        with suppress(RuntimeError):  # another thread has changed the container
            for run in runs:
                done += len(run)
                if large := self.large_under(run):
                    found |= large
                    last_find = done
                is_spent = self.objects > objects or len(self._pages) > pages
                if is_spent or done - last_find > patience:
                    break
        return list(found.values()), done

    def large_under(self, level: list[Any]) -> dict[int, Any]:
        """Return by `id` the large things among some objects, or a few references below them."""
        found: dict[int, Any] = {}
        for _ in range(_DEPTH):
            self.objects += len(level)
            self._pages.update([id(value) // mmap.PAGESIZE for value in level])
            inner: dict[int, Any] = {}
            for value in level:
                kind: Any = type(value)
                if kind in _SMALL or id(value) in self._known or issubclass(kind, _SHARED):
                    continue
                (found if _may_be_large(value, kind) else inner)[id(value)] = value
            level = gc.get_referents(*(x for x in inner.values() if type(x) is not Tensor))
        return found


def _may_be_large(value: Any, kind: type) -> bool:
    if kind in containers.ATOMS or kind in containers.CONTAINERS:
        return bool(value.__sizeof__() >= _LARGE)
    if issubclass(kind, Tensor):
        return bool(value.grad_fn or value.numel() * value.element_size() >= _LARGE)
    if issubclass(kind, np.ndarray):
        return bool(value.nbytes >= _LARGE)
    return containers.shallow_size(value) >= _LARGE or containers.is_opaque(value)


def _in_order(container: Any, base: Any) -> Iterator[list[Any]]:
    items = containers.values(container, base)
    while run := list(itertools.islice(items, _RUN)):
        yield run


def _spread(container: Any, base: Any, start: int) -> Iterator[list[Any]]:
    """Yield the items from `start` on, so that any first few runs are spread evenly."""
    count = -(-(base.__len__(container) - start) // _RUN)
    stride = next(n for n in itertools.count(int(0.618 * count)) if math.gcd(n, count) == 1)
    for first in (start + n * stride % count * _RUN for n in range(count)):
        yield list(base.__getitem__(container, slice(first, first + _RUN)))
