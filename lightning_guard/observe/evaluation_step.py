"""Dropout, and updates of running statistics, in validation and testing."""

import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_guard.compat.compiled import CompiledCode
from lightning_guard.compat.devices import RandomState
from lightning_guard.compat.dispatch import argument_defaults, ops_named, tensors_in
from lightning_guard.compat.tensors import buffer_registry, local_part
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.ops.function_mode import FunctionCall
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.schedule import is_power_of_two
from lightning_guard.engine.step import Step
from lightning_guard.findings.fields import Phase
from lightning_guard.observe.call_listener import CallListener
from lightning_guard.observe.parameters import ParameterIndex


class EvaluationStep(NamedTuple):
    """What one step of validation or testing did.

    Attributes:
        dropout: The calls that applied dropout.
        is_repeated: The first of them was given the same values more than once.
        changed_statistics: The modules whose running mean changed, each with the call that was
            handed it. There is none if that was compiled, or had gradients on.
        obstacle: Why dropout could not be seen, if it could not.
    """

    model: ParameterIndex
    phase: Phase
    is_compiled: bool
    dropout: list[Site]
    is_repeated: bool
    changed_statistics: dict[str, Site | None]
    obstacle: str | None


class EvaluationMonitor(Monitor):
    """Observes one `EvaluationStep` for each loader, in evaluations 1, 2, 4, 8 and so on."""

    def __init__(self, runner: Runner, model: ParameterIndex, compiled: CompiledCode) -> None:
        super().__init__(runner)
        self._model, self._compiled, self._during_step = model, compiled, ExitStack()
        self._evaluations = self._loader_idx = 0
        self._seen_loaders: set[int] = set()
        self._has_stepped = self._has_rerun = self._has_observed = False
        self._finish: Callable[[], EvaluationStep] | None = None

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
            self._finish = self._begin(step, batch)
        else:  # the run's first step only shows whether it is compiled
            self._during_step.enter_context(self._compiled.noticing())

    def step_ended(self, step: Step, output: Any) -> None:
        self._during_step.close()
        finish, self._finish, self._has_stepped = self._finish, None, True
        if finish:
            self._has_observed = True
            self.runner.observe(finish())

    def close(self) -> None:
        self._during_step.close()

    def _begin(self, step: Step, batch: Any) -> Callable[[], EvaluationStep]:
        """Start listening, and return a function for when the step has ended."""
        host, is_compiled = self.host, self._compiled.has_run
        means = {
            name: mean
            for name, module in host.module.named_modules()
            if (mean := buffer_registry(module).get("running_mean")) is not None
            if not nn.parameter.is_lazy(mean)
        }
        before = {name: local_part(mean).clone() for name, mean in means.items()}
        calls = _EvaluationCalls(host.module, host.device, list(means.values()))
        random_state = RandomState.capture(host.device, only_torch=True)
        if not is_compiled:
            self._during_step.enter_context(calls.listening())

        def finish() -> EvaluationStep:
            obstacle = None
            if is_compiled and not self._has_rerun and _has_drawn_since(random_state):
                self._has_rerun = True
                try:
                    with torch.no_grad():
                        calls.listen_to_rerun(host, step, batch)
                except CannotRerun as refusal:
                    obstacle = str(refusal)
            if calls.failure:
                obstacle = f"following the step raised {calls.failure!r}"
            changed = {
                name: calls.readers.get(id(mean))
                for name, mean in means.items()
                if not local_part(mean).allclose(before[name], rtol=0, atol=0, equal_nan=True)
            }
            seen = calls.dropout, calls.is_repeated, changed
            return EvaluationStep(self._model, host.phase, is_compiled, *seen, obstacle)

        return finish


class _EvaluationCalls(CallListener):
    """Finds dropout, and the calls that are handed running statistics.

    Calls with gradients on are left out: they belong to some training, such as an inner loop.

    Attributes:
        dropout: The calls that apply dropout, by their own account, and have drawn.
        is_repeated: The first of them has been given the same values more than once.
        readers: By the `id` of a running statistic, the call that was handed it.
    """

    def __init__(self, root: nn.Module, device: torch.device, statistics: list[Tensor]) -> None:
        super().__init__(root)
        self.dropout: list[Site] = []
        self.is_repeated = False
        self._first_input: Tensor | None = None
        self.readers: dict[int, Site] = {}
        self._device, self._statistics = device, set(map(id, statistics))

    def before(self, call: FunctionCall) -> RandomState | None:
        if torch.is_grad_enabled():
            return None
        for tensor in tensors_in([*call.args, *call.kwargs.values()]):
            if id(tensor) in self._statistics and not call.is_attribute:
                self.readers[id(tensor)] = self.site(call.name)
        function = call.function if inspect.isfunction(call.function) else None
        is_candidate = _mentions_dropout(call.name, function)
        return RandomState.capture(self._device, only_torch=True) if is_candidate else None

    def after(self, call: FunctionCall, noted: RandomState, result: Any) -> None:
        if _has_drawn_since(noted):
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
