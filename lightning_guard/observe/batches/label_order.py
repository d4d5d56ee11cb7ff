"""Follow the labels that a loader without shuffling delivers in its first epoch."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler, SequentialSampler

from lightning_guard.compat.devices import is_capturing
from lightning_guard.engine.batches.tree import tensor_leaves
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.readback import QueuedCopy
from lightning_guard.engine.runner import Runner
from lightning_guard.observe.losses.calls import is_plain
from lightning_guard.observe.losses.monitor import LossMonitor

_MOST_LABELS = 64
"""Of each batch."""
_GAP_GROWS_EVERY, _READS_PER_OBSERVATION = 16, 64


class LabelOrder(NamedTuple):
    """The classes that a loss was given, in the order of their delivery, from so many batches."""

    place: str
    labels: Tensor
    batches: int


class LabelMonitor(Monitor):
    """Observes a `LabelOrder` at the end of the first epoch, and now and then in a long one."""

    def __init__(self, runner: Runner, losses: LossMonitor) -> None:
        super().__init__(runner)
        self._losses, self._batches = losses, 0
        self._copies: dict[str, list[QueuedCopy]] = defaultdict(list)

    def batch_started(self, batch: Any, batch_idx: int) -> None:
        if not self._batches and not _is_sequential(self.host.loaders("train")):
            self.runner.remove(self)
            return
        if self._batches % _READS_PER_OBSERVATION == 0:
            self._observe()
        for place, member in tensor_leaves(batch).items():
            if (
                is_plain(member)
                and member.ndim
                and member.numel() == len(member)
                and not is_capturing(self.host.device)
            ):
                self._copies[place].append(
                    QueuedCopy(member.detach().flatten()[:_MOST_LABELS].clone())
                )
        self._batches += 1

    def batch_ended(self, batch: Any) -> None:
        self.pause(self.counts.batches // _GAP_GROWS_EVERY if self._copies else math.inf)

    def epoch_ended(self) -> None:
        self._observe()
        self.runner.remove(self)

    def training_ended(self) -> None:
        self._observe()

    def _observe(self) -> None:
        places, seen = set(self._copies), self._losses.early
        if seen is None:
            return
        while seen is not None:
            targets = [
                each.read("classes") if each.classes else each.read("target")
                for each in seen.calls
                if each.kind != "distance"
            ]
            members = {place: each.flatten().float() for place, each in seen.members.items()}
            given = [each.flatten().float() for each in targets if each is not None]
            places &= {place for place, each in members.items() if any(map(each.equal, given))}
            seen = seen.earlier
        if len(places) == 1:  # of two that were equal so far, either may be the labels
            copies = self._copies[place := places.pop()]
            self.runner.observe(
                LabelOrder(place, torch.cat([x.on_cpu() for x in copies]), len(copies))
            )


def _is_sequential(loader: Any) -> bool:
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    return isinstance(sampler, SequentialSampler) or (
        isinstance(sampler, DistributedSampler) and not sampler.shuffle
    )
