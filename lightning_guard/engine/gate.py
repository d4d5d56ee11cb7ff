"""Let the device decide whether a fused optimizer's update is made, so that the host need not wait.

Such an optimizer changes nothing while its `found_inf` is 1. That is how a GradScaler skips a step.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from lightning_guard.compat.grad_scaler import scaler_state, unscales_in_step
from lightning_guard.compat.optimizers import runs_only_torch
from lightning_guard.engine.ops.code_owner import is_within
from lightning_guard.engine.state.snapshot import Snapshot
from lightning_guard.engine.state.threads import OtherThreads

_FROM_THE_SCALER = ("found_inf", "grad_scale")


def can_be_gated(optimizer: Optimizer, device: torch.device) -> bool:
    """Say whether a `step` that is gated off does nothing at all, and so can be made again."""
    kind: Any = type(optimizer)
    return (
        unscales_in_step(optimizer)
        and is_within(kind.__module__, ("torch.optim",))
        and runs_only_torch(optimizer)
        and all(_is_ready(optimizer, group, device) for group in optimizer.param_groups)
        and _obeys_gate(kind, device)
    )


class GatedUpdate:
    """The optimizer's next `step`, which the device leaves out if `alarm` is 1.

    Args:
        counters: The dicts that the loop advances after an update, besides the parameter groups.

    Attributes:
        is_queued: The `step` has returned.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        alarm: Tensor,
        scaler: GradScaler | None,
        counters: Sequence[dict[str, Any]],
    ) -> None:
        self.optimizer, self.is_queued, self._alarm = optimizer, False, alarm
        self._tables = [(table, table.copy()) for table in (*optimizer.param_groups, *counters)]
        self._scaler = self._scaler_after = Snapshot([], scaler_state(scaler) if scaler else ())
        self._from_scaler: dict[str, Any] = {}
        self._hook = None
        if self._scaler:  # it sets the attribute itself, just before the step
            self._hook = optimizer.register_step_pre_hook(self._join_scaler)
        else:
            vars(optimizer)["found_inf"] = alarm

    def lift(self) -> None:
        """Take the gate away."""
        vars(self.optimizer).pop("found_inf", None)
        if self._hook:
            self._hook.remove()

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Put the counters and the scaler as they were. An exception leaves them so."""
        changes = [
            (table, key, then, table[key])
            for table, copy in self._tables
            for key, then in copy.items()
            if table.get(key, then) is not then
        ]
        for table, key, then, _ in changes:
            table[key] = then
        self._scaler_after = Snapshot([], self._scaler.tensors)
        self._scaler.restore(OtherThreads())
        yield
        for table, key, then, now in changes:
            is_lowered = key == "lr" and table[key] != then  # by a rollback's backoff
            table[key] = now * table[key] / then if is_lowered else now

    def make(self) -> None:
        """While `revisited`, make the update that the device has left out, and the scaler's."""
        own = vars(self.optimizer)
        own.update(self._from_scaler)
        try:
            if self.is_queued and (self._from_scaler or not self._hook):  # it may not have stepped
                self.optimizer.step()
        finally:
            for name in self._from_scaler:
                del own[name]
        self._scaler_after.restore(OtherThreads())

    def _join_scaler(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        own = vars(optimizer)
        self._from_scaler = {name: own[name] for name in _FROM_THE_SCALER}
        own["found_inf"] = own["found_inf"].maximum(self._alarm)


def _is_ready(optimizer: Optimizer, group: dict[str, Any], device: torch.device) -> bool:
    """A step that is left out would leave new state unset. Other devices get the alarm too late."""
    states, is_stateless = optimizer.state, group.get("momentum") == 0
    return bool(group.get("fused")) and all(
        parameter.device == device and (is_stateless or states.get(parameter))
        for parameter in group["params"]
        if parameter.grad is not None
    )


@cache
def _obeys_gate(kind: Any, device: torch.device) -> bool:
    weight = torch.ones(2, dtype=torch.float32, device=device, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    try:
        optimizer = kind([weight], lr=1.0, fused=True)
        optimizer.found_inf = weight.new_ones(())
        optimizer.step()
    except (RuntimeError, TypeError):  # not every device's kernel takes it
        return False
    return weight.tolist() == [1, 1]
