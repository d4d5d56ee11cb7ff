"""Name the dataset rows behind a finding's samples."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple, get_args
from weakref import WeakKeyDictionary

from torch.utils.data import Subset, default_collate

from lightning_guard.compat.dataloader import IndexTap, batch_being_fetched
from lightning_guard.compat.patching import replaced
from lightning_guard.engine.batches.splits import Loader
from lightning_guard.engine.batches.tree import leaves
from lightning_guard.engine.host import Host
from lightning_guard.findings.fields import Phase, json_safe

_MOST_COMBINED = 64
"""A longer list is no collection of loaders, but a list of batches."""
_FINDERS: "WeakKeyDictionary[Host, RowFinder]" = WeakKeyDictionary()


class Bookmark(NamedTuple):
    """A phase, and the indices of each tap's batch at one moment in it."""

    phase: Phase
    indices: dict[IndexTap, Any]


class Rows(NamedTuple):
    """Indices of the loader's dataset.

    Attributes:
        of_batch: All the batch's, if a `collate_fn` may reorder it.
        underlying: The same rows in the dataset beneath, if the loader's is a `Subset`.
    """

    indices: list[Any]
    of_batch: list[Any] | None = None
    underlying: list[Any] | None = None


class RowFinder:
    """Records the indices that each loader draws, after the host has added its sampler."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._taps: dict[int, tuple[IndexTap, ExitStack]] = {}
        self._bookmark: Bookmark | None = None
        self._users = 0
        for phase in get_args(Phase):  # a host may keep loaders from an earlier run
            for _, loader in self._loaders(phase):
                self.tap(loader)

    @classmethod
    @contextmanager
    def shared(cls, host: Host) -> Iterator["RowFinder"]:
        """Let all checks use one, because a persistent worker's loader can take only one tap."""
        finder = _FINDERS[host] = _FINDERS.get(host) or cls(host)
        finder._users += 1
        try:
            yield finder
        finally:
            finder._users -= 1
            if not finder._users:
                del _FINDERS[host]
                finder._release(keep=set())

    def tap(self, loader: Any) -> None:
        with self._host.outputs.tolerating("could not follow a loader's rows"):
            if IndexTap.fits(loader) and id(loader) not in self._taps:
                tap, stack = IndexTap(loader, lambda: self._host.phase), ExitStack()
                stack.enter_context(tap.installed())
                self._taps[id(loader)] = tap, stack

    def release_replaced_loaders(self) -> None:
        """Let go of loaders that were reloaded, so that their workers can exit."""
        if len(self._taps) > 1:
            self._release(
                keep={id(x) for phase in get_args(Phase) for _, x in self._loaders(phase)}
            )

    def bookmark(self) -> Bookmark:
        lag, taps = self._host.loader_lag, (tap for tap, _ in self._taps.values())
        return Bookmark(
            self._host.phase, {} if lag is None else {tap: tap.latest_batch(lag) for tap in taps}
        )

    def as_at(self, bookmark: Bookmark | None) -> AbstractContextManager[None]:
        """Answer for an earlier batch, as if it were the current one."""
        return replaced(self, "_bookmark", bookmark)

    def batch_size(self, dataloader_idx: int | None) -> int | None:
        """Return how many samples the loader put in the current batch, as far as it tells."""
        tap = self._tap_behind(dataloader_idx, "")
        indices = self._indices(tap) if tap else None
        if isinstance(indices, list):
            return len(indices)
        loaders = self._current_loaders()[dataloader_idx or 0 :]
        return Loader.of(loaders[0][1]).size if loaders else None

    def rows_of(
        self, samples: list[int], batch_size: int | None, place: str, dataloader_idx: int | None
    ) -> Rows | None:
        """Return the rows behind some samples of the current batch, whose member `place` is bad."""
        tap = self._tap_behind(dataloader_idx, place)
        if tap is None or (indices := self._indices(tap)) is None:
            return None
        if not isinstance(indices, list):  # the dataset's items are whole batches
            return Rows([indices], None, _through_subsets(tap.loader.dataset, [indices]))
        if len(indices) != batch_size:
            return None
        loader = tap.loader
        may_reorder = loader.batch_sampler is not None and loader.collate_fn is not default_collate
        rows = [indices[sample] for sample in samples]
        return Rows(rows, indices if may_reorder else None, _through_subsets(loader.dataset, rows))

    def _tap_behind(self, dataloader_idx: int | None, place: str) -> IndexTap | None:
        loaders = self._current_loaders()
        if dataloader_idx is not None:
            loaders = loaders[dataloader_idx : dataloader_idx + 1]
        elif len(loaders) > 1:  # combined: the batch has the loaders' own structure
            loaders = [(prefix, loader) for prefix, loader in loaders if place.startswith(prefix)]
        entry = self._taps.get(id(loaders[0][1])) if len(loaders) == 1 else None
        return entry[0] if entry else None

    def _indices(self, tap: IndexTap) -> Any:
        if self._bookmark:
            return json_safe(self._bookmark.indices.get(tap))
        return None if (lag := self._host.loader_lag) is None else json_safe(tap.latest_batch(lag))

    def _current_loaders(self) -> list[tuple[str, Any]]:
        return self._loaders((self._bookmark or self._host).phase)

    def _loaders(self, phase: Phase) -> list[tuple[str, Any]]:
        return loaders_by_place(self._host.loaders(phase))

    def _release(self, keep: set[int]) -> None:
        for key in self._taps.keys() - keep:
            self._taps.pop(key)[1].close()


def loaders_by_place(loaders: Any) -> list[tuple[str, Any]]:
    """Return each of a phase's loaders with the place that its part has in a combined batch."""
    is_collection = isinstance(loaders, (dict, list, tuple)) and len(loaders) <= _MOST_COMBINED
    return list(leaves(loaders)) if is_collection else [("batch", loaders)]


def rows_being_fetched(error: BaseException) -> Rows | None:
    """Return the rows of the batch on which a loader has raised, if that loader is tapped."""
    indices, dataset = batch_being_fetched(error.__traceback__)
    if (rows := json_safe(indices)) is None:
        return None
    rows = rows if isinstance(rows, list) else [rows]
    return Rows(rows, None, _through_subsets(dataset, rows))


def _through_subsets(dataset: Any, rows: list[Any]) -> list[Any] | None:
    if not (isinstance(dataset, Subset) and all(type(row) is int for row in rows)):
        return None
    rows = json_safe([dataset.indices[row] for row in rows])
    return _through_subsets(dataset.dataset, rows) or rows
