"""Private names of a DataLoader: its iterator, its workers, and the rows of its batches."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from traceback import walk_tb
from types import TracebackType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from lightning_guard.compat.patching import replaced, wrapped
from lightning_guard.compat.private import private

WORKER_LOOP = ("_worker_loop", "fetcher")
"""The function that a DataLoader worker runs, and its local that holds the dataset's iterator."""
WorkersIterator = _MultiProcessingDataLoaderIter
_LONGEST_PREFETCH = 1024


class _Stream:
    """Passes on a sampler's output to one iterator as it is, and remembers the latest."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.iterator: Callable[[], Any] = lambda: None
        self._recent: deque[Any] = deque(maxlen=_LONGEST_PREFETCH)
        self._drawn = 0

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        self._recent.clear()
        self._drawn = 0
        # Not a generator itself: a sampler may draw its seed when `iter` is called.
        return map(self._remember, iter(self.sampler))

    def latest_batch(self, lag: int) -> Any:
        ahead = self._drawn - getattr(self.iterator(), "_num_yielded", 0) + lag
        return self._recent[-ahead - 1] if 0 <= ahead < len(self._recent) else None

    def _remember(self, indices: Any) -> Any:
        self._recent.append(indices.copy() if isinstance(indices, list) else indices)
        self._drawn += 1
        return indices


class IndexTap:
    """Follows a loader's iterators; the loader itself keeps its own sampler.

    Args:
        current_use: Names what the loader is being used for, since it may serve several loops.
    """

    def __init__(self, loader: DataLoader[Any], current_use: Callable[[], str]) -> None:
        self.loader = loader
        self._current_use = current_use
        self._name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._streams: dict[str, _Stream] = {}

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

    def latest_batch(self, lag: int = 0) -> Any:
        """Return the sampler's indices for the batch that the loader yielded `lag` batches ago."""
        stream = self._streams.get(self._use())
        return None if stream is None else stream.latest_batch(lag)

    @contextmanager
    def installed(self) -> Iterator[None]:
        if (persistent := getattr(self.loader, "_iterator", None)) is not None:
            persistent._index_sampler = stream = self._new_stream()
            stream.iterator = weakref.ref(persistent)
        try:
            with wrapped(self.loader, "_get_iterator", self._make_iterator):
                yield
        finally:
            if (persistent := getattr(self.loader, "_iterator", None)) is not None:
                persistent._index_sampler = getattr(self.loader, self._name)

    def _make_iterator(self, make: Callable[[], Any]) -> Any:
        stream = self._new_stream()
        with replaced(self.loader, self._name, stream):
            iterator = make()
        stream.iterator = weakref.ref(iterator)
        return iterator

    def _new_stream(self) -> _Stream:
        self._streams[self._use()] = stream = _Stream(getattr(self.loader, self._name))
        return stream

    def _use(self) -> str:
        return "any" if self.loader.persistent_workers else self._current_use()


@private
def around_new_iterators(
    loader: DataLoader[Any], wrapper: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Wrap the call that makes a loader's iterator, and with it the workers."""
    return wrapped(loader, DataLoader._get_iterator.__name__, wrapper)


def workers_of(iterator: WorkersIterator) -> int:
    """Return how many workers an iterator has that it has not shut down."""
    own = vars(iterator)
    return 0 if own.get("_shutdown") else own.get("_num_workers", 0)


def batch_being_fetched(traceback: TracebackType | None) -> tuple[Any, Any]:
    """Return the indices and the dataset of the innermost iterator that an error has left."""
    for frame, _ in reversed(list(walk_tb(traceback))):
        if frame.f_code.co_name == "_next_data":
            own = vars(frame.f_locals["self"])
            if isinstance(stream := own.get("_index_sampler"), _Stream):
                return stream.latest_batch(lag=-1), own.get("_dataset")
            break
    return None, None
