"""Decide which training steps are traced, and keep what they showed."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from lightning_guard.checks.update.idle import Inquiry
from lightning_guard.checks.update.trace.edits import ScaledEdits
from lightning_guard.checks.update.verdict import Reason, Verdict
from lightning_guard.checks.update.weights.follower import Follower
from lightning_guard.checks.update.weights.intent import Intent
from lightning_guard.compat.dispatch import has_compiled_code
from lightning_guard.engine.host import Host
from lightning_guard.engine.refusals import CannotRerun

_EARLY = 4
"""The update after which rests are first traced, for a run that ends before its patience does."""
_MOST_BATCHES = 64
_LONGEST_GAP = 1024
_SURELY_SCALED = 1e-3


class Tracing:
    """One trace at a time, and ever fewer of those that find nothing.

    Attributes:
        is_busy: The next batch has work to do.
    """

    def __init__(self, host: Host, intent: Intent, patience: int) -> None:
        self.is_busy = False
        self._host, self._intent, self._patience = host, intent, patience
        self._inquiry: Inquiry | None = None
        self._clipping: tuple[Follower, ScaledEdits] | None = None
        self._explained: list[tuple[Follower, Verdict]] = []
        self._found: list[Verdict] = []
        self._asked_about_clipping: set[Follower] = set()
        self._has_rerun: set[str] = set()
        self._batches = self._gap = self._next_at = 0
        self._has_updated = False
        self._open = ExitStack()

    def plan(self, follower: Follower, others: Collection[Follower], now: int) -> None:
        """See after a look whether something needs a trace."""
        if self.is_busy or now < self._next_at:
            return
        rests, is_compiled = follower.rests, has_compiled_code()
        is_early = rests.tested_until == _EARLY and not is_compiled
        names = list(rests.lasting(1 if is_early else self._patience))
        if len(follower.shrunk) > 1 and follower not in self._asked_about_clipping:
            self._asked_about_clipping.add(follower)
            parameters = follower.shrunk[-1].parameters.values()
            self._clipping = follower, ScaledEdits(self._host.module, parameters)
        elif names and not (is_compiled and self._has_rerun.issuperset(names)):
            is_alone = not any(each.rests.learning for each in others)
            self._inquiry = Inquiry(self._host, follower, names, is_alone, self._intent)
        else:
            return
        self.is_busy, self._has_updated, self._batches = True, False, 0
        self._gap = min(2 * self._gap + 1, _LONGEST_GAP)
        self._next_at = now + self._gap

    def batch_started(self, batch: Any, batch_idx: int) -> None:
        self.close()
        host, inquiry = self._host, self._inquiry
        if inquiry and inquiry.escaped:
            inquiry.confirm_escapes(batch, batch_idx)
            self._end()
        elif host.is_accumulating:
            return
        elif inquiry and has_compiled_code():
            self._has_rerun.update(inquiry.names)
            try:
                inquiry.rerun(batch, batch_idx)
            except CannotRerun as refusal:
                inquiry.give_up(f"the model is compiled, and {refusal}")
                self._end()
        elif inquiry:
            flow = inquiry.new_flow()
            self._open.enter_context(flow.hooks)
            self._open.enter_context(flow.watching())
        elif self._clipping and not has_compiled_code():
            self._open.enter_context(self._clipping[1].watching())

    def before_update(self, optimizer: Optimizer) -> None:
        if self._inquiry and not has_compiled_code():
            self._inquiry.on_update(optimizer)
        elif self._clipping and optimizer is self._clipping[0].optimizer:
            self._clipping[1].end()
            self._has_updated = True

    def batch_ended(self) -> None:
        self.close()
        self._batches += not self._host.is_accumulating
        if (inquiry := self._inquiry) and inquiry.has_updated:
            inquiry.conclude()
            if not inquiry.escaped:
                self._end()
        elif self._clipping and self._has_updated:
            self._judge_clipping(*self._clipping)
            self._end()
        elif self._batches >= _MOST_BATCHES:
            self._end()

    def close(self) -> None:
        self._open.close()

    def verdicts(self, updates: int) -> list[Verdict]:
        """Hand over what has lasted for so many updates."""
        found, self._found, waiting = self._found, [], []
        for follower, verdict in self._explained:
            rests = follower.rests
            names = [name for name in verdict.parameters if name in rests.by_name]
            if names and (length := min(map(rests.length, names))) >= updates:
                found.append(
                    replace(
                        verdict, parameters=names, figures=verdict.figures | {"updates": length}
                    )
                )
                for name in names:
                    rests.excuse(name)
            elif names:
                waiting.append((follower, replace(verdict, parameters=names)))
        self._explained = waiting
        return found

    def _end(self) -> None:
        if inquiry := self._inquiry:
            follower, accused = (
                inquiry.follower,
                {n for v in inquiry.verdicts for n in v.parameters},
            )
            kept = [pair for pair in self._explained if pair[0] is not follower]
            self._explained = kept + [(follower, verdict) for verdict in inquiry.verdicts]
            is_early = follower.rests.tested_until < self._patience
            for name in () if is_early else set(inquiry.names) - accused:
                follower.rests.excuse(name)
        self._inquiry, self._clipping, self.is_busy = None, None, False

    def _judge_clipping(self, follower: Follower, edits: ScaledEdits) -> None:
        for look in follower.shrunk[-1:]:
            if edits.last or (has_compiled_code() and look.norm < _SURELY_SCALED):
                figures = {
                    "loss_scale": look.scale,
                    "gradient_norm": look.norm,
                    "shrinkage": look.shrinkage,
                }
                self._found.append(Verdict(Reason.SCALED_CLIPPING, look.names, edits.last, figures))
