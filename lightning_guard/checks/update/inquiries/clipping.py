"""Explain why a gradient loses most of its size between backward and the update."""

from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer

from lightning_guard.checks.update.inquiries.inquiry import Inquiry
from lightning_guard.checks.update.trace.edits import ScaledEdits
from lightning_guard.checks.update.verdict import Reason, Verdict
from lightning_guard.checks.update.weights.follower import Follower
from lightning_guard.compat.compiled import CompiledCode
from lightning_guard.engine.host import Host

_SURELY_SCALED = 1e-3
"""Where no line can be found, a norm below this is taken as evidence enough."""


class ClippingInquiry(Inquiry):
    """Looks in one update for an edit of gradients that still carry the loss scale."""

    def __init__(self, host: Host, compiled: CompiledCode, follower: Follower) -> None:
        super().__init__(host, compiled, follower)
        self._look = follower.shrunk[-1]
        self._edits = ScaledEdits(host.module, self._look.parameters.values())

    def batch_started(self, batch: Any, batch_idx: int, watching: ExitStack) -> None:
        if not (self._host.is_accumulating or self._compiled.has_run):
            watching.enter_context(self._edits.watching())

    def before_update(self, optimizer: Optimizer) -> None:
        if optimizer is self.follower.optimizer:
            self._edits.end()
            self.is_over = True

    def batch_ended(self) -> None:
        look, site = self._look, self._edits.last
        if self.is_over and (site or (self._compiled.has_run and look.norm < _SURELY_SCALED)):
            figures = {
                "loss_scale": look.scale,
                "gradient_norm": look.norm,
                "shrinkage": look.shrinkage,
            }
            self.verdicts = [Verdict(Reason.SCALED_CLIPPING, look.names, site, figures)]
