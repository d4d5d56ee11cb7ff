"""Explain why parameters rest: by intent, by chance, or by a fault."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer

from lightning_guard.checks.update.inquiries.inquiry import Inquiry
from lightning_guard.checks.update.trace.rerun import shapes_the_loss, watch_rerun
from lightning_guard.checks.update.verdict import Reason, Verdict
from lightning_guard.checks.update.weights.follower import Follower
from lightning_guard.compat.compiled import CompiledCode
from lightning_guard.engine.host import Host
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.observe.frozen_parts import Intent
from lightning_guard.observe.gradient_flow.graph import Backward
from lightning_guard.observe.gradient_flow.paths import Fate, Tie, fates
from lightning_guard.observe.gradient_flow.recorder import Flow

_MOST_TRACES = 3
"""Tasks may take turns, so a parameter that one batch does not use may serve in the next."""
_FEW_DEAD = 0.01
"""Of the trainable weights. Healthy networks have a small gate or two that has died."""
_NO_LOSS = 1e-6


class RestInquiry(Inquiry):
    """Follows one optimizer's resting parameters through a few steps.

    Args:
        is_alone: No optimizer has any gradient.
        rerun: The parameters for whose sake a step has been rerun, which happens once for each.
    """

    def __init__(
        self,
        host: Host,
        compiled: CompiledCode,
        follower: Follower,
        names: list[str],
        *,
        intent: Intent,
        is_alone: bool,
        rerun: set[str],
    ) -> None:
        super().__init__(host, compiled, follower)
        self.names, self._intent, self._rerun = names, intent, rerun
        self._parameters = {name: follower.rests.by_name[name].parameter for name in names}
        members = (p for group in follower.optimizer.param_groups for p in group["params"])
        self._is_whole = len(names) == sum(p.requires_grad for p in members)
        self._is_alone, self._traces = is_alone, 0
        self._unexplained = list(names)
        self._escaped: list[Verdict] = []  # only a rerun can confirm these
        self._flow: Flow | None = None
        self._last_pass: Backward | None = None
        self._has_updated = self._has_loss = False

    def batch_started(self, batch: Any, batch_idx: int, watching: ExitStack) -> None:
        self._flow, self._has_updated = None, False
        if self._escaped:
            self._confirm_escapes(batch, batch_idx)
        if not self._unexplained:
            return
        host, followed = self._host, {name: self._parameters[name] for name in self._unexplained}
        self._flow = flow = Flow(host.module, followed)
        if not self._compiled.has_run:
            watching.enter_context(flow.hooks)
            watching.enter_context(flow.watching())
            return
        self._rerun.update(self._unexplained)
        try:
            with flow.hooks:
                watch_rerun(host, host.training_step(batch_idx), batch, flow, self.before_update)
        except CannotRerun as refusal:
            self._give_up(f"the model is compiled, and {refusal}", self._unexplained)
            self._flow, self._unexplained = None, []

    def step_ended(self, output: Any) -> None:
        self._has_loss = output is not None
        if self._flow and not self._compiled.has_run:
            self._flow.step_ended(output)

    def before_update(self, optimizer: Optimizer | None) -> None:
        if self._flow and optimizer in (None, self.follower.optimizer) and not self._has_updated:
            self._has_updated, self._last_pass = True, next(reversed(self._flow.passes), None)

    def batch_ended(self) -> None:
        host = self._host
        if host.is_accumulating and len(host.optimizers) == 1 and self._flow and self._flow.passes:
            self.before_update(None)  # the pass can be for no other optimizer
        flow, self._flow = self._flow, None
        if flow and flow.failure:
            self._give_up(f"following the step raised {flow.failure!r}", self._unexplained)
            self._unexplained = []
        elif flow and self._has_updated:
            explained = self._conclude(flow, self._last_pass)
            self._traces += 1
            goes_on = self._traces < _MOST_TRACES and not self._compiled.has_run
            self._unexplained = [n for n in self._unexplained if goes_on and n not in explained]
        self.is_over = not (self._unexplained or self._escaped)

    def _conclude(self, flow: Flow, last_pass: Backward | None) -> Collection[str]:
        """Return the parameters that this step has explained."""
        found = fates(flow, last_pass.losses) if last_pass else {}
        verdicts = self._grouped({n: f for n, f in found.items() if self._is_fault(n, f)})
        verdicts = [each for each in verdicts if not self._is_negligible(each)]
        escaped = {
            name: fate
            for name, fate in fates(flow, flow.escapes).items()
            if fate.tie is Tie.CUT and name not in found
        }
        self._escaped = self._grouped(escaped)
        is_whole = self._is_whole and len(flow.sources) == len(self.names) and flow.has_seen_use
        if is_whole and not (verdicts or escaped):
            verdicts = self._of_whole_optimizer(found, last_pass)
        self.verdicts += verdicts
        return {*found, *escaped, *(name for each in verdicts for name in each.parameters)}

    def _confirm_escapes(self, batch: Any, batch_idx: int) -> None:
        escaped, self._escaped = self._escaped, []
        # A compiled step has been rerun already, and this is the second half of that inquiry.
        if not self._compiled.has_run:
            escaped = [each for each in escaped if not self._rerun.issuperset(each.parameters)]
        for verdict in escaped:
            self._rerun.update(verdict.parameters)
            step = self._host.training_step(batch_idx)
            try:
                if shapes_the_loss(self._host, step, batch, verdict.parameters):
                    self.verdicts.append(verdict)
            except CannotRerun as refusal:
                self._give_up(str(refusal), verdict.parameters)

    def _give_up(self, obstacle: str, names: list[str]) -> None:
        if names := self._intent.undeclared(names):
            figures = {"obstacle": obstacle}
            self.verdicts.append(Verdict(Reason.UNTRACED_GRADIENT, names, None, figures))

    def _is_fault(self, name: str, fate: Fate) -> bool:
        if fate.reason is Reason.FLAT:  # an output that has become certain is flat too
            return fate.passes_layers or not self._has_learnt(name)
        return fate.reason is not None

    def _has_learnt(self, name: str) -> bool:
        return self._host.is_resumed or name in self.follower.rests.has_learnt

    def _is_negligible(self, verdict: Verdict) -> bool:
        if verdict.reason is not Reason.FLAT:
            return False
        dead = sum(self._parameters[name].numel() for name in verdict.parameters)
        trainable = sum(p.numel() for p in self._host.module.parameters() if p.requires_grad)
        return dead < _FEW_DEAD * trainable

    def _of_whole_optimizer(
        self, found: dict[str, Fate], last_pass: Backward | None
    ) -> list[Verdict]:
        """Judge an optimizer that has nothing to apply, although no line is at fault."""
        if last_pass is None:  # a step that returns `None` is skipped on purpose
            is_fault = self._is_alone and (self._has_loss or self._host.is_manual)
            return [Verdict(Reason.NO_BACKWARD, self.names)] if is_fault else []
        if reached := [name for name, fate in found.items() if fate.tie is Tie.FLOWING]:
            return [Verdict(Reason.CLEARED, reached)]
        is_near_zero = sum(map(float, last_pass.sizes)) < _NO_LOSS
        has_converged = is_near_zero and any(map(self._has_learnt, self.names))
        is_declared = bool(found) and all(fate.tie is Tie.DECLARED for fate in found.values())
        if has_converged or is_declared or not self._is_alone:
            return []
        located = [fate for fate in found.values() if fate.site]
        site = max(located, key=lambda fate: fate.tie).site if located else None
        return [Verdict(Reason.NO_GRADIENT_AT_ALL, self.names, site)]

    def _grouped(self, faults: dict[str, Fate]) -> list[Verdict]:
        """Make one verdict for each line."""
        undeclared = set(self._intent.undeclared(faults) if faults else ())
        groups: dict[tuple[Any, ...], list[str]] = defaultdict(list)
        for name, fate in faults.items():
            # A teacher's output goes to the loss. What feeds a layer that trains is a backbone.
            if name in undeclared or fate.passes_layers:
                site = fate.site or Site("")
                groups[fate.reason, site.file, site.line].append(name)
        return [Verdict(key[0], names, faults[names[0]].site) for key, names in groups.items()]
