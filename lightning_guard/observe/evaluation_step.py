"""Dropout, and updates of running statistics, in validation and testing."""

import inspect
import math
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lightning_guard.compat.compiled import CompiledCode
from lightning_guard.compat.devices import RandomState
from lightning_guard.compat.dispatch import argument_defaults, ops_named, tensors_in
from lightning_guard.compat.tensors import buffer_registry, local_part
from lightning_guard.engine.host import Host
from lightning_guard.engine.monitor import BatchMonitor
from lightning_guard.engine.ops.function_mode import FunctionCall
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.schedule import is_power_of_two
from lightning_guard.engine.step import Step
from lightning_guard.observe.call_listener import Around, CallListener, rerunning
from lightning_guard.observe.parameters import ParameterIndex


class EvaluationStep(CallListener):
    """What one step of validation or testing did.

    Calls with gradients on are left out: they belong to some training, such as an inner loop.

    Attributes:
        dropout: The calls that have a dropout argument or name, and drew random numbers.
        is_repeated: The first of them was given the same values more than once.
        failure: Why dropout could not be seen, if it could not.
    """

    def __init__(self, host: Host, model: ParameterIndex, *, is_compiled: bool) -> None:
        super().__init__(host.module)
        self.model, self.phase, self.is_compiled = model, host.phase, is_compiled
        self.dropout: list[Site] = []
        self.is_repeated = False
        self._first_input: Tensor | None = None
        self._random_state = RandomState.capture(host.device, only_torch=True)
        self._means = {
            name: (mean, local_part(mean).clone())
            for name, module in host.module.named_modules()
            if (mean := buffer_registry(module).get("running_mean")) is not None
            if not nn.parameter.is_lazy(mean)
        }
        self._readers: dict[int, Site | None] = {id(mean): None for mean, _ in self._means.values()}

    @property
    def has_drawn(self) -> bool:
        return _has_drawn_since(self._random_state)

    @property
    def changed_statistics(self) -> dict[str, Site | None]:
        """The modules whose running mean has changed, each with the call that was handed it.

        There is no call if it was compiled, or had gradients on.
        """
        return {
            name: self._readers[id(mean)]
            for name, (mean, before) in self._means.items()
            if not local_part(mean).allclose(before, rtol=0, atol=0, equal_nan=True)
        }

    def around(self, call: FunctionCall) -> Around:
        if torch.is_grad_enabled():
            return
        for tensor in tensors_in([*call.args, *call.kwargs.values()]):
            if id(tensor) in self._readers and not call.is_attribute:
                self._readers[id(tensor)] = self.site(call.name)
        function = call.function if inspect.isfunction(call.function) else None
        if _mentions_dropout(call.name, function):
            before = RandomState.capture(self._random_state.device, only_torch=True)
            yield call
            if _has_drawn_since(before):
                self.dropout.append(site := self.site(call.name))
                if site == self.dropout[0] and not self.is_repeated and call.args:
                    self._compare(call.args[0])

    def _compare(self, given: Any) -> None:
        """Monte Carlo dropout makes several passes, in a loop or over copies of the batch."""
        if type(given) is not Tensor or not given.ndim or given.is_nested:
            return
        if self._first_input is None:
            self._first_input = given.clone()
            counts = given.flatten(1).unique(dim=0, return_counts=True)[1] if given.ndim > 1 else []
            self.is_repeated = len(counts) > 1 and bool(min(counts) == max(counts) > 1)
        else:
            self.is_repeated = self._first_input.equal(given)


class EvaluationMonitor(BatchMonitor):
    """Observes one `EvaluationStep` for each loader, in evaluations 1, 2, 4, 8 and so on."""

    def __init__(self, runner: Runner, model: ParameterIndex, compiled: CompiledCode) -> None:
        super().__init__(runner)
        self._model, self._compiled = model, compiled
        self._evaluations = self._loader_idx = 0
        self._seen_loaders: set[int] = set()
        self._has_stepped = self._has_rerun = self._has_observed = False
        self._running: tuple[EvaluationStep, Any] | None = None  # with its batch

    @property
    def has_judged(self) -> bool:
        return self._has_observed or self.host.first_phase == "train"

    def batch_ended(self, batch: Any) -> None:
        self.pause(math.inf)

    def evaluation_started(self) -> None:
        self._evaluations += 1
        self._seen_loaders.clear()

    def evaluation_batch_started(self, batch_idx: int, loader_idx: int) -> None:
        self._loader_idx = loader_idx

    def step_started(self, step: Step, batch: Any) -> None:
        is_due = is_power_of_two(self._evaluations) and self._loader_idx not in self._seen_loaders
        if step.is_training or not is_due:
            return
        if self.counts.batches or self._has_stepped:
            self._seen_loaders.add(self._loader_idx)
            seen = EvaluationStep(self.host, self._model, is_compiled=self._compiled.has_run)
            self._running = seen, batch
            if not seen.is_compiled:
                self.during_batch.enter_context(seen.listening())
        else:  # the run's first step only shows whether it is compiled
            self.during_batch.enter_context(self._compiled.noticing())

    def step_raised(self, step: Step, error: BaseException) -> None:
        self.during_batch.close()  # the loop may catch the error, and go on
        self._running = None

    def step_ended(self, step: Step, output: Any) -> None:
        self.during_batch.close()
        running, self._running, self._has_stepped = self._running, None, True
        if running is None:
            return
        (seen, batch), self._has_observed = running, True
        if seen.is_compiled and not self._has_rerun and seen.has_drawn:
            self._has_rerun = True
            try:
                with torch.no_grad(), rerunning(self.host, step, batch) as rerun:
                    rerun.run(seen)
            except CannotRerun as refusal:
                seen.failure = seen.failure or str(refusal)
        self.runner.observe(seen)


def _has_drawn_since(state: RandomState) -> bool:
    """Say whether torch's streams have moved on."""
    now = RandomState.capture(state.device, only_torch=True)
    pairs = (state.host, now.host), (state.on_device, now.on_device)
    return any(a is not None and b is not None and not a.equal(b) for a, b in pairs)


@cache
def _mentions_dropout(name: str, function: Any) -> bool:
    arguments = [argument for op in ops_named(name) for argument in argument_defaults(op)]
    with suppress(ValueError):  # a builtin may have no signature, and then its op tells
        arguments += inspect.signature(function).parameters if function else ()
    return any("dropout" in each for each in (name, *arguments))
