"""Dropout, and updates of running statistics, in validation and testing."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_guard.checks.update.trace.noise import EvaluationCalls, has_drawn_since
from lightning_guard.checks.update.trace.rerun import watch_rerun
from lightning_guard.checks.update.verdict import Keep, Reason, Verdict
from lightning_guard.compat.compiled import CompiledCode
from lightning_guard.compat.devices import RandomState
from lightning_guard.compat.tensors import buffer_registry, local_part
from lightning_guard.engine.host import Host
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.step import Step
from lightning_guard.observe.parameters import nearest_weights


class Evaluations:
    """Watches one step for each loader, in evaluations 1, 2, 4, 8 and so on."""

    def __init__(self, host: Host, compiled: CompiledCode, keep: Keep) -> None:
        self.has_watched = self.is_due = False
        self._host, self._compiled, self._keep = host, compiled, keep
        self._count, self._loader_idx = 0, -1
        self._watched_loaders: set[int] = set()
        self._has_stepped = self._has_rerun = False
        self._step: EvaluationStep | None = None
        self._noticing = ExitStack()

    def started(self) -> None:
        self._count += 1
        self._watched_loaders.clear()
        # Dropout in `predict` is the usual way to Monte Carlo dropout.
        is_checked = self._host.phase != "predict" and not self._host.parallelism.opaque_engine
        self.is_due = is_checked and self._count.bit_count() == 1

    def batch_started(self, loader_idx: int) -> None:
        self._loader_idx = loader_idx

    def step_started(self, batch: Any, *, has_trained: bool) -> None:
        if not self.is_due or self._loader_idx in self._watched_loaders:
            return
        if has_trained or self._has_stepped:
            self._watched_loaders.add(self._loader_idx)
            self._step = EvaluationStep(self._host, batch, is_visible=not self._compiled.has_run)
        else:  # the run's first step only shows whether it is compiled
            self._noticing.enter_context(self._compiled.noticing())

    def step_ended(self, step: Step) -> None:
        watched, self._has_stepped = self._step, True
        self.close()
        if watched:
            self.has_watched = True
            if watched.needs_rerun and not self._has_rerun:
                self._has_rerun = True
                self._keep(watched.rerun(step))
            self._keep(watched.verdicts())

    def close(self) -> None:
        self._noticing.close()
        if self._step:
            self._step.close()
            self._step = None


class EvaluationStep:
    """Watches one step of validation or testing."""

    def __init__(self, host: Host, batch: Any, *, is_visible: bool) -> None:
        """Take `is_visible` as: no compiled code will run."""
        self._host, self._batch, self._is_visible = host, batch, is_visible
        self._statistics = {
            name: mean
            for name, module in host.module.named_modules()
            if (mean := buffer_registry(module).get("running_mean")) is not None
            if not nn.parameter.is_lazy(mean)
        }
        self._before = [local_part(mean).clone() for mean in self._statistics.values()]
        self._calls = EvaluationCalls(host.module, host.device, list(self._statistics.values()))
        self._random = RandomState.capture(host.device, only_torch=True)
        self._watching = ExitStack()
        if is_visible:
            self._watching.enter_context(self._calls.watching())

    def close(self) -> None:
        self._watching.close()

    @property
    def needs_rerun(self) -> bool:
        return not self._is_visible and has_drawn_since(self._random)

    def rerun(self, step: Step) -> list[Verdict]:
        try:
            with torch.no_grad():
                watch_rerun(self._host, step, self._batch, self._calls)
        except CannotRerun as refusal:
            return [Verdict(Reason.UNTRACED_NOISE, figures={"obstacle": str(refusal)})]
        return []

    def verdicts(self) -> list[Verdict]:
        root, calls, phase = self._host.module, self._calls, self._host.phase
        if calls.failure:
            obstacle = f"following the step raised {calls.failure!r}"
            return [Verdict(Reason.UNTRACED_NOISE, figures={"obstacle": obstacle})]
        verdicts = []
        if calls.dropout:
            first = calls.dropout[0]
            modules = list(dict.fromkeys(each.module for each in calls.dropout if each.module))
            is_in_train_mode = root.get_submodule(first.module or "").training
            figures = {"modules": modules, "phase": phase, "in_train_mode": is_in_train_mode}
            # Someone has picked out the dropout, if the layers around it are in eval mode.
            parent = root.get_submodule((first.module or "").rpartition(".")[0])
            is_leaf = not list(root.get_submodule(first.module or "").parameters())
            is_meant = calls.is_repeated or (is_in_train_mode and is_leaf and not parent.training)
            reason = Reason.SAMPLED_DROPOUT if is_meant else Reason.DROPOUT
            verdicts.append(Verdict(reason, [], first, figures))
        pairs = zip(self._statistics.items(), self._before, strict=True)
        if edited := [name for (name, mean), old in pairs if _differs(local_part(mean), old)]:
            site = calls.readers.get(id(self._statistics[edited[0]]))
            # Without a site the step was compiled, or had gradients on, as an inner loop has.
            if site or not self._is_visible:
                own = [n for name in edited for n in nearest_weights(root, name)]
                figures = {"modules": edited, "phase": phase}
                verdicts.append(Verdict(Reason.STATISTICS, list(dict.fromkeys(own)), site, figures))
        return verdicts


def _differs(now: Tensor, before: Tensor) -> bool:
    return not torch.allclose(now, before, rtol=0, atol=0, equal_nan=True)
