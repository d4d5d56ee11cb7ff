"""Parameters that get gradients, which no optimizer applies."""

from collections.abc import Collection
from dataclasses import dataclass

from torch.optim import Optimizer

from lightning_guard.checks.update.verdict import Reason, Verdict
from lightning_guard.checks.update.weights.sample import (
    ELEMENTS,
    Numbers,
    PendingNorms,
    arrived,
    gradients_of,
    is_trainable,
    request,
    sample,
)
from lightning_guard.engine.host import Host
from lightning_guard.engine.readback import PendingRead


@dataclass
class _Wait:
    since: int
    until: int
    weights: Numbers


class Unoptimized:
    """One that has changed by other means is trained by copying, or by an optimizer of its own."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._waits: dict[str, _Wait] = {}
        self._changed: set[str] = set()
        self._unread: tuple[int, PendingNorms, PendingRead] | None = None

    def look(self, now: int, stepped: Collection[Optimizer]) -> None:
        held = _held_by(stepped)
        loose = {
            name: parameter
            for name, parameter in self._host.module.named_parameters()
            if id(parameter) not in held and name not in self._changed and is_trainable(parameter)
        }
        self.read()
        self._waits = {name: wait for name, wait in self._waits.items() if name in loose}
        if gradients := gradients_of(loose):
            norms = PendingNorms.of(self._host, gradients)
            self._unread = now, norms, request(self._host, [sample(loose[n]) for n in norms.names])

    def read(self) -> None:
        if self._unread is not None:
            (now, norms, samples), self._unread = self._unread, None
            rows = arrived(samples).reshape(-1, ELEMENTS)
            for (name, norm), weights in zip(norms.read().items(), rows, strict=True):
                wait = self._waits.get(name)
                if wait and wait.weights.tobytes() != weights.tobytes():
                    self._changed.add(name)
                    del self._waits[name]
                elif norm != 0:
                    self._waits.setdefault(name, _Wait(now, now, weights)).until = now

    def verdicts(self, least: float, least_in_optimizer: float) -> list[Verdict]:
        """Return those that have waited long enough. An optimizer may only be slow to begin."""
        if not self._waits:
            return []
        host, named = self._host, dict(self._host.module.named_parameters())
        held = _held_by(host.optimizers)
        strays = len(held - set(map(id, named.values())))
        lengths = {n: wait.until - wait.since for n, wait in self._waits.items() if n in named}
        lasting = {
            Reason.IN_NO_OPTIMIZER: [
                n for n, length in lengths.items() if id(named[n]) not in held and length >= least
            ],
            Reason.NEVER_STEPPED: [
                n
                for n, length in lengths.items()
                if id(named[n]) in held and length >= least_in_optimizer
            ],
        }
        empty = sum(not group["params"] for each in host.optimizers for group in each.param_groups)
        clues = {"stray_tensors": strays, "empty_groups": empty}
        return [
            Verdict(
                reason, names, figures={"updates": min(map(lengths.__getitem__, names)), **clues}
            )
            for reason, names in lasting.items()
            if names
        ]


def _held_by(optimizers: Collection[Optimizer]) -> set[int]:
    return {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
