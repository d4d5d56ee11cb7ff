"""Parameters that get gradients, which no optimizer applies."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.checks.update.verdict import Reason, Verdict
from lightning_guard.engine.host import Host
from lightning_guard.engine.readback import QueuedCopy
from lightning_guard.engine.schedule import is_look
from lightning_guard.observe.elements import (
    ELEMENTS,
    Numbers,
    PendingNorms,
    arrived,
    gradients_of,
    is_trainable,
    request,
    sample,
)
from lightning_guard.observe.frozen_parts import Intent
from lightning_guard.observe.parameters import Roster


@dataclass
class _Wait:
    since: int
    until: int
    weights: Numbers
    norm: float


class Unoptimized:
    """One that has changed by other means is trained by copying, or by an optimizer of its own."""

    def __init__(self, host: Host, roster: Roster, intent: Intent) -> None:
        self._host, self._roster, self._intent = host, roster, intent
        self._waits: dict[str, _Wait] = {}
        self._settled: set[str] = set()
        self._unread: tuple[int, PendingNorms, QueuedCopy] | None = None

    @property
    def is_in_doubt(self) -> bool:
        return bool(self._waits)

    def is_due(self, update: int) -> bool:
        return is_look(update, is_in_doubt=self.is_in_doubt)

    def look(self, now: int, named: Mapping[str, Tensor], stepped: Collection[Optimizer]) -> None:
        held = _held_by(stepped)
        loose = {
            name: parameter
            for name, parameter in named.items()
            if id(parameter) not in held and name not in self._settled and is_trainable(parameter)
        }
        self._read()
        if now == 0:  # what was counted in batches is now counted in updates
            self._waits = {}
        self._waits = {name: wait for name, wait in self._waits.items() if name in loose}
        if gradients := gradients_of(loose):
            norms = PendingNorms.of(self._host, gradients)
            self._unread = now, norms, request(self._host, [sample(loose[n]) for n in norms.names])

    def _read(self) -> None:
        if self._unread is not None:
            (now, norms, samples), self._unread = self._unread, None
            rows = arrived(samples).reshape(-1, ELEMENTS)
            for (name, norm), weights in zip(norms.read().items(), rows, strict=True):
                wait = self._waits.get(name)
                if wait and wait.weights.tobytes() != weights.tobytes():
                    self._settled.add(name)
                    del self._waits[name]
                elif norm != 0 and not wait:
                    self._waits[name] = _Wait(now, now, weights, norm)
                elif wait and norm not in (0, wait.norm):  # an old gradient may just lie there
                    wait.until, wait.norm = now, norm

    def verdicts(self, least: float, least_in_optimizer: float) -> list[Verdict]:
        """Return those that have waited long enough. An optimizer may only be slow to begin."""
        self._read()
        if not self._waits:
            return []
        named, held = self._roster.of_module(), _held_by(self._host.optimizers)
        lengths = {n: wait.until - wait.since for n, wait in self._waits.items() if n in named}
        verdicts = []
        for reason, is_held, patience in (
            (Reason.IN_NO_OPTIMIZER, False, least),
            (Reason.NEVER_STEPPED, True, least_in_optimizer),
        ):
            due = [n for n in lengths if (id(named[n]) in held) is is_held]
            due = [n for n in due if lengths[n] >= patience]
            self._settled.update(due)
            self._waits = {n: wait for n, wait in self._waits.items() if n not in self._settled}
            if not is_held and (fixed := self._intent.in_eval_mode(due)):
                due = [name for name in due if name not in fixed]
                verdicts.append(Verdict(Reason.FIXED_IN_EVAL, fixed))
            if due and (names := self._intent.undeclared(due)):
                figures = {"updates": min(lengths[name] for name in names)}
                verdicts.append(Verdict(reason, names, None, figures | self._clues(names)))
        return verdicts

    def _clues(self, names: list[str]) -> dict[str, int]:
        """Count what tells how the parameters came to be left out."""
        optimizers, own = self._host.optimizers, self._roster.of_module().values()
        groups = [group for each in optimizers for group in each.param_groups]
        return {
            "unregistered": len(names - dict(self._host.module.named_parameters()).keys()),
            "stray_tensors": len(_held_by(optimizers) - set(map(id, own))),
            "empty_groups": sum(not group["params"] for group in groups),
        }


def _held_by(optimizers: Collection[Optimizer]) -> set[int]:
    return {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
