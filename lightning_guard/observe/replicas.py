"""Replicas that should hold the same weights."""

import zlib
from operator import or_

import numpy as np

from lightning_guard.checks.update.verdict import Reason, Verdict
from lightning_guard.engine.host import Host
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.readback import QueuedCopy
from lightning_guard.engine.tensors.norms import stacked
from lightning_guard.observe.elements import (
    ELEMENTS,
    arrived,
    checksum,
    is_trainable,
    request,
    sample,
)

_ROUNDING = 1e-5
"""Devices of different makes may round an update differently."""


class Replicas:
    """Each rank sends a digest. Only when those differ twice in a row does it send more."""

    def __init__(self, host: Host, ranks: Ranks) -> None:
        self._host, self._ranks = host, ranks
        self._taken: tuple[list[str], QueuedCopy, QueuedCopy] | None = None
        self._mismatches, self._is_new = 0, False

    def take(self) -> None:
        host = self._host
        own = host.parallelism.unaveraged
        shared = {
            n: p for n, p in host.module.named_parameters() if n not in own and is_trainable(p)
        }
        if shared:
            sums = QueuedCopy(stacked([checksum(p) for p in shared.values()], host.device))
            self._is_new = True
            self._taken = list(shared), sums, request(host, list(map(sample, shared.values())))

    def digest(self) -> int | None:
        """Return that of the weights as last taken, once."""
        is_new, self._is_new = self._is_new, False
        if self._taken is None or not is_new:
            return None
        return zlib.crc32(self._taken[1].on_cpu().numpy().tobytes())

    def verdict(self, digests: set[int | None]) -> Verdict | None:
        """A collective, if the digests differ."""
        if None in digests:
            return None
        self._mismatches = (self._mismatches + 1) * (len(digests) > 1)
        # Then ever more seldom, in case further weights follow.
        if self._taken is None or self._mismatches < 2 or self._mismatches.bit_count() > 1:
            return None
        names, sums, samples = self._taken
        rows = arrived(samples).reshape(-1, ELEMENTS)
        own = dict(zip(names, zip(sums.read(), rows, strict=True), strict=True))
        differences = {}
        for name, (total, theirs) in self._ranks.first(own).items():
            if name in own and own[name][0] != total:
                gap = float(np.abs(own[name][1] - theirs).max() / (np.abs(theirs).max() or 1))
                if gap == 0 or gap > _ROUNDING:  # rounding would show in nearly every element
                    differences[name] = gap
        found = self._ranks.reduce({self._ranks.rank: differences} if differences else {}, or_)
        if not found:
            return None
        largest = max(gap for each in found.values() for gap in each.values())
        differing = list(dict.fromkeys(name for each in found.values() for name in each))
        figures = {"ranks": list(found), "largest_difference": largest}
        return Verdict(Reason.DIFFERENT_WEIGHTS, differing, figures=figures)
