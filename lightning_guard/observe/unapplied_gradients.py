"""Parameters that get gradients, which no optimizer applies."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.optim import Optimizer

from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.schedule import is_sampled, patience_at_the_end, updates_until_sample
from lightning_guard.observe.elements import (
    PendingCopy,
    gradients_of,
    is_trainable,
    request_elements,
    request_norms,
)
from lightning_guard.observe.frozen_parts import FrozenParts
from lightning_guard.observe.parameters import ParameterIndex, groups_of, ids_held_by

_LONGEST_ACCUMULATION = 4096


class UnappliedGradients(NamedTuple):
    """Parameters that have had gradients for `updates`, and have not changed.

    Attributes:
        are_held: An optimizer holds them, which has never stepped.
        in_eval_mode: Those whose module is in eval mode while others are in train mode.
        undeclared: The others, as far as nothing marks them as frozen on purpose.
        unregistered: How many of the latter `named_parameters` does not list.
        stray_tensors: How many of the optimizers' tensors are not in the model.
        empty_groups: How many of the optimizers' groups hold nothing.
    """

    model: ParameterIndex
    updates: int
    are_held: bool
    in_eval_mode: list[str]
    undeclared: list[str]
    unregistered: int
    stray_tensors: int
    empty_groups: int


@dataclass
class _Wait:
    """The first and the last update at which a parameter had a new gradient and old weights."""

    since: int
    until: int
    weights: bytes
    norm: float


class UnappliedGradientMonitor(Monitor):
    """Observes `UnappliedGradients`.

    A parameter that changes all the same is trained by copying, or by an optimizer of its own.
    """

    def __init__(
        self, runner: Runner, model: ParameterIndex, frozen: FrozenParts, patience: int
    ) -> None:
        super().__init__(runner)
        self._model, self._frozen, self._patience = model, frozen, patience
        self._stepped: set[Optimizer] = set()
        self._waits: dict[str, _Wait] = {}
        self._settled: set[str] = set()
        self._sampled_update = -1
        self._unread: tuple[int, PendingCopy, PendingCopy] | None = None

    def before_update(self, optimizer: Optimizer, is_final: bool) -> None:
        self._stepped.add(optimizer)
        update = self.counts.updates - 1
        if update != self._sampled_update and is_sampled(update, is_in_doubt=bool(self._waits)):
            self._sampled_update = update
            self._stepped.intersection_update(self.host.optimizers)
            self._sample(update)

    def batch_ended(self, batch: Any) -> None:
        updates, batches = self.counts.updates, self.counts.batches
        if not updates and is_sampled(batches - 1):  # there is no update yet, so batches count
            self._sample(batches - 1)
            self._judge(math.inf, _LONGEST_ACCUMULATION)
        elif self._unread and updates > self._sampled_update + 1:  # its numbers have arrived
            self._judge(self._patience, 2 * self._patience)
        if updates and not self._unread and self._stepped.issuperset(self.host.optimizers):
            self.pause(updates_until_sample(updates, is_in_doubt=bool(self._waits)))

    def epoch_ended(self) -> None:
        if not self.counts.updates:
            self._judge(math.inf, self._patience)

    def training_ended(self) -> None:
        patience = patience_at_the_end(self._patience, self.counts.updates)
        self._judge(patience, patience)

    def _sample(self, now: int) -> None:
        held = ids_held_by(self._stepped)
        loose = {
            name: parameter
            for name, parameter in self._model.everything().items()
            if id(parameter) not in held and name not in self._settled and is_trainable(parameter)
        }
        self._read()
        # From the first update on, updates are counted and no longer batches.
        self._waits = {name: wait for name, wait in self._waits.items() if now and name in loose}
        if gradients := gradients_of(loose):
            weights = request_elements(self.host, {name: loose[name] for name in gradients})
            self._unread = now, request_norms(self.host, gradients), weights

    def _read(self) -> None:
        if self._unread is None:
            return
        (now, norms, samples), self._unread = self._unread, None
        weights = samples.read()
        for name, norm in norms.read().items():
            wait = self._waits.get(name)
            if wait and wait.weights != weights[name].tobytes():
                self._settled.add(name)
                del self._waits[name]
            elif norm != 0 and not wait:
                self._waits[name] = _Wait(now, now, weights[name].tobytes(), norm)
            elif wait and norm not in (0, wait.norm):  # an old gradient may just lie there
                wait.until, wait.norm = now, norm

    def _judge(self, patience: float, patience_if_held: float) -> None:
        """Observe those that have waited long enough, which is longer if an optimizer has them."""
        self._read()
        if not self._waits:
            return
        model, optimizers = self._model, self.host.optimizers
        named, held = model.of_module(), ids_held_by(optimizers)
        lengths = {n: wait.until - wait.since for n, wait in self._waits.items() if n in named}
        for are_held, least in (False, patience), (True, patience_if_held):
            due = [n for n in lengths if (id(named[n]) in held) is are_held and lengths[n] >= least]
            if not due:
                continue
            self._settled.update(due)
            self._waits = {n: wait for n, wait in self._waits.items() if n not in self._settled}
            in_eval_mode = [] if are_held else self._frozen.in_eval_mode(due)
            undeclared = self._frozen.undeclared([n for n in due if n not in in_eval_mode])
            observation = UnappliedGradients(
                model,
                min(lengths[name] for name in undeclared or due),
                are_held,
                in_eval_mode,
                undeclared,
                unregistered=len(undeclared - dict(model.module.named_parameters()).keys()),
                stray_tensors=len(held - set(map(id, named.values()))),
                empty_groups=sum(not group["params"] for group in groups_of(optimizers)),
            )
            self.runner.observe(observation)
