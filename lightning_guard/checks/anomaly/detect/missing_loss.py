"""Find a step that gives no loss for a long stretch, so that nothing is trained."""

from lightning_guard.engine.host import Host
from lightning_guard.findings.finding import Finding

_LONG_STRETCH = 100
_LEAST_AT_THE_END = 10


class MissingLoss:
    """Counts the batches in a row that gave no loss, ran no backward pass and made no update.

    Attributes:
        stretch: That count. The caller resets it.
    """

    def __init__(self, host: Host) -> None:
        self.stretch = 0
        self._host, self._is_reported = host, False
        self._first_batch = max(host.total_batch_idx, 0)

    def new_finding(self, *, has_ended: bool) -> Finding | None:
        host = self._host
        batches = host.total_batch_idx + 1 - self._first_batch
        # At the start it may be a warm-up, as when a replay buffer fills.
        is_long = self.stretch >= _LONG_STRETCH and self.stretch < batches - 1
        is_most = has_ended and self.stretch >= max(_LEAST_AT_THE_END, batches / 2)
        has_optimizer = any(group["params"] for o in host.optimizers for group in o.param_groups)
        if self._is_reported or not (has_optimizer and (is_long or is_most)):
            return None
        self._is_reported = True
        return Finding(
            check="anomaly",
            severity="warning",
            cause="no_loss",
            summary=f"The training step has given no loss for {self.stretch} batches in a row, so "
            "the model is not being trained.",
            hint="Look at the condition under which the step returns None, and check that every "
            "other path returns the loss.",
            evidence={"batches": self.stretch},
            **host.position(host.batch_idx),
        )
