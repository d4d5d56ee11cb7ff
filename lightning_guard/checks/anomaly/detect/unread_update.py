"""An update that is queued before its test has been read."""

from collections.abc import Callable
from contextlib import suppress

from torch.optim import Optimizer

from lightning_guard.engine.gate import GatedUpdate
from lightning_guard.engine.host import Host
from lightning_guard.engine.monitor import DropUpdate
from lightning_guard.engine.readback import Readback


class UnreadUpdate:
    """Gates the optimizer's next `step` on a readback's alarm."""

    def __init__(self, host: Host, optimizer: Optimizer, readback: Readback) -> None:
        self.gate = GatedUpdate(optimizer, readback.alarm, host.scaler, host.counters())
        self._host, self._readback = host, readback

    def read(self, judge: Callable[[Optimizer], None]) -> bool:
        """Have it judged as if it were still to come, and return whether it is dropped."""
        gate = self.gate
        if not self._readback.has_alarm():
            judge(gate.optimizer)
            return False
        self._host.alarms += 1
        with gate.revisited(), suppress(DropUpdate):
            judge(gate.optimizer)
            gate.make()
            return False
        return True

    def end_unjudged(self, *, drops_spikes: bool) -> None:
        """Without the other ranks there is no diagnosis, but what would only warn still stands."""
        with suppress(RuntimeError):  # the device may be what has failed
            if self._readback.has_alarm():
                with self.gate.revisited():
                    if self._readback.is_finite() and not drops_spikes:
                        self.gate.make()
