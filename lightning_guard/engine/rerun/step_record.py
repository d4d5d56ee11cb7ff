"""The start of one step: what a rerun or a rollback needs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_guard.compat.dispatch import tensors_in
from lightning_guard.compat.tensors import buffer_registry, clones, local_part, stored_values
from lightning_guard.engine.batches.tree import clone_batch, clone_leaf, once_each, rebuild
from lightning_guard.engine.state.snapshot import Snapshot
from lightning_guard.engine.state.undo_writes import overwrite
from lightning_guard.engine.step import Step
from lightning_guard.engine.tensors.finite import is_finite
from lightning_guard.findings.fields import Position


@dataclass
class Update:
    """An optimizer's parameters, and perhaps its state, just before it stepped."""

    optimizer: Optimizer
    weights: dict[Tensor, Tensor]
    state: dict[Tensor, Any] | None


class EarlierStep(NamedTuple):
    """What is kept of a record, to run its batch again later."""

    position: Position
    step: Step
    batch: Any


@dataclass
class StepRecord:
    """The start of one step.

    Attributes:
        batch: A copy, unless there is an obstacle.
        obstacle: Why the step cannot be rerun, if it cannot.
        updates: The optimizer steps taken inside a manually optimizing step, in order; `None` for
            one that changed nothing.
        cpu_batch: The batch's tensors by place, from before their transfer to a device.
        is_reversible: The record covers every update that the step has made.
    """

    position: Position
    step: Step
    batch: Any
    device: torch.device
    snapshot: Snapshot
    buffers: dict[str, Tensor] = field(default_factory=dict)
    obstacle: str | None = None
    updates: list[Update | None] = field(default_factory=list)
    is_reversible: bool = True
    spare_bytes: float = 0
    cpu_batch: dict[str, Tensor] = field(default_factory=dict)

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

        def copied(leaf: Any) -> Any:
            is_dense = getattr(leaf, "layout", torch.strided) is torch.strided
            self.spare_bytes -= (leaf if is_dense else stored_values(leaf)).nbytes
            return clone_leaf(leaf) if self.spare_bytes >= 0 else leaf

        batch = self.batch
        if _is_flat(batch):  # the usual batch, at half the cost
            self.spare_bytes -= sum([leaf.nbytes for leaf in batch])
            batch = type(batch)(clones(batch)) if self.spare_bytes >= 0 else batch
        else:
            batch = rebuild(batch, once_each(copied))
        self.batch = batch
        if self.spare_bytes < 0:
            self.obstacle = "its batch and buffers exceed `max_snapshot_mb` or the free memory"

    def keep_update(self, optimizer: Optimizer, *, with_state: bool) -> bool:
        """Save what an optimizer is about to change. Return whether the budget allowed it."""
        groups = optimizer.param_groups
        parameters = [p for group in groups for p in group["params"] if p.grad is not None]
        states = [optimizer.state.get(p) for p in parameters] if with_state else []
        needed = parameters + tensors_in([list(state.values()) for state in states if state])
        self.spare_bytes -= sum(local_part(tensor).nbytes for tensor in needed)
        if self.spare_bytes < 0:
            self.skip_update(
                "the weights from before its update exceed `max_snapshot_mb` or the free memory"
            )
            return False
        state = dict(zip(parameters, map(clone_batch, states), strict=True)) if with_state else None
        self.updates.append(Update(optimizer, {p: p.detach().clone() for p in parameters}, state))
        return True

    def skip_update(self, reason: str) -> None:
        """Note an update that is not saved."""
        self.updates.append(None)
        self.obstacle = self.obstacle or reason
        self.is_reversible = False

    def restore_buffers(self, names: Iterable[str] | None = None) -> None:
        for name in self.buffers if names is None else names:
            tensor, (registry, key) = self.buffers[name], _place_of(name, self.step.module)
            if key in registry:
                registry[key] = tensor
            if (saved := self.snapshot.copy_of(local_part(tensor))) is not None:
                overwrite([local_part(tensor)], [saved])

    @contextmanager
    def buffers_rewound(self, names: Sequence[str]) -> Iterator[None]:
        """Put some buffers as they were before the step. An exception leaves them so."""
        names = [name for name in names if name in self.buffers]
        places = [_place_of(name, self.step.module) for name in names]
        held = [(registry, key, registry[key]) for registry, key in places if key in registry]
        tensors = [local_part(self.buffers[name]) for name in names]
        values = [tensor.detach().clone() for tensor in tensors]
        self.restore_buffers(names)
        yield
        with suppress(RuntimeError):  # a sticky device error must not bury the finding
            overwrite(tensors, values)
        for registry, key, tensor in held:
            registry[key] = tensor


def _place_of(buffer: str, module: nn.Module) -> tuple[dict[str, Any], str]:
    owner, _, key = buffer.rpartition(".")
    return buffer_registry(module.get_submodule(owner)), key


def _is_flat(batch: Any) -> bool:
    """Say whether a batch is a plain sequence of distinct, dense tensors that need no gradient."""
    if type(batch) not in (list, tuple):
        return False
    plain = {
        id(leaf)
        for leaf in batch
        if type(leaf) is Tensor and leaf.layout is torch.strided and not leaf.requires_grad
    }
    return len(plain) == len(batch)
