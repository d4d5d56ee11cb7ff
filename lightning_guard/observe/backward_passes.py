"""Gradients that an update applies although they were not made for it."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.checks.update.verdict import Keep, Reason, Verdict
from lightning_guard.compat.autograd import around_backward
from lightning_guard.compat.tensors import local_part, version_of
from lightning_guard.engine.host import Host
from lightning_guard.engine.refusals import current
from lightning_guard.observe.elements import PendingNorms, gradients_of
from lightning_guard.observe.parameters import Roster

_LOG_EVERY, _LONGEST_LOG = 64, 512
_LOGGED_UPDATES, _FEW_UPDATES = 12, 3
"""Several optimizers may take turns, which a log has to span."""
_SIGHTINGS = 2
"""One may be the seam between two stages of training."""


@dataclass(eq=False)
class Pass:
    """A backward pass.

    Attributes:
        kept: The gradients that it found in place. `norms` tells which of them had been zeroed.
        touched: Those that it added to.
        owners: The optimizers that stepped before the next pass.
    """

    kept: set[str]
    norms: PendingNorms
    touched: list[str] = field(default_factory=list)
    owners: set[int] = field(default_factory=set)


class Update(NamedTuple):
    optimizer: int
    names: list[str]


class PassLog:
    """The passes and updates of some batches in a row. Gradients set to `None` need no norm."""

    def __init__(self, host: Host, parameters: Mapping[str, Tensor]) -> None:
        self.events: list[Pass | Update] = []
        self._host, self._parameters = host, parameters
        self._seen: dict[str, weakref.ref[Tensor]] = {}
        self._versions: dict[str, int] = {}
        self._outlived_an_update: set[str] = set()
        self._latest: Pass | None = None
        self._numbers = {optimizer: number for number, optimizer in enumerate(host.optimizers)}

    def before_backward(self) -> None:
        gradients = gradients_of(self._parameters)
        kept = self._kept(gradients)
        self._outlived_an_update &= kept
        doubtful = {name: gradients[name] for name in self._outlived_an_update}
        self._latest = Pass(kept, PendingNorms.of(self._host, doubtful))
        self.events.append(self._latest)
        self._remember(gradients)

    def after_backward(self) -> None:
        if self._latest is not None:
            gradients, versions = gradients_of(self._parameters), self._versions
            kept = self._kept(gradients)
            self._remember(gradients)
            self._latest.touched = [
                n for n in gradients if n not in kept or versions[n] != self._versions[n]
            ]

    def before_update(self, optimizer: Optimizer) -> None:
        if self._latest is not None:
            number = self._numbers.setdefault(optimizer, len(self._numbers))
            own = {id(p) for group in optimizer.param_groups for p in group["params"]}
            kept = self._kept(gradients_of(self._parameters))
            self._outlived_an_update = kept
            self._latest.owners.add(number)
            names = [n for n, p in self._parameters.items() if id(p) in own and n in kept]
            self.events.append(Update(number, names))

    def _kept(self, gradients: Mapping[str, Tensor]) -> set[str]:
        return {name for name, seen in self._seen.items() if seen() is gradients.get(name, self)}

    def _remember(self, gradients: Mapping[str, Tensor]) -> None:
        self._seen = {name: weakref.ref(gradient) for name, gradient in gradients.items()}
        self._versions = {name: version_of(local_part(g)) for name, g in gradients.items()}


class Staleness:
    """Logs the first few updates of every 64, and judges one log after another."""

    def __init__(self, host: Host, roster: Roster, keep: Keep) -> None:
        self.log: PassLog | None = None
        self._ends_at = 0
        self._host, self._roster, self._keep = host, roster, keep
        self._sightings: Counter[tuple[Reason, int]] = Counter()

    def open_update(self, updates: int) -> None:
        if updates % _LOG_EVERY == 0:
            self.log = PassLog(self._host, self._roster.everything())
            is_routine = updates and len(self._host.optimizers) == 1
            self._ends_at = updates + (_FEW_UPDATES if is_routine else _LOGGED_UPDATES)
        elif updates == self._ends_at:
            self.end_log()

    def around_passes(self, safely: Callable[..., None]) -> AbstractContextManager[None]:
        """For a step that may call `backward` directly, without the host's knowing."""
        after = partial(safely, self.after_backward)
        return around_backward(lambda loss: safely(self.before_backward), after)

    def before_backward(self) -> None:
        if self.log and not current.is_running:
            self.log.before_backward()
            if len(self.log.events) > _LONGEST_LOG:
                self.end_log()

    def after_backward(self) -> None:
        if self.log and not current.is_running:
            self.log.after_backward()

    def end_log(self) -> None:
        log, self.log = self.log, None
        if log:
            self._keep(self._verdicts(log))

    def _verdicts(self, log: PassLog) -> list[Verdict]:
        found = list(_stale_updates(log.events))
        counts = Counter((reason, update.optimizer) for reason, update, _ in found)
        self._sightings = Counter({key: n + self._sightings[key] for key, n in counts.items()})
        latest = {(reason, update.optimizer): (update, passes) for reason, update, passes in found}
        verdicts = []
        for (reason, optimizer), (update, passes) in latest.items():
            is_implied = (
                reason is Reason.OTHER_OPTIMIZER and (Reason.EARLIER_UPDATE, optimizer) in latest
            )
            if self._sightings[reason, optimizer] >= _SIGHTINGS and not is_implied:
                others = sorted({owner for each in passes for owner in each.owners})
                figures = {"optimizer": optimizer, "stale_passes": len(passes), "made_for": others}
                verdicts.append(Verdict(reason, update.names, figures=figures))
        return verdicts


def _stale_updates(events: list[Pass | Update]) -> Iterator[tuple[Reason, Update, set[Pass]]]:
    """Yield each such update with only its stale gradients, and the passes that made them so."""
    held: dict[str, list[Pass]] = {}
    passes: list[Pass] = []
    applied: dict[int, set[Pass]] = {}
    for event in events:
        if isinstance(event, Pass):
            norms = event.norms.read()
            held = {n: each for n, each in held.items() if n in event.kept and norms.get(n) != 0}
            for name in event.touched:
                held.setdefault(name, []).append(event)
            passes.append(event)
            continue
        earlier, own = applied.get(event.optimizer, set()), {event.optimizer}
        if passes[-1] in earlier:  # a second step on the same gradient, or on one that was set
            continue
        applied[event.optimizer] = set(passes)
        # A trunk that steps together with a head has no loss of its own, and takes every head's.
        has_own_loss = passes[-1].owners == own
        foreign = {
            each for each in passes if each.owners and not own & each.owners and has_own_loss
        }
        for reason, stale in (Reason.EARLIER_UPDATE, earlier), (Reason.OTHER_OPTIMIZER, foreign):
            if names := [name for name in event.names if not stale.isdisjoint(held.get(name, ()))]:
                yield reason, event._replace(names=names), stale.intersection(held[names[0]])
