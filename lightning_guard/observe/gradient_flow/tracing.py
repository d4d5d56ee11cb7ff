"""Trace a few real steps, to see why some parameters get no gradient."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_guard.engine.batches.tree import clone_batch
from lightning_guard.engine.host import Host
from lightning_guard.engine.monitor import BatchMonitor
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.sandbox import lone_sandbox
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.step import LossCollector, Step
from lightning_guard.observe.call_listener import rerunning
from lightning_guard.observe.gradient_flow.paths import Connection, GradientPath, by_line, paths_to
from lightning_guard.observe.gradient_flow.recorder import FlowRecorder
from lightning_guard.observe.missing_gradients import (
    GradientHistory,
    MissingGradients,
    WholeOptimizer,
)

_MOST_STEPS = 3
"""Tasks may take turns, so a parameter that one batch does not use may serve in the next."""
_MOST_BATCHES = 64
"""A trace waits for at most this many batches for its optimizer to step."""
_NO_LOSS = 1e-6


@dataclass
class Reruns:
    """What has cost a rerun in this run, which happens only once for each parameter.

    Attributes:
        compiled: The parameters that were traced in an eager rerun of a compiled step.
        shape_the_loss: For those whose values leave torch, whether the loss depends on them.
    """

    compiled: set[str] = field(default_factory=set)
    shape_the_loss: dict[str, bool] = field(default_factory=dict)


class GradientTrace(BatchMonitor):
    """Fills in `found` from a few steps, hands it to the `history`, and then removes itself.

    Args:
        is_compiled: No listener can see into the step, so an eager rerun is traced instead.
    """

    def __init__(
        self,
        runner: Runner,
        history: GradientHistory,
        found: MissingGradients,
        reruns: Reruns,
        is_compiled: bool,
    ) -> None:
        super().__init__(runner)
        self._history, self._found = history, found
        self._is_compiled, self._reruns = is_compiled, reruns
        self._unexplained = {name: history.missing[name].parameter for name in found.names}
        self._escaped: dict[str, GradientPath] = {}  # only a rerun can confirm these
        self._flow: FlowRecorder | None = None
        self._passes: int | None = None  # how many backward passes came before the batch's update
        self._steps = self._batches = 0
        self._has_loss = False

    def batch_started(self, batch: Any, batch_idx: int) -> None:
        host, self._passes = self.host, None
        if self._escaped:
            self._confirm_escapes(host.training_step(batch_idx), batch)
        if not self._unexplained:
            return
        self._flow = flow = FlowRecorder(host.module, self._unexplained)
        if not self._is_compiled:
            self.during_batch.enter_context(flow.hooks)
            self.during_batch.enter_context(flow.listening())
            return
        self._reruns.compiled.update(self._unexplained)
        try:
            with flow.hooks, rerunning(host, host.training_step(batch_idx), batch) as rerun:
                rerun.run(flow, observer=LossCollector(1.0, self._note_update))
        except CannotRerun as refusal:
            self._give_up(f"the model is compiled, and {refusal}")

    def step_ended(self, step: Step, output: Any) -> None:
        if step.is_training:
            self._has_loss = output is not None or self.host.is_manual
            if self._flow and not self._is_compiled:
                self._flow.step_ended(output)

    def before_update(self, optimizer: Optimizer, is_final: bool) -> None:
        self._note_update(optimizer)

    def batch_ended(self, batch: Any) -> None:
        self.during_batch.close()
        host, flow = self.host, self._flow
        if flow and flow.passes and host.is_accumulating and len(host.optimizers) == 1:
            self._note_update(None)  # the pass can be for no other optimizer
        if flow and flow.failure:
            self._give_up(flow.failure)
        elif flow and self._passes is not None:
            self._read(flow, self._passes)
        self._flow, self._batches = None, self._batches + (not host.is_accumulating)
        if not (self._unexplained or self._escaped) or self._batches >= _MOST_BATCHES:
            self.runner.remove(self)
            self._history.traced = self._found
            if lasting := self._history.take_traced():
                self.runner.observe(lasting)

    def _note_update(self, optimizer: Optimizer | None) -> None:
        if self._flow and optimizer in (None, self._history.optimizer) and self._passes is None:
            self._passes = len(self._flow.passes)

    def _read(self, flow: FlowRecorder, passes: int) -> None:
        losses, sizes = flow.passes[passes - 1] if passes else ([], [])
        found, paths = self._found, paths_to(flow, losses)
        found.paths |= paths
        self._escaped = {
            name: path
            for name, path in paths_to(flow, flow.escapes).items()
            if path.connection is Connection.CUT and name not in paths
        }
        held = (p for group in self._history.optimizer.param_groups for p in group["params"])
        is_whole = len(flow.sources) == sum(parameter.requires_grad for parameter in held)
        if is_whole and flow.has_seen_use and not self._escaped:
            is_zero = passes > 0 and sum(map(float, sizes)) < _NO_LOSS
            found.whole_optimizer = WholeOptimizer(self._has_loss, passes > 0, is_zero)
        self._steps += 1
        is_last = self._is_compiled or self._steps == _MOST_STEPS
        for name in list(self._unexplained) if is_last else (*paths, *self._escaped):
            del self._unexplained[name]

    def _confirm_escapes(self, step: Step, batch: Any) -> None:
        escaped, self._escaped, known = self._escaped, {}, self._reruns.shape_the_loss
        for names in by_line(escaped, self._found.undeclared):
            try:
                if not known.keys() >= set(names):
                    known |= dict.fromkeys(names, shapes_the_loss(self.host, step, batch, names))
                self._found.paths |= {name: escaped[name] for name in names if known[name]}
            except CannotRerun as refusal:
                self._found.obstacles |= dict.fromkeys(names, str(refusal))

    def _give_up(self, obstacle: str) -> None:
        self._found.obstacles |= dict.fromkeys(self._unexplained, obstacle)
        self._flow, self._unexplained = None, {}


def shapes_the_loss(host: Host, step: Step, batch: Any, names: Collection[str]) -> bool:
    """Say whether other weights give another loss, for values that pass through Python."""

    def losses(*, is_shaken: bool) -> list[list[float]]:
        with sandbox.attempt() as parameters:
            for parameter in (parameters[n] for n in names if is_shaken and n in parameters):
                ripple = torch.arange(parameter.numel(), device=parameter.device).cos() / 8
                parameter.data = parameter.data + ripple.view(parameter.shape).to(parameter.dtype)
            step.run(clone_batch(batch), seen := LossCollector(factor=None))
            return [loss.flatten().tolist() for loss in seen.losses]

    with lone_sandbox(step, host.device, batch, host.world_size) as sandbox:
        plain = losses(is_shaken=False)
        if losses(is_shaken=True) == plain:
            return False
        if losses(is_shaken=False) != plain:
            raise CannotRerun("the step gives another loss each time")
        return True
