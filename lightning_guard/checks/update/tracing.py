"""Decide which training steps are traced, and keep what they showed."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from lightning_guard.checks.update.inquiries.clipping import ClippingInquiry
from lightning_guard.checks.update.inquiries.inquiry import Inquiry
from lightning_guard.checks.update.inquiries.rests import RestInquiry
from lightning_guard.checks.update.verdict import Reason, Verdict
from lightning_guard.checks.update.weights.follower import Follower
from lightning_guard.compat.compiled import CompiledCode
from lightning_guard.engine.host import Host
from lightning_guard.engine.schedule import EARLY_LOOKS
from lightning_guard.observe.frozen_parts import Intent

_MOST_BATCHES = 64
"""So long an inquiry waits for its optimizer to step."""
_LONGEST_GAP = 1024


class Tracing:
    """One inquiry at a time, and ever fewer into the same parameters.

    Rests are first traced at an early look, for a run that ends before its patience does.

    Attributes:
        lacks_early_trace: It was left out, since compiled code would have needed a rerun.
    """

    def __init__(self, host: Host, intent: Intent, compiled: CompiledCode, patience: int) -> None:
        self.lacks_early_trace = False
        self._host, self._intent, self._patience = host, intent, patience
        self._compiled = compiled
        self._inquiry: Inquiry | None = None
        self._explained: list[tuple[Follower, Verdict]] = []
        self._asked_about_clipping: set[Follower] = set()
        self._traced: set[str] = set()
        self._rerun: set[str] = set()
        self._batches = self._gap = self._next_at = 0
        self._watching = ExitStack()

    @property
    def is_busy(self) -> bool:
        return self._inquiry is not None

    def plan(self, follower: Follower, everyone: Iterable[Follower], now: int) -> None:
        """See after a look whether something needs a trace."""
        if self._inquiry:
            return
        self._batches = 0
        if len(follower.shrunk) > 1 and follower not in self._asked_about_clipping:
            self._asked_about_clipping.add(follower)
            self._inquiry = ClippingInquiry(self._host, self._compiled, follower)
        elif names := self._due(follower, now):
            is_alone = not any(each.rests.learning for each in everyone)
            self._inquiry = RestInquiry(
                self._host,
                self._compiled,
                follower,
                names,
                intent=self._intent,
                is_alone=is_alone,
                rerun=self._rerun,
            )

    def batch_started(self, batch: Any, batch_idx: int) -> None:
        if self._inquiry:
            self.close()
            self._inquiry.batch_started(batch, batch_idx, self._watching)

    def step_ended(self, output: Any) -> None:
        if self._inquiry:
            self._inquiry.step_ended(output)

    def before_update(self, optimizer: Optimizer) -> None:
        if self._inquiry:
            self._inquiry.before_update(optimizer)

    def batch_ended(self) -> None:
        self.close()
        self._batches += not self._host.is_accumulating
        if inquiry := self._inquiry:
            inquiry.batch_ended()
            if inquiry.is_over or self._batches >= _MOST_BATCHES:
                self._end(inquiry)

    def close(self) -> None:
        self._watching.close()

    def verdicts(self, updates: int) -> list[Verdict]:
        """Hand over what has lasted for so many updates."""
        found, waiting = [], []
        for follower, verdict in self._explained:
            if verdict.reason is Reason.SCALED_CLIPPING:  # the others are about rests
                found.append(verdict)
                continue
            rests = follower.rests
            names = [name for name in verdict.parameters if name in rests.by_name]
            if names and (length := min(map(rests.length, names))) < updates:
                waiting.append((follower, replace(verdict, parameters=names)))
                continue
            if unedited := [name for name in names if not rests.by_name[name].is_edited()]:
                figures = verdict.figures | {"updates": length}
                found.append(replace(verdict, parameters=unedited, figures=figures))
            rests.excuse(names)
        self._explained = waiting
        return found

    def _due(self, follower: Follower, now: int) -> list[str]:
        """Return the resting parameters that are to be traced now."""
        rests, is_compiled = follower.rests, self._compiled.has_run
        if rests.tested_until == EARLY_LOOKS[0]:
            self.lacks_early_trace |= is_compiled and bool(rests.by_name)
            return [] if is_compiled else rests.lasting(1)
        names = rests.lasting(self._patience)
        if is_compiled:
            names = [name for name in names if name not in self._rerun]
        if not names or (now < self._next_at and self._traced.issuperset(names)):
            return []
        self._traced.update(names)
        self._gap = min(2 * self._gap + 1, _LONGEST_GAP)
        self._next_at = now + self._gap
        return names

    def _end(self, inquiry: Inquiry) -> None:
        self._inquiry, rests = None, inquiry.follower.rests
        self._explained += [(inquiry.follower, verdict) for verdict in inquiry.verdicts]
        if rests.tested_until >= self._patience:
            accused = {name for _, verdict in self._explained for name in verdict.parameters}
            rests.excuse(name for name in inquiry.names if name not in accused)
