"""Follow a run's DataLoaders: their workers, their channels and their prefetch queues."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_guard.checks.memory.holders.census import IN_WORKER, Tier, take_census
from lightning_guard.checks.memory.holders.containers import attributes
from lightning_guard.checks.memory.holders.inspection import Inspections, SearchPlan
from lightning_guard.checks.memory.sample.worker_channel import (
    PATIENCE_SECONDS,
    Channel,
    StartChannel,
)
from lightning_guard.compat.dataloader import around_new_iterators
from lightning_guard.compat.patching import replaced
from lightning_guard.compat.tensors import stored_values
from lightning_guard.engine.batches.tree import leaves
from lightning_guard.engine.host import Host
from lightning_guard.findings.fields import Phase

_NAMES: dict[Phase, str] = {
    "train": "train_dataloader",
    "validation": "val_dataloader",
    "test": "test_dataloader",
    "predict": "predict_dataloader",
}


class Worker(NamedTuple):
    """A child process of a loader. Those that were started together are a family."""

    phase: Phase
    family: object
    channel: Channel


class Loaders:
    """The loaders of one `fit`, `validate`, `test` or `predict`."""

    def __init__(self) -> None:
        self.workers: dict[int, Worker] = {}
        self.copyable = 0
        """The bytes that forked workers will copy if they read all of their dataset."""
        self._loaders: dict[Phase, list[Any]] = {}
        self._wrappers: dict[Phase, ExitStack] = {}
        self._arriving: Phase | None = None

    def adopt(self, phase: Phase, loader: Any) -> None:
        """Take note of a loader that Lightning is about to use."""
        if phase != self._arriving:
            # A reload. Holding on to the old loaders would keep their persistent workers alive.
            self._release(phase)
            self._arriving = phase
        loaders = self._loaders.setdefault(phase, [])
        name = _name(phase, len(loaders))
        loaders.append(loader)
        for inner in (loader, *attributes(loader).values()):
            if isinstance(inner, DataLoader) and inner.num_workers > 0:
                self.copyable = max(self.copyable, _copyable(inner))
                start = partial(self._start_workers, inner, phase, name)
                wrappers = self._wrappers.setdefault(phase, ExitStack())
                wrappers.enter_context(around_new_iterators(inner, start))

    def settle(self) -> None:
        """Let the next loader that is adopted replace those of its phase, and not join them."""
        self._arriving = None

    def close(self) -> None:
        for phase in list(self._loaders):
            self._release(phase)
        self._forget(set(self.workers))

    def named(self) -> Iterator[tuple[str, Any]]:
        for phase, loaders in self._loaders.items():
            yield from ((_name(phase, n), loader) for n, loader in enumerate(loaders))

    def families(self) -> list[list[int]]:
        """Return the pids of the live workers by family. Any other child is a family of one."""
        pids = _children()
        self._forget(self.workers.keys() - pids)
        families: dict[object, list[int]] = {}
        for pid in sorted(pids):
            key = self.workers[pid].family if pid in self.workers else pid
            families.setdefault(key, []).append(pid)
        return list(families.values())

    def inspect(self, pids: Iterable[int], plan: SearchPlan | None = None) -> Inspections:
        """Ask workers for a census. Those that do not answer are left out."""
        channels = {pid: self.workers[pid].channel for pid in pids if pid in self.workers}
        for channel in channels.values():
            channel.ask(plan)
        deadline = monotonic() + PATIENCE_SECONDS
        return {pid: found for pid, each in channels.items() if (found := each.answer(deadline))}

    def samples(self, phase: Phase | None = None) -> int:
        """Return how many samples one phase's datasets have, or all. A stream counts as 0."""
        loaders = (x for p, some in self._loaders.items() if phase in (p, None) for x in some)
        return sum(_length(getattr(x, "dataset", None)) for x in loaders)

    def queued_bytes(self, host: Host, batch: Any, index: int) -> int:
        """Return workers x prefetch x batch bytes for the loaders that gave this batch."""
        phase = host.phase
        loaders = self._loaders.get(phase, [])
        if not any(getattr(loader, "num_workers", 0) for loader in loaders):
            return 0
        if phase == "train":
            return _queued(host.loaders(phase), batch)
        return _queued(loaders[index], batch)

    def _start_workers(
        self, loader: DataLoader[Any], phase: Phase, name: str, make_iterator: Callable[[], Any]
    ) -> Any:
        self.settle()
        if isinstance(loader.worker_init_fn, StartChannel):  # one loader serves two phases
            return make_iterator()
        earlier = {pid for family in self.families() for pid in family}
        try:
            channels = [Channel() for _ in range(loader.num_workers)]
        except OSError:  # out of descriptors: the loader needs the last ones more than we do
            return make_iterator()
        start = StartChannel(loader.worker_init_fn, name, [channel.far_end for channel in channels])
        try:
            with replaced(loader, "worker_init_fn", start):
                return make_iterator()
        finally:
            for channel in channels:
                channel.far_end.close()
            new = [p for p in multiprocessing.active_children() if p.pid not in earlier]
            # Names end in a running number, which gives the order in which they were made.
            new.sort(key=lambda process: (len(process.name), process.name))
            for process, channel in zip(new, channels, strict=False):
                self.workers[process.pid or 0] = Worker(phase, start, channel)

    def _release(self, phase: Phase) -> None:
        self._loaders.pop(phase, None)
        self._wrappers.pop(phase, ExitStack()).close()

    def _forget(self, pids: set[int]) -> None:
        for pid in pids:
            self.workers.pop(pid).channel.close()


def _name(phase: Phase, index: int) -> str:
    return f"{_NAMES[phase]}[{index}]" if index else _NAMES[phase]


def _children() -> set[int]:
    return {child.pid for child in multiprocessing.active_children() if child.pid}


def _copyable(loader: DataLoader[Any]) -> int:
    census = take_census([("dataset", loader.dataset, Tier.DATA)], IN_WORKER)
    return loader.num_workers * sum(holding.own["pages"] for holding in census.values())


def _length(dataset: Any) -> int:
    try:
        return len(dataset)
    except Exception:  # no length, or none yet
        return 0


def _queued(loaders: Any, batch: Any) -> int:
    """Walk combined loaders and their batch in step."""
    if isinstance(loaders, Mapping) and isinstance(batch, Mapping):
        return sum(_queued(loader, batch.get(key)) for key, loader in loaders.items())
    if isinstance(loaders, (list, tuple)) and isinstance(batch, (list, tuple)):
        return sum(_queued(*pair) for pair in zip(loaders, batch, strict=False))
    if not isinstance(loaders, DataLoader):
        return 0
    size = sum(
        stored_values(leaf).nbytes if isinstance(leaf, Tensor) else leaf.nbytes
        for _, leaf in leaves(batch)
        if isinstance(leaf, (Tensor, np.ndarray))
    )
    return loaders.num_workers * (loaders.prefetch_factor or 0) * size
