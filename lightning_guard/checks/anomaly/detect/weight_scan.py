"""Watch weights and optimizer state: when an update is at risk, and before a checkpoint."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_guard.checks.anomaly.detect.spikes import HUGE_GRADIENT
from lightning_guard.checks.anomaly.explain.update_damage import (
    Suspect,
    explain_damage,
    parameter_of,
    tensors_to_scan,
)
from lightning_guard.checks.anomaly.fault import Fault
from lightning_guard.compat.tensors import stored_indices
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.tensors.finite import is_inexact, non_finite
from lightning_guard.engine.tensors.norms import measure
from lightning_guard.findings.fields import Position

UPDATES_PER_SCAN = 100
_FAILURE = "could not scan the weights"
Groups = list[dict[str, Any]]


class WeightScanner:
    """Scans after risky updates. On a device the result is read with the next step's one sync.

    Attributes:
        unread: The norms of the last scan, while they are still on the device.
        poisoned_buffers: Those that a reported fault has left non-finite.
        is_known: All ranks know that a checkpoint would hold damage.
        last_update: The batch whose update came last.
    """

    def __init__(self, runner: Runner) -> None:
        self.unread: list[Tensor] = []
        self.last_update: Position | None = None
        self.updates = 0
        self.is_known = False
        self.ranks, host = runner.ranks, runner.host
        self._runner, self._host, self._was_damaged = runner, host, False
        self._module, self._device = host.module, host.device
        self._are_reads_free = self.ranks.world_size == 1 and host.device.type == "cpu"
        self._is_blind = host.parallelism.opaque_engine is not None
        self._suspects: dict[str, Suspect] = {}
        self._untried: dict[Optimizer, tuple[object, dict[str, Tensor]]] = {}
        self._is_half: dict[Optimizer, bool] = {}
        self._scanned: dict[str, Suspect] = {}
        self.poisoned_buffers: set[str] = set()
        # After a report, further damage is no news. If the run goes on in spite of it, its
        # checkpoints need only finite weights, whatever the optimizer's state holds.
        self._is_reported = self._is_tolerated = False
        self._last_clean_step = host.global_step
        # Weights may hold -inf as a mask. If that does harm, the step's test will tell.
        self._deliberate: set[str] = set()
        self._deliberate.update(self._non_finite(self._weights()))

    def before_update(
        self, position: Position, optimizer: Optimizer, parameters: dict[str, Tensor], norm: float
    ) -> None:
        """Choose what to scan after an update, given its gradient's norm."""
        self.updates += 1
        if self._is_blind:
            return
        self.last_update, groups = position, optimizer.param_groups
        known, untried = self._untried.get(optimizer, (None, {}))
        if known is not parameters:
            untried = dict(parameters)
            self._untried[optimizer] = parameters, untried
            self._is_half[optimizer] = any(p.dtype == torch.float16 for p in parameters.values())
        first = untried and {name: p for name, p in untried.items() if p.grad is not None}
        if first:
            self._note_masks(first)
            for name in first:
                del untried[name]
        rates = sum([abs(g["lr"]) for g in groups if isinstance(g.get("lr"), (int, float))])
        is_violent = norm < math.inf and not norm * (1 + rates) < HUGE_GRADIENT  # or a NaN rate
        if is_violent or self._is_half[optimizer] or self.updates % UPDATES_PER_SCAN == 0:
            self._suspect(groups, parameters, with_state=True)
            return
        if not _is_torchs(optimizer):  # its formula may hold a 0/0
            self._suspect(groups, parameters, with_state=False)
        if first:
            self._suspect(groups, first, with_state=True)

    def idle_updates(self, optimizer: Optimizer) -> int:
        """Return how many of the next updates need no scan, unless their gradients are huge."""
        is_busy = self.unread or self.is_known or self._is_half.get(optimizer, True)
        if is_busy or not _is_torchs(optimizer):
            return 0
        return (-self.updates - 1) % UPDATES_PER_SCAN

    def after_batch(self) -> bool:
        """Start the scan that is due, and return whether reading it now would cost nothing."""
        if self._suspects:
            self._scanned, self._suspects = self._suspects, {}
            with self._host.outputs.tolerating(_FAILURE):
                self.unread = measure(tensors_to_scan(self._scanned, self._host.optimizers)).norms
        return bool(self.unread) and self._are_reads_free

    def read(self, spike: Fault | None = None) -> Fault | None:
        """Read the last scan exactly, and return new damage. All ranks must call this."""
        scanned, self._scanned = self._scanned, {}
        unread, self.unread = self.unread, []
        if self.ranks.world_size == 1 and not unread:
            return None
        return self._new_damage(self._damaged(scanned), scanned, spike)

    def note_reported(self, *, is_tolerated: bool) -> None:
        self._is_reported, self._is_tolerated = True, is_tolerated
        self.is_known |= not is_tolerated

    def dismiss(self) -> None:
        """Forget the last scan, which the step's test has read and found finite."""
        self.unread, self._scanned = [], {}

    def accept(self, *, weights: bool, buffers: list[str]) -> None:
        """Note that a reported fault was let through, so that its damage is no new finding."""
        self.poisoned_buffers.update(buffers)
        self._is_reported |= weights
        self.is_known |= weights or bool(buffers)

    def start_afresh(self) -> None:
        """Note that a rollback has undone all damage."""
        self.dismiss()
        self._suspects = {}
        self.is_known = self._is_reported = self._is_tolerated = False
        self.poisoned_buffers.clear()
        self._last_clean_step = self._host.global_step

    def is_ruined(self) -> bool:
        """Say whether weights are still non-finite from damage that has been reported."""
        if self._is_reported:
            self._is_reported = self.ranks.any(bool(self._non_finite(self._weights())))
        return self._is_reported

    def scan(self) -> Fault | None:
        """Return new damage to anything that a checkpoint would hold. All ranks must call this."""
        suspects = self._every_weight()
        self._was_damaged = bool(labels := self._damaged(suspects))
        return self._new_damage(labels, suspects, None, since=self._last_clean_step)

    def end_scan(self) -> bool:
        """Return whether a checkpoint would hold damage, now that a rollback may have mended it."""
        labels = self._damaged(self._every_weight()) if self._was_damaged else []
        self.is_known = self.ranks.any(self._would_spoil_checkpoint(labels))
        if not self.is_known:
            self._last_clean_step = self._host.global_step
            self._is_reported = False
        return self.is_known

    def is_damaged_here(self) -> bool:
        return self._would_spoil_checkpoint(self._damaged(self._every_weight()))

    def _every_weight(self) -> dict[str, Suspect]:
        return {name: Suspect(parameter) for name, parameter in self._weights().items()}

    def _would_spoil_checkpoint(self, damaged: list[str]) -> bool:
        if self._is_tolerated:
            damaged = [label for label in damaged if label == parameter_of(label)]
        buffers = {n: b for n, b in self._module.named_buffers() if n in self.poisoned_buffers}
        return bool(damaged or self._non_finite(buffers))

    def _suspect(self, groups: Groups, parameters: dict[str, Tensor], *, with_state: bool) -> None:
        settings = {id(p): group for group in map(dict, groups) for p in group["params"]}
        for name, p in parameters.items():
            if p.grad is not None and name not in self._deliberate:
                rows = stored_indices(p.grad)[0].clone() if p.grad.is_sparse else None
                self._suspects[name] = Suspect(p, rows, settings.get(id(p)), with_state)

    def _note_masks(self, parameters: dict[str, Tensor]) -> None:
        """Excuse infinities that the step itself has put into weights before their first update."""
        dense = {n: p for n, p in parameters.items() if p.grad is not None and not p.grad.is_sparse}
        self._deliberate.update(self._non_finite(dense))

    def _weights(self) -> dict[str, Tensor]:
        if self._is_blind:
            return {}
        watched = ((n, p) for n, p in self._module.named_parameters() if n not in self._deliberate)
        return {name: p for name, p in watched if not is_lazy(p) and is_inexact(p)}

    def _damaged(self, suspects: Mapping[str, Suspect]) -> list[str]:
        with self._host.outputs.tolerating(_FAILURE):
            return non_finite(tensors_to_scan(suspects, self._host.optimizers), self._device)
        return []

    def _non_finite(self, tensors: Mapping[str, Tensor]) -> list[str]:
        with self._host.outputs.tolerating(_FAILURE):
            return non_finite(tensors, self._device)
        return []

    def _new_damage(
        self,
        labels: list[str],
        suspects: Mapping[str, Suspect],
        spike: Fault | None,
        since: int | None = None,
    ) -> Fault | None:
        # The host may still ask about a checkpoint while an exception unwinds.
        if not self._runner.is_running or self.last_update is None:
            return None
        own, optimizers = None, self._host.optimizers
        if labels:
            name = parameter_of(labels[0])
            own = explain_damage(self.last_update, name, suspects[name], optimizers, since, spike)
        fault = self.ranks.first_given(own)
        return None if self._is_reported else fault


def _is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.")
