"""Compare the weights of DDP's replicas."""

import zlib
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.readback import QueuedCopy
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.schedule import is_power_of_two, is_sampled
from lightning_guard.engine.tensors.norms import stacked
from lightning_guard.observe.elements import PendingCopy, checksum, is_trainable, request_elements
from lightning_guard.observe.parameters import ParameterIndex


class ReplicaGaps(NamedTuple):
    """The parameters whose checksums differ from rank zero's.

    Attributes:
        gaps: By rank and parameter, the largest difference among some elements, over the largest
            of them. It is 0 if those elements are all the same.
    """

    model: ParameterIndex
    gaps: dict[int, dict[str, float]]


class ReplicaMonitor(Monitor):
    """Observes `ReplicaGaps`. Each rank sends a digest, and more only if those differ twice."""

    def __init__(self, runner: Runner, model: ParameterIndex) -> None:
        super().__init__(runner)
        self._model, self._mismatches = model, 0
        self._unread: tuple[QueuedCopy, PendingCopy] | None = None

    def batch_ended(self, batch: Any) -> None:
        host = self.host
        updates, rest = divmod(self.counts.batches, host.accumulation)
        if rest or not is_sampled(updates):
            return
        self.training_ended()
        parallelism = host.parallelism
        are_alike = parallelism.is_replicated and not parallelism.may_drift
        if are_alike and is_sampled(updates, is_in_doubt=False):
            named, own = host.module.named_parameters(), parallelism.unaveraged
            shared = {name: p for name, p in named if name not in own and is_trainable(p)}
            sums = QueuedCopy(stacked([checksum(p) for p in shared.values()], host.device))
            self._unread = sums, request_elements(host, shared)

    def training_ended(self) -> None:
        if self._unread is None:
            return
        (sums, samples), self._unread, ranks = self._unread, None, self.ranks
        are_equal = ranks.are_equal(zlib.crc32(sums.on_cpu().numpy().tobytes()))
        self._mismatches = 0 if are_equal else self._mismatches + 1
        # Then ever less often, in case further weights follow.
        if self._mismatches < 2 or not is_power_of_two(self._mismatches):
            return
        rows = samples.read()
        own = dict(zip(rows, zip(sums.read(), rows.values(), strict=True), strict=True))
        gaps = {
            name: float(np.abs(rows[name] - theirs).max() / (np.abs(theirs).max() or 1))
            for name, (total, theirs) in ranks.first(own).items()
            if name in own and own[name][0] != total
        }
        self.runner.observe(ReplicaGaps(self._model, ranks.reduce({ranks.rank: gaps}, or_)))
