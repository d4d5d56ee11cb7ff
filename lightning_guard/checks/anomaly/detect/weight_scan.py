"""Watch weights and optimizer state: when an update is at risk, and before a checkpoint."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_guard.checks.anomaly.detect.spikes import HUGE_GRADIENT
from lightning_guard.checks.anomaly.explain.optimizer import (
    Suspect,
    explain_damage,
    parameter_of,
    tensors_to_scan,
)
from lightning_guard.checks.anomaly.messages import NO_SYMPTOM
from lightning_guard.checks.anomaly.policy import Policy, Respond
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.tensors.finite import is_inexact, measure, non_finite
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.outputs import Position
from lightning_guard.hosts.trainer.host import opaque_engine
from lightning_guard.hosts.trainer.step import optimizers_of

UPDATES_PER_SCAN = 100
_CULPRIT_KEYS = ("dataset_indices", "batch_size")


class DamageWatch:
    """Scans after risky updates. On a device the result is read with the next step's one sync.

    Attributes:
        unread: The norms of the last scan, while they are still on the device.
        poisoned_buffers: Those that a reported fault has left non-finite.
        is_known: All ranks know that a checkpoint would hold damage.
        last_update: The batch whose update came last.
    """

    def __init__(
        self,
        trainer: Trainer,
        module: LightningModule,
        ranks: Ranks,
        policy: Policy,
        respond: Respond,
    ) -> None:
        self.unread: list[Tensor] = []
        self.last_update: Position | None = None
        self.updates = 0
        self._trainer = trainer
        self._module = module
        self._policy = policy
        self._respond = respond
        self.ranks = ranks
        self.is_known = False
        self._are_reads_free = self.ranks.world_size == 1 and module.device.type == "cpu"
        self._is_blind = opaque_engine(trainer) is not None
        self._suspects: dict[str, Suspect] = {}
        self._untried: dict[Optimizer, tuple[object, dict[str, Tensor]]] = {}
        self._is_half: dict[Optimizer, bool] = {}
        self._scanned: dict[str, Suspect] = {}
        self.poisoned_buffers: set[str] = set()
        self._is_reported = False
        self._is_state_excused = False
        self._is_open = True
        self._last_clean_step = trainer.global_step
        # Such as the -inf of forbidden transitions. If they do harm, the step's test will tell.
        self._deliberate = set(non_finite(self._weights(), module.device))

    def before_update(
        self, position: Position, optimizer: Optimizer, parameters: dict[str, Tensor], norm: float
    ) -> None:
        """Choose what to scan after an update, given its parameters and its gradient's norm."""
        self.updates += 1
        if self._is_blind:
            return
        self.last_update = position
        known, untried = self._untried.get(optimizer, (None, {}))
        if known is not parameters:
            untried = dict(parameters)
            self._untried[optimizer] = parameters, untried
            self._is_half[optimizer] = any(p.dtype == torch.float16 for p in parameters.values())
        first = {name: p for name, p in untried.items() if p.grad is not None}
        if first:
            self._note_masks(first)
            for name in first:
                del untried[name]
        rates = [g["lr"] for g in optimizer.param_groups if isinstance(g.get("lr"), (int, float))]
        is_violent = math.isfinite(norm) and not norm * (1 + sum(rates)) < HUGE_GRADIENT
        if is_violent or self._is_half[optimizer] or self.updates % UPDATES_PER_SCAN == 0:
            self._suspect(optimizer, parameters, with_state=True)
            return
        if not type(optimizer).__module__.startswith("torch."):  # its formula may hold a 0/0
            self._suspect(optimizer, parameters, with_state=False)
        if first:
            self._suspect(optimizer, first, with_state=True)

    def after_batch(self, spike: Finding | None) -> None:
        """Start the scan that is due. After a `spike`, read it at once."""
        if self._suspects:
            self._scanned, self._suspects = self._suspects, {}
            self.unread = measure(tensors_to_scan(self._scanned, optimizers_of(self._module))).norms
        if spike is not None or (self.unread and self._are_reads_free):
            self.settle(spike)

    def settle(self, spike: Finding | None = None) -> None:
        """Read the last scan exactly, and report damage. All ranks must call this."""
        scanned, self._scanned = self._scanned, {}
        unread, self.unread = self.unread, []
        if self.ranks.world_size == 1 and not unread:
            return
        self._report(self._damaged(scanned), scanned, spike)

    def dismiss(self) -> None:
        """Forget the last scan, which the step's test has read and found finite."""
        self.unread, self._scanned = [], {}

    def accept(self, *, weights: bool, buffers: list[str]) -> None:
        """Note that a reported fault was let through, so that its damage is no new finding."""
        self.poisoned_buffers.update(buffers)
        self._is_reported |= weights
        self.is_known |= weights or bool(buffers)

    def is_ruined(self) -> bool:
        """Say whether weights are still non-finite from damage that has been reported."""
        if not self._is_reported:
            return False
        weights = {n: w for n, w in self._weights().items() if n not in self._deliberate}
        self._is_reported = self.ranks.any(bool(non_finite(weights, self._module.device)))
        return self._is_reported

    def scan(self) -> bool:
        """Report damage to anything that a checkpoint would hold. All ranks must call this."""
        self.settle()
        suspects = self._every_weight()
        labels = self._damaged(suspects)
        self._report(labels, suspects, None, since=self._last_clean_step)
        self.is_known = self.ranks.any(self._would_spoil_checkpoint(labels))
        if not self.is_known:
            self._last_clean_step, self._is_reported = self._trainer.global_step, False
        return self.is_known

    def is_damaged_here(self) -> bool:
        return self._would_spoil_checkpoint(self._damaged(self._every_weight()))

    def close(self) -> None:
        """Stop reporting; the checkpoint gate may still ask while an exception unwinds."""
        self._is_open = False

    def _every_weight(self) -> dict[str, Suspect]:
        return {n: Suspect(p) for n, p in self._weights().items() if n not in self._deliberate}

    def _would_spoil_checkpoint(self, damaged: list[str]) -> bool:
        if self._is_state_excused:
            damaged = [label for label in damaged if label == parameter_of(label)]
        buffers = {n: b for n, b in self._module.named_buffers() if n in self.poisoned_buffers}
        return bool(damaged or non_finite(buffers, self._module.device))

    def _suspect(
        self, optimizer: Optimizer, parameters: dict[str, Tensor], *, with_state: bool
    ) -> None:
        groups = map(dict, optimizer.param_groups)
        settings = {id(p): group for group in groups for p in group["params"]}
        for name, parameter in parameters.items():
            if parameter.grad is not None and name not in self._deliberate:
                own = settings.get(id(parameter), {})
                self._suspects[name] = Suspect.about_to_change(parameter, own, with_state)

    def _note_masks(self, parameters: dict[str, Tensor]) -> None:
        """Excuse infinities that the step itself has put into weights before their first update."""
        dense = {n: p for n, p in parameters.items() if p.grad is not None and not p.grad.is_sparse}
        self._deliberate.update(non_finite(dense, self._module.device))

    def _weights(self) -> dict[str, Tensor]:
        if self._is_blind:
            return {}
        parameters = self._module.named_parameters()
        return {name: p for name, p in parameters if not is_lazy(p) and is_inexact(p)}

    def _damaged(self, suspects: Mapping[str, Suspect]) -> list[str]:
        return non_finite(
            tensors_to_scan(suspects, optimizers_of(self._module)), self._module.device
        )

    def _report(
        self,
        labels: list[str],
        suspects: Mapping[str, Suspect],
        spike: Finding | None,
        since: int | None = None,
    ) -> None:
        if not self._is_open or self.last_update is None:
            return
        own = None
        if labels:
            name = parameter_of(labels[0])
            optimizers = optimizers_of(self._module)
            own = explain_damage(self.last_update, name, suspects[name], optimizers)
        finding = next(filter(None, self.ranks.gather(own)), None)
        if finding is None or self._is_reported:
            return
        self._is_reported = True
        if since is not None:
            finding.evidence["facts"]["Clean"] = f"The last full scan was at global step {since}."
        decision = self._policy.decide(_with_culprits(finding, spike), NO_SYMPTOM, 1, None, False)
        self._is_state_excused = decision is None or decision[1] == "warn"
        self.is_known |= not self._is_state_excused
        if decision is not None:
            self._respond(*decision)


def _with_culprits(finding: Finding, spike: Finding | None) -> Finding:
    if spike is None:
        return finding
    evidence = finding.evidence | {k: v for k, v in spike.evidence.items() if k in _CULPRIT_KEYS}
    rows = {k: v for k, v in spike.evidence["facts"].items() if k == "Rows"}
    evidence["facts"] = rows | evidence["facts"] | {"Before": spike.summary}
    return replace(finding, samples=spike.samples, rank=spike.rank, evidence=evidence)
