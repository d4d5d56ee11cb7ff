"""Which backward passes have added to the gradients that each update applies."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.compat.autograd import around_backward
from lightning_guard.compat.tensors import local_part, version_of
from lightning_guard.engine.host import Host
from lightning_guard.engine.monitor import BatchMonitor
from lightning_guard.engine.refusals import current
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.step import Step
from lightning_guard.observe.elements import PendingCopy, gradients_of, request_norms
from lightning_guard.observe.parameters import ParameterIndex, ids_held_by

_LOG_EVERY, _LONGEST_LOG = 64, 512
_LOGGED_UPDATES, _FEW_UPDATES = 12, 3
"""Several optimizers may take turns, which a log has to span."""


@dataclass(eq=False)
class BackwardPass:
    """One call of `backward`.

    Attributes:
        kept: The gradients that it found in place, and that had not been zeroed.
        touched: Those that it added to.
        owners: The numbers of the optimizers that stepped before the next pass.
    """

    kept: set[str]
    touched: list[str] = field(default_factory=list)
    owners: set[int] = field(default_factory=set)


class OptimizerStep(NamedTuple):
    """An update by the optimizer with this number, and the gradients that it found."""

    optimizer: int
    names: list[str]


Events = list[BackwardPass | OptimizerStep]


class BackwardLog(NamedTuple):
    """The passes and updates of a few batches in a row, and those of the log before."""

    model: ParameterIndex
    events: Events
    earlier: Events


class BackwardMonitor(BatchMonitor):
    """Observes a `BackwardLog` of the first few updates of every 64."""

    def __init__(self, runner: Runner, model: ParameterIndex) -> None:
        super().__init__(runner)
        self._model, self._earlier = model, Events()
        self._log: _OpenLog | None = None
        self._opened_at, self._is_in_manual_step = -1, False

    def batch_started(self, batch: Any, batch_idx: int) -> None:
        if (updates := self.counts.updates) % _LOG_EVERY == 0 and updates != self._opened_at:
            self._log, self._opened_at = _OpenLog(self.host, self._model.everything()), updates

    def step_started(self, step: Step, batch: Any) -> None:
        self._is_in_manual_step = step.is_training and step.updates_itself
        if (log := self._log) and self._is_in_manual_step:  # it may call `backward` directly
            before = partial(self.runner.safely, log.before_backward)
            after = partial(self.runner.safely, log.after_backward)
            self.during_batch.enter_context(around_backward(lambda loss: before(), after))

    def before_backward(self, loss: Tensor) -> None:
        if self._log and not self._is_in_manual_step:
            self._log.before_backward()

    def after_backward(self) -> None:
        if self._log and not self._is_in_manual_step:
            self._log.after_backward()

    def before_update(self, optimizer: Optimizer, is_final: bool) -> None:
        if self._log and optimizer in self.host.optimizers:
            self._log.before_update(optimizer)

    def batch_ended(self, batch: Any) -> None:
        self.during_batch.close()
        is_routine = self._opened_at and len(self.host.optimizers) == 1
        ends_at = self._opened_at + (_FEW_UPDATES if is_routine else _LOGGED_UPDATES)
        if self._log and (self.counts.updates >= ends_at or len(self._log.events) > _LONGEST_LOG):
            self.training_ended()
        if self._log is None:
            self.pause(-self.counts.updates % _LOG_EVERY)

    def training_ended(self) -> None:
        log, self._log = self._log, None
        if log:
            earlier, self._earlier = self._earlier, log.finished()
            self.runner.observe(BackwardLog(self._model, self._earlier, earlier))


class _OpenLog:
    """Builds a log without reading the gradients, from their identities and version counters.

    Only a gradient that outlives an update is measured, to see whether it was zeroed in place.
    """

    def __init__(self, host: Host, parameters: Mapping[str, Tensor]) -> None:
        self.events: Events = []
        self._host, self._parameters = host, parameters
        self._norms: dict[BackwardPass, PendingCopy] = {}
        self._seen: dict[str, weakref.ref[Tensor]] = {}
        self._versions: dict[str, int] = {}
        self._outlived_an_update: set[str] = set()
        self._latest: BackwardPass | None = None
        self._numbers = {optimizer: number for number, optimizer in enumerate(host.optimizers)}

    def before_backward(self) -> None:
        if current.is_running:
            return
        gradients = gradients_of(self._parameters)
        self._latest = BackwardPass(self._kept(gradients))
        self._outlived_an_update &= self._latest.kept
        doubtful = {name: gradients[name] for name in self._outlived_an_update}
        self._norms[self._latest] = request_norms(self._host, doubtful)
        self.events.append(self._latest)
        self._remember(gradients)

    def after_backward(self) -> None:
        if self._latest is not None and not current.is_running:
            gradients, versions = gradients_of(self._parameters), self._versions
            kept = self._kept(gradients)
            self._remember(gradients)
            self._latest.touched = [
                n for n in gradients if n not in kept or versions[n] != self._versions[n]
            ]

    def before_update(self, optimizer: Optimizer) -> None:
        if self._latest is not None:
            number = self._numbers.setdefault(optimizer, len(self._numbers))
            own = ids_held_by([optimizer])
            self._outlived_an_update = kept = self._kept(gradients_of(self._parameters))
            self._latest.owners.add(number)
            names = [n for n, p in self._parameters.items() if id(p) in own and n in kept]
            self.events.append(OptimizerStep(number, names))

    def finished(self) -> Events:
        for backward, norms in self._norms.items():
            backward.kept -= {name for name, norm in norms.read().items() if norm == 0}
        return self.events

    def _kept(self, gradients: Mapping[str, Tensor]) -> set[str]:
        return {name for name, seen in self._seen.items() if seen() is gradients.get(name, self)}

    def _remember(self, gradients: Mapping[str, Tensor]) -> None:
        self._seen = {name: weakref.ref(gradient) for name, gradient in gradients.items()}
        self._versions = {name: version_of(local_part(g)) for name, g in gradients.items()}
