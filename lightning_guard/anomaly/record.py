"""Keep, before each step, what a rerun or a rollback needs."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.anomaly.sentinel import is_finite, is_inexact
from lightning_guard.findings.run import Position
from lightning_guard.runtime.strategies import opaque_engine
from lightning_guard.runtime.torch_private import local_part, stored_values, tensors_in, version_of
from lightning_guard.step.batch import clone_batch, clone_leaf, rebuild
from lightning_guard.step.inventory import Inventory
from lightning_guard.step.rerun import draws_batches_itself
from lightning_guard.step.snapshot import Snapshot, overwrite, tensors_at

STEPS_PER_INVENTORY = 256


@dataclass
class Update:
    """An optimizer's parameters, and perhaps its state, just before it stepped."""

    optimizer: Optimizer
    weights: dict[Tensor, Tensor]
    state: dict[Tensor, Any] | None


@dataclass
class StepRecord:
    """The start of one step.

    Attributes:
        arguments: The step's, with a copy of the batch first.
        obstacle: Why the step cannot be rerun, if it cannot.
        updates: The optimizer steps taken inside a manually optimizing step, in order; `None` for
            one that changed nothing.
        host_batch: The batch's tensors by place, from before their transfer to a device.
        is_reversible: The record covers every update that the step has made.
    """

    position: Position
    hook: str
    arguments: tuple[Any, ...]
    snapshot: Snapshot
    buffers: dict[str, Tensor] = field(default_factory=dict)
    obstacle: str | None = None
    updates: list[Update | None] = field(default_factory=list)
    is_reversible: bool = True
    spare_bytes: float = 0
    host_batch: dict[str, Tensor] = field(default_factory=dict)

    @property
    def batch(self) -> Any:
        return self.arguments[0]

    def was_finite(self, buffer: str) -> bool:
        """Say whether a buffer existed and was finite before the step."""
        tensor = self.buffers.get(buffer)
        saved = None if tensor is None else self.snapshot.copy_of(local_part(tensor))
        return saved is not None and is_finite(saved)

    def was_sound_before_update(self, parameter: Tensor) -> bool:
        """Say whether the step updated a parameter that was finite until then."""
        saved = (u.weights[parameter] for u in self.updates if u and parameter in u.weights)
        return any(map(is_finite, saved))

    def keep_batch(self) -> None:
        """Replace the batch, which the step may overwrite, with a copy, within the budget."""

        def copied(node: Any) -> Any:
            if isinstance(node, (Tensor, np.ndarray)):
                self.spare_bytes -= (
                    stored_values(node) if isinstance(node, Tensor) else node
                ).nbytes
                if self.spare_bytes >= 0:
                    return clone_leaf(node)
            return node

        self.arguments = (rebuild(self.batch, copied), *self.arguments[1:])
        if self.spare_bytes < 0:
            self.obstacle = "its batch and buffers exceed `max_snapshot_mb`"

    def keep_update(self, optimizer: Optimizer, *, with_state: bool) -> bool:
        """Save what an optimizer is about to change. Return whether the budget allowed it."""
        groups = optimizer.param_groups
        parameters = [p for group in groups for p in group["params"] if p.grad is not None]
        states = [optimizer.state.get(p) for p in parameters] if with_state else []
        needed = parameters + tensors_in([list(state.values()) for state in states if state])
        self.spare_bytes -= sum(local_part(tensor).nbytes for tensor in needed)
        if self.spare_bytes < 0:
            self.skip_update("the weights from before its update exceed `max_snapshot_mb`")
            return False
        state = dict(zip(parameters, map(clone_batch, states), strict=True)) if with_state else None
        self.updates.append(Update(optimizer, {p: p.detach().clone() for p in parameters}, state))
        return True

    def skip_update(self, reason: str) -> None:
        """Note an update that is not saved."""
        self.updates.append(None)
        self.obstacle = self.obstacle or reason
        self.is_reversible = False

    def restore_buffers(self, module: LightningModule) -> None:
        for name, tensor in self.buffers.items():
            owner, _, key = name.rpartition(".")
            vars(module.get_submodule(owner))["_buffers"][key] = tensor
            if (saved := self.snapshot.copy_of(local_part(tensor))) is not None:
                overwrite([local_part(tensor)], [saved])

    def undo_updates(self) -> None:
        for update in filter(None, reversed(self.updates)):
            weights = update.weights
            overwrite([local_part(p) for p in weights], [local_part(w) for w in weights.values()])
            for parameter, state in (update.state or {}).items():
                if state is None:
                    update.optimizer.state.pop(parameter, None)
                else:
                    update.optimizer.state[parameter] = state


class Recorder:
    """Makes a `StepRecord` in time that follows the batch and the buffers, not the weights."""

    def __init__(self, module: LightningModule, *, budget_bytes: float, rerun: bool) -> None:
        self._module = module
        self._budget = budget_bytes
        self._rerun = rerun
        self._steps = 0
        self._inventory: Inventory | None = None
        self._buffer_slots: dict[str, tuple[dict[str, Any], str]] = {}
        self._obstacles: dict[str, str | None] = {}
        self._large = _LargeBuffers()

    def forget(self) -> None:
        """Let go of the user's containers, which are often replaced between epochs."""
        self._inventory = None

    def record(self, position: Position, hook: str, arguments: tuple[Any, ...]) -> StepRecord:
        steps = self._steps
        self._steps += 1
        # Steps add attributes early in a run, and seldom later.
        if self._inventory is None or steps < 3 or steps % STEPS_PER_INVENTORY == 0:
            self._inventory = self._take_inventory()
        snapshot = Snapshot(self._inventory, self._module.device, quick=True)
        record = StepRecord(position, hook, arguments, snapshot, self._all_buffers())
        record.obstacle = self._obstacle(hook)
        record.spare_bytes = self._budget
        if snapshot.large:
            self._large.add_to(record)
        if record.obstacle is None:
            record.keep_batch()
        return record

    def changed_buffers(self, excluded: Container[str]) -> dict[str, Tensor]:
        """Return the floating-point buffers that the step may have written."""
        return {
            name: tensor
            for name, tensor in self._all_buffers().items()
            if is_inexact(tensor) and name not in excluded and not self._large.is_unchanged(tensor)
        }

    def _all_buffers(self) -> dict[str, Tensor]:
        return {
            name: tensor
            for name, (holder, key) in self._buffer_slots.items()
            if (tensor := holder.get(key)) is not None
        }

    def _take_inventory(self) -> Inventory:
        self._buffer_slots = {
            f"{prefix}.{key}".lstrip("."): (holder, key)
            for prefix, child in self._module.named_modules()
            for holder in [vars(child)["_buffers"]]
            for key in holder
            if not torch.nn.parameter.is_lazy(holder[key])
        }
        self._large.look_for_hidden_edits(tensors_at(list(self._buffer_slots.values())))
        return Inventory([self._module], thorough=False)

    def _obstacle(self, hook: str) -> str | None:
        if hook not in self._obstacles:
            self._obstacles[hook] = None if self._rerun else "`rerun=False` is set"
            if engine := opaque_engine(self._module.trainer):
                self._obstacles[hook] = f"{engine} does not allow it"
            if draws_batches_itself(self._module, hook):
                self._obstacles[hook] = "it takes `dataloader_iter`, so a rerun would consume data"
        return self._obstacles[hook]


class _LargeBuffers:
    """Copies of large buffers, renewed only when one changes: most are constant tables."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Tensor, int, Tensor]] = {}
        self._edited_through_data: set[int] = set()

    def is_unchanged(self, tensor: Tensor) -> bool:
        entry = self._copies.get(id(tensor))
        if entry is None or id(tensor) in self._edited_through_data:
            return False
        return entry[1] == version_of(tensor)

    def add_to(self, record: StepRecord) -> None:
        large = set(map(id, record.snapshot.large))
        copies = {}
        for tensor in record.buffers.values():
            if id(tensor) in large and id(tensor) not in copies:
                record.spare_bytes -= tensor.nbytes
                if record.spare_bytes < 0:
                    record.is_reversible = False
                    continue
                kept = self._copies[id(tensor)][2] if self.is_unchanged(tensor) else tensor.clone()
                copies[id(tensor)] = (tensor, version_of(tensor), kept)
                record.snapshot.include(tensor, kept)
        self._copies = copies

    def look_for_hidden_edits(self, buffers: list[Tensor]) -> None:
        """Find buffers that change without their version counter, and copy those every step."""
        for tensor in buffers:
            if self.is_unchanged(tensor) and not tensor.equal(self._copies[id(tensor)][2]):
                self._edited_through_data.add(id(tensor))
