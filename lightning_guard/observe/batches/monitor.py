"""Read the first batches that each worker of each rank delivers."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from lightning_guard.engine.batches.dataset_rows import loaders_by_place
from lightning_guard.engine.batches.splits import Loader
from lightning_guard.engine.batches.tree import members
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.schedule import is_power_of_two
from lightning_guard.observe.batches.fingerprints import Fingerprints, fingerprints_of
from lightning_guard.observe.batches.generators import PostingCollate
from lightning_guard.observe.worker_start import wrapped_for_workers

_MOST_BATCHES = 64
_MOST_SAMPLES = 4096
_RANKS_IN_FULL, _FEW_ROUNDS = 8, 4
"""The other ranks send only their first batches, and none of their samples."""


class BatchSource(NamedTuple):
    """A process that loads batches. `worker` is set only if several read an iterable dataset."""

    rank: int
    worker: int | None


class Deliveries(NamedTuple):
    """The first batches of one training loader, from all ranks.

    Attributes:
        is_stream: Its dataset is iterable.
        is_shuffled: Neighbouring rows, which may have members in common, do not travel together.
        has_passes: It goes through its data once an epoch, and does not draw from it for ever.
        shared_generators: The random generators that had the same states in several of rank
            zero's `workers`.
    """

    batches: dict[BatchSource, list[Fingerprints]]
    is_stream: bool
    is_shuffled: bool
    has_passes: bool
    workers: int
    shared_generators: dict[str, list[int]]


class DeliveryMonitor(Monitor):
    """Observes `Deliveries` on rank zero, the 1st, 2nd, 4th... time that loaders are made."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._read: dict[str, list[Fingerprints | None]] | None = None
        self._collates: dict[int, PostingCollate] = {}
        self._wrappers = ExitStack()
        self._openings = self._batches = 0
        self._has_read_batch = self._has_compared = False

    @property
    def has_judged(self) -> bool:
        return self._has_compared or not self._has_several_sources

    def loader_opened(self, loader: Any) -> None:
        if self.host.phase != "train":
            return
        if self._read is None:
            self._open()
        # The workers of a stream may share a seed on purpose, to shuffle alike before they split.
        if self._read is not None and _workers(loader) > 1 and not _is_stream(loader):
            wrapper = partial(self._posting, loader)
            self._wrappers.enter_context(wrapped_for_workers(loader, "collate_fn", wrapper))

    def training_started(self) -> None:
        if not self._openings:  # the loaders are an earlier run's
            self._open()

    def batch_moving(self, batch: Any) -> None:
        if self.host.phase == "train":
            self._add(batch)

    def batch_started(self, batch: Any, batch_idx: int) -> None:
        if not self._has_read_batch:
            self._add(batch)

    def batch_ended(self, batch: Any) -> None:
        self._has_read_batch = False
        if self._batches >= _MOST_BATCHES:
            self.epoch_ended()
        if self._read is None:
            self.pause(math.inf)

    def epoch_ended(self) -> None:
        read, self._read = self._read, None
        self.close()
        if read is None:
            return
        host, loaders = self.host, self._loaders
        everyones = self.ranks.collect((host.parallelism.data_rank, self._by_source(read)))
        # Of the ranks that hold parts of one model, the first speaks for all.
        speakers, self._has_compared = dict(reversed(everyones)).values(), True
        for place, loader in loaders.items() if speakers else ():
            batches = {s: each for sent in speakers for s, each in sent.get(place, {}).items()}
            collate = self._collates.pop(id(loader), None)
            deliveries = Deliveries(
                dict(sorted(batches.items())),
                is_stream=_is_stream(loader),
                is_shuffled=getattr(getattr(loader, "sampler", None), "shuffle", True),
                has_passes=host.is_last_batch or host.has_finite_epochs,
                workers=_workers(loader),
                shared_generators=collate.shared() if collate else {},
            )
            self.runner.observe(deliveries)

    def close(self) -> None:
        self._wrappers.close()

    @property
    def _loaders(self) -> dict[str, Any]:
        return dict(loaders_by_place(self.host.loaders("train")))

    @property
    def _has_several_sources(self) -> bool:
        return self.ranks.world_size > 1 or any(_workers(x) > 1 for x in self._loaders.values())

    def _open(self) -> None:
        self._openings += 1
        if is_power_of_two(self._openings):
            self._read, self._batches, self._collates = defaultdict(list), 0, {}

    def _posting(self, loader: Any, collate: Callable[[Any], Any]) -> Callable[[Any], Any]:
        with suppress(RuntimeError):  # no shared memory is left, which is for the loader to report
            collate = self._collates[id(loader)] = PostingCollate(collate, loader.num_workers)
        return collate

    def _add(self, batch: Any) -> None:
        if self._read is None:
            return
        self._has_read_batch, self._batches = True, self._batches + 1
        if not self._has_several_sources:
            return
        if self.host.training_step(0).draws_batches:
            self.runner.not_checked(
                "Workers and ranks are not compared: the step takes `dataloader_iter`.",
                "Run a hundred steps with a step that takes the batch.",
                "drawn_batches",
            )
            return
        for place, loader in self._loaders.items():
            if self.ranks.world_size > 1 or _workers(loader) > 1:
                part = next((node for where, node in _nodes(batch, place) if where == place), None)
                found = fingerprints_of(part, place, Loader.of(loader).size)
                if found and self._batches * len(found.samples) > _MOST_SAMPLES:
                    found = found._replace(samples=[])
                self._read[place].append(found)

    def _by_source(
        self, read: dict[str, list[Fingerprints | None]]
    ) -> dict[str, dict[BatchSource, list[Fingerprints]]]:
        rank, loaders, sent = self.host.rank, self._loaders, {}
        for place, batches in read.items():
            if place in loaders and len(found := list(filter(None, batches))) == len(batches):
                workers = _workers(loaders[place]) if _is_stream(loaders[place]) else 1
                if rank >= _RANKS_IN_FULL:
                    found = [each._replace(samples=[]) for each in found[: _FEW_ROUNDS * workers]]
                sent[place] = {  # workers deliver in turn
                    BatchSource(rank, worker if workers > 1 else None): found[worker::workers]
                    for worker in range(min(workers, len(found)))
                }
        return sent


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
