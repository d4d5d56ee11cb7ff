"""Read the first batches of an epoch."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_guard.checks.update.data.repeats import Loading, Source, repeats
from lightning_guard.checks.update.epochs import has_finite_epochs
from lightning_guard.checks.update.verdict import Keep, Reason, Verdict
from lightning_guard.compat.dataloader import around_new_iterators
from lightning_guard.compat.patching import replaced
from lightning_guard.engine.batches.dataset_rows import loaders_by_place
from lightning_guard.engine.batches.splits import Loader
from lightning_guard.engine.batches.tree import members
from lightning_guard.engine.host import Host
from lightning_guard.engine.ranks import Ranks
from lightning_guard.observe.batches.fingerprints import Fingerprints, fingerprints_of
from lightning_guard.observe.batches.generators import PostingCollate

_MOST_BATCHES = 64
_MOST_SAMPLES = 4096
_RANKS_IN_FULL, _FEW_ROUNDS = 8, 4
"""The other ranks send only their first batches, and none of their samples."""

_Sent = dict[str, dict[Source, list[Fingerprints]]]


class Readings:
    """Reads the first training loaders and, of those that are made anew, the 2nd, 4th and so on."""

    def __init__(self, host: Host, ranks: Ranks, keep: Keep) -> None:
        self.has_compared = False
        self._host, self._ranks, self._keep = host, ranks, keep
        self._reading: Reading | None = None
        self._openings, self._has_read_batch = 0, False

    @property
    def is_busy(self) -> bool:
        return self._reading is not None

    def loader_opened(self, loader: Any) -> None:
        if self._reading is None:
            self._open()
        if self._reading:
            self._reading.tap(loader)

    def training_started(self) -> None:
        if not self._openings:  # the loaders are an earlier run's
            self._open()

    def batch_moving(self, batch: Any) -> None:
        if self._reading:
            self._read(self._reading, batch)
            self._has_read_batch = True

    def batch_started(self, batch: Any) -> None:
        if self._reading and not self._has_read_batch:
            self._read(self._reading, batch)

    def batch_ended(self) -> None:
        self._has_read_batch = False
        if self._reading and self._reading.batches >= _MOST_BATCHES:
            self.end()

    def end(self) -> None:
        """A collective."""
        reading = self._reading
        self.close()
        if reading:
            self._keep(reading.verdicts())
            self.has_compared = True

    def close(self) -> None:
        if self._reading:
            self._reading.close()
            self._reading = None

    def _open(self) -> None:
        self._openings += 1
        if self._openings.bit_count() == 1:
            self._reading = Reading(self._host, self._ranks)

    def _read(self, reading: "Reading", batch: Any) -> None:
        if reading.batches or not self._host.training_step(0).draws_batches:
            reading.add(batch)
        elif reading.has_several_sources:
            self._keep([Verdict(Reason.DRAWN_BATCHES)])


class Reading:
    """Begins when new training loaders are opened, and ends within their first epoch."""

    def __init__(self, host: Host, ranks: Ranks) -> None:
        self.batches = 0
        self._host, self._ranks = host, ranks
        self._read: dict[str, list[Fingerprints | None]] = defaultdict(list)
        self._collates: dict[int, PostingCollate] = {}
        self._taps = ExitStack()

    def tap(self, loader: Any) -> None:
        def make_iterator(make: Callable[[], Any]) -> Any:
            try:
                collate = PostingCollate(loader.collate_fn, loader.num_workers)
            except RuntimeError:  # no shared memory is left, which is for the loader to report
                return make()
            self._collates[id(loader)] = collate
            with replaced(loader, "collate_fn", collate):
                return make()

        # The workers of a stream may share a seed on purpose, to shuffle alike before they split.
        if _workers(loader) > 1 and not _is_stream(loader):
            self._taps.enter_context(around_new_iterators(loader, make_iterator))

    @property
    def has_several_sources(self) -> bool:
        loaders = loaders_by_place(self._host.loaders("train"))
        return self._ranks.world_size > 1 or any(_workers(loader) > 1 for _, loader in loaders)

    def close(self) -> None:
        self._taps.close()

    def add(self, batch: Any) -> None:
        self.batches += 1
        for place, loader in loaders_by_place(self._host.loaders("train")):
            if self._ranks.world_size > 1 or _workers(loader) > 1:
                part = next((node for where, node in _nodes(batch, place) if where == place), None)
                found = fingerprints_of(part, place, Loader.of(loader).size)
                if found and self.batches * len(found.samples) > _MOST_SAMPLES:
                    found = found._replace(samples=[])
                self._read[place].append(found)

    def verdicts(self) -> list[Verdict]:
        """A collective."""
        loaders, verdicts = dict(loaders_by_place(self._host.loaders("train"))), []
        repeated = self._ranks.consult(
            (self._host.parallelism.data_rank, self._sent(loaders)),
            lambda everyones: [self._repeats(everyones, loaders)] * len(everyones),
        )
        for place, loader in loaders.items():
            if verdict := repeated.get(place) or self._in_workers(loader):
                verdict.figures["is_stream"] = _is_stream(loader)
                verdicts.append(verdict)
        return verdicts

    def _repeats(
        self, everyones: list[tuple[int, _Sent]], loaders: dict[str, Any]
    ) -> dict[str, Verdict | None]:
        # Of the ranks that hold parts of one model, the first speaks for all.
        speakers, found = dict(reversed(everyones)).values(), {}
        has_passes = self._host.is_last_batch or has_finite_epochs(self._host)
        for place, loader in loaders.items():
            delivered = {s: each for sent in speakers for s, each in sent.get(place, {}).items()}
            is_shuffled = getattr(getattr(loader, "sampler", None), "shuffle", True)
            loading = Loading(_is_stream(loader), is_shuffled, has_passes)
            found[place] = repeats(dict(sorted(delivered.items())), loading)
        return found

    def _sent(self, loaders: dict[str, Any]) -> _Sent:
        rank, sent = self._host.rank, {}
        for place, read in self._read.items():
            if place in loaders and len(found := list(filter(None, read))) == len(read):
                workers = _workers(loaders[place]) if _is_stream(loaders[place]) else 1
                if rank >= _RANKS_IN_FULL:
                    found = [each._replace(samples=[]) for each in found[: _FEW_ROUNDS * workers]]
                sent[place] = {  # workers deliver in turn
                    Source(rank, worker if workers > 1 else None): found[worker::workers]
                    for worker in range(min(workers, len(found)))
                }
        return sent

    def _in_workers(self, loader: Any) -> Verdict | None:
        collate = self._collates.get(id(loader))
        for place, workers in (collate.shared() if collate else {}).items():
            figures = {
                "generator": place,
                "repeating": [[Source(self._host.rank, worker)._asdict() for worker in workers]],
                "wasted_share": (len(workers) - 1) / loader.num_workers,
            }
            return Verdict(Reason.SAME_GENERATOR, figures=figures)
        return None


def _workers(loader: Any) -> int:
    is_in_turn = isinstance(loader, DataLoader) and getattr(loader, "in_order", True)
    return max(getattr(loader, "num_workers", 1), 1) if is_in_turn else 1


def _is_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), IterableDataset)


def _nodes(node: Any, goal: str, place: str = "batch") -> Iterator[tuple[str, Any]]:
    """Yield the parts of a batch that lie on the way to a place."""
    yield place, node
    for suffix, child in members(node) or ():
        if goal.startswith(place + suffix):
            yield from _nodes(child, goal, place + suffix)
