"""See which dataset rows a DataLoader's batches hold, through its private iterator."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_guard.runtime.overrides import replaced, wrapped

_LONGEST_PREFETCH = 1024


class IndexTap:
    """Passes on a sampler's output as it is, and remembers the latest."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader
        self._name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler = getattr(loader, self._name)
        self._recent: deque[Any] = deque(maxlen=_LONGEST_PREFETCH)
        self._drawn = 0
        self._iterator: Callable[[], Any] = lambda: None

    @staticmethod
    def fits(loader: object) -> bool:
        """Say whether the loader is map-style and yields its batches in the sampler's order."""
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return False
        stock = getattr(DataLoader, "_get_iterator", None)
        is_stock = stock is not None and getattr(type(loader), "_get_iterator", None) is stock
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        # Lightning reads ahead in a loader of unknown length.
        return is_stock and getattr(loader, "in_order", True) and hasattr(sampler, "__len__")

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self._recent.clear()
        self._drawn = 0
        # Not a generator itself: a sampler may draw its seed when `iter` is called.
        return map(self._remember, iter(self._sampler))

    def latest_batch(self) -> Any:
        """Return the sampler's indices for the batch that the loader yielded last."""
        ahead = self._drawn - getattr(self._iterator(), "_num_yielded", 0)
        return self._recent[-ahead - 1] if 0 <= ahead < len(self._recent) else None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Hand the tap to the loader's iterators alone; the loader keeps its own sampler."""
        if (persistent := getattr(self.loader, "_iterator", None)) is not None:
            persistent._index_sampler, self._iterator = self, weakref.ref(persistent)
        try:
            with wrapped(self.loader, "_get_iterator", self._make_iterator):
                yield
        finally:
            if (persistent := getattr(self.loader, "_iterator", None)) is not None:
                persistent._index_sampler = self._sampler

    def _make_iterator(self, make: Callable[[], Any]) -> Any:
        self._sampler = getattr(self.loader, self._name)
        with replaced(self.loader, self._name, self):
            iterator = make()
        self._iterator = weakref.ref(iterator)
        return iterator

    def _remember(self, indices: Any) -> Any:
        self._recent.append(indices.copy() if isinstance(indices, list) else indices)
        self._drawn += 1
        return indices
