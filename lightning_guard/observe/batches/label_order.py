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
from lightning_guard.observe.elements import is_plain
from lightning_guard.observe.losses.monitor import LossMonitor
from lightning_guard.observe.losses.steps import StepLosses

_LABELS_PER_BATCH = 64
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
        members = {} if is_capturing(self.host.device) else tensor_leaves(batch)
        for place, member in members.items():
            if is_plain(member) and member.ndim and member.numel() == len(member):
                labels = member.detach().flatten()[:_LABELS_PER_BATCH]
                self._copies[place].append(QueuedCopy(labels.clone()))
        self._batches += 1

    def batch_ended(self, batch: Any) -> None:
        self.pause(self.counts.batches // _GAP_GROWS_EVERY if self._copies else math.inf)

    def epoch_ended(self) -> None:
        self._observe()
        self.runner.remove(self)

    def training_ended(self) -> None:
        self._observe()

    def _observe(self) -> None:
        seen = self._losses.early
        places = set(self._copies if seen else ())
        while seen is not None:
            places &= _places_of_labels(seen)
            seen = seen.earlier
        if len(places) == 1:  # of two that were equal so far, either may be the labels
            [place] = places
            copies = [each.on_cpu() for each in self._copies[place]]
            self.runner.observe(LabelOrder(place, torch.cat(copies), len(copies)))


def _places_of_labels(seen: StepLosses) -> set[str]:
    """Return the places of the batch's tensors that a loss was given as its classes."""
    calls = [call for call in seen.calls if call.kind != "distance" and "target" in call]
    given = [call["classes" if "classes" in call else "target"].flatten().float() for call in calls]
    members = {place: copy.on_cpu().flatten().float() for place, copy in seen.members.items()}
    return {place for place, member in members.items() if any(map(member.equal, given))}


def _is_sequential(loader: Any) -> bool:
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    is_unshuffled = isinstance(sampler, DistributedSampler) and not sampler.shuffle
    return is_unshuffled or isinstance(sampler, SequentialSampler)
