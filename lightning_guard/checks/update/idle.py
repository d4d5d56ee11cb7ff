"""Explain why parameters rest: by intent, by chance, or by a fault."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from torch.optim import Optimizer

from lightning_guard.checks.update.trace.fates import Fate, Tie, fates
from lightning_guard.checks.update.trace.flow import Backward, Flow
from lightning_guard.checks.update.trace.rerun import shapes_the_loss, watch_rerun
from lightning_guard.checks.update.verdict import Reason, Verdict
from lightning_guard.checks.update.weights.follower import Follower
from lightning_guard.checks.update.weights.intent import Intent
from lightning_guard.engine.host import Host
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.refusals import CannotRerun

_FEW_DEAD = 0.01
"""Of the trainable weights. Healthy networks have a small gate or two that has died."""
_NO_LOSS = 1e-6


class Inquiry:
    """Follows one optimizer's resting parameters through a step that ends in its update.

    Attributes:
        escaped: The verdicts on values that left torch, which only a rerun can confirm.
    """

    def __init__(
        self, host: Host, follower: Follower, names: Collection[str], is_alone: bool, intent: Intent
    ) -> None:
        """Take `is_alone` as: no other optimizer has any gradient."""
        self.follower, self.names = follower, list(names)
        self.verdicts: list[Verdict] = []
        self.escaped: list[Verdict] = []
        self._host, self._intent = host, intent
        self._rests = {name: follower.rests.by_name[name] for name in names}
        members = (p for group in follower.optimizer.param_groups for p in group["params"])
        self._is_whole = len(names) == sum(p.requires_grad for p in members)
        self._is_everything = self._is_whole and is_alone
        self._last_pass: Backward | None = None
        self.has_updated = False

    def new_flow(self) -> Flow:
        parameters = {name: rest.parameter for name, rest in self._rests.items()}
        self._flow = Flow(self._host.module, parameters)
        return self._flow

    def on_update(self, optimizer: Optimizer | None) -> None:
        if optimizer in (None, self.follower.optimizer) and not self.has_updated:
            self.has_updated, self._last_pass = True, next(reversed(self._flow.passes), None)

    def rerun(self, batch: Any, batch_idx: int) -> None:
        """Stand in for a real step that is compiled."""
        flow = self.new_flow()
        with flow.hooks:
            watch_rerun(
                self._host, self._host.training_step(batch_idx), batch, flow, self.on_update
            )

    def conclude(self) -> None:
        flow, last_pass = self._flow, self._last_pass
        if flow.failure:
            self.give_up(f"following the step raised {flow.failure!r}")
        if flow.failure or last_pass is None:
            return
        found = fates(flow, last_pass.losses, Fate(Tie.FLOWING))
        self.verdicts = self._grouped({n: f for n, f in found.items() if self._is_fault(n, f)})
        self.verdicts = [each for each in self.verdicts if not self._is_negligible(each)]
        for escape in flow.escapes:
            reached = fates(flow, [escape], Fate(Tie.FLOWING))
            cut = {n: f for n, f in reached.items() if f.tie is Tie.CUT and n not in found}
            self.escaped += self._grouped(cut)
            found |= cut
        if self._is_whole and not (self.verdicts or self.escaped):
            self.verdicts = self._of_whole_optimizer(found, last_pass)

    def confirm_escapes(self, batch: Any, batch_idx: int) -> None:
        escaped, self.escaped, step = self.escaped, [], self._host.training_step(batch_idx)
        for verdict in escaped:
            try:
                if shapes_the_loss(self._host, step, batch, verdict.parameters):
                    self.verdicts.append(verdict)
            except CannotRerun as refusal:
                self.give_up(str(refusal), verdict.parameters)

    def give_up(self, obstacle: str, names: list[str] | None = None) -> None:
        if names := self._intent.undeclared(names or self.names):
            self.verdicts.append(
                Verdict(Reason.UNTRACED_GRADIENT, names, None, {"obstacle": obstacle})
            )

    def _is_fault(self, name: str, fate: Fate) -> bool:
        if fate.reason is Reason.FLAT:  # a margin that every sample has reached is flat too
            return fate.passes_weights or not self._has_learnt(name)
        return fate.reason is not None and not (fate.tie is Tie.CUT and self._rests[name].is_edited)

    def _has_learnt(self, name: str) -> bool:
        return self._host.is_resumed or name in self.follower.rests.has_learnt

    def _is_negligible(self, verdict: Verdict) -> bool:
        if verdict.reason is not Reason.FLAT:
            return False
        dead = sum(self._rests[name].parameter.numel() for name in verdict.parameters)
        return dead < _FEW_DEAD * sum(
            p.numel() for p in self._host.module.parameters() if p.requires_grad
        )

    def _of_whole_optimizer(self, found: dict[str, Fate], last_pass: Backward) -> list[Verdict]:
        """Judge an optimizer that has nothing to apply, although no line is at fault."""
        if any(fate.tie is Tie.FLOWING for fate in found.values()):
            return [Verdict(Reason.CLEARED, self.names)]
        has_converged = sum(map(float, last_pass.sizes)) < _NO_LOSS and any(
            map(self._has_learnt, self.names)
        )
        is_declared = bool(found) and all(fate.tie is Tie.DECLARED for fate in found.values())
        if has_converged or is_declared or not self._is_everything:
            return []
        closest = max(
            found.values(), key=lambda fate: (fate.site is not None, fate.tie), default=None
        )
        return [Verdict(Reason.NO_GRADIENT_AT_ALL, self.names, closest.site if closest else None)]

    def _grouped(self, faults: dict[str, Fate]) -> list[Verdict]:
        """Make one verdict for each line."""
        groups: dict[tuple[Any, ...], list[str]] = defaultdict(list)
        for name in self._intent.undeclared(faults) if faults else ():
            site: Site = faults[name].site or Site("")
            groups[faults[name].reason, site.file, site.line].append(name)
        return [Verdict(key[0], names, faults[names[0]].site) for key, names in groups.items()]
