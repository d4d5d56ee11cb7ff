"""What the loss calls of a whole training step have shown."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_guard.engine.batches.tree import clone_batch, tensor_leaves
from lightning_guard.engine.readback import QueuedCopy
from lightning_guard.engine.rerun.sandbox import Sandbox
from lightning_guard.engine.step import Observer, Step
from lightning_guard.observe.losses.calls import LossCall, LossRecorder, is_plain

_MOST_TOKENS = 2**20


@dataclass
class StepLosses:
    """One step's loss calls. Read it when it `has_arrived`, or it will wait for the device.

    Attributes:
        is_early: It is one of the first few steps. Only those have `members`: by their places, the
            batch's tensors that may hold labels, tokens or masks.
        earlier: The step that was recorded before this one, during those steps.
    """

    recorder: LossRecorder
    is_early: bool = False
    earlier: "StepLosses | None" = None
    _members: dict[str, QueuedCopy] = field(default_factory=dict)
    _loss: QueuedCopy | None = None
    _scale: QueuedCopy | None = None

    @property
    def calls(self) -> list[LossCall]:
        return self.recorder.calls

    @property
    def members(self) -> dict[str, Tensor]:
        return {place: copy.on_cpu() for place, copy in self._members.items()}

    @property
    def loss(self) -> float:
        return float(self._loss.on_cpu()) if self._loss else math.nan

    @property
    def has_arrived(self) -> bool:
        copies = (copy for call in self.calls for copy in call.copies.values())
        return all(copy.has_arrived for copy in (*copies, self._scale) if copy)

    def keep_members(self, batch: Any) -> None:
        for place, member in tensor_leaves(batch).items():
            if is_plain(member) and member.ndim in (1, 2) and member.numel() <= _MOST_TOKENS:
                self._members[place] = QueuedCopy(member.detach().clone())

    def follow(self, loss: Tensor) -> None:
        """Note the step's loss, and later the factor that the loop or a GradScaler gives it."""

        def note_scale(gradient: Tensor) -> None:
            self._scale = QueuedCopy(gradient.detach().float().sum())

        if loss.requires_grad:
            self._loss = QueuedCopy(loss.detach().float().sum())
            loss.register_hook(note_scale)

    def share_of(self, calls: list[LossCall]) -> float:
        """Return roughly the share of some calls in the step's loss, or NaN without backward."""
        if not (self._loss and self._scale):
            return math.nan
        parts = [each.copies["value"].on_cpu() * each.copies["share"].on_cpu() for each in calls]
        return float(sum(parts, torch.zeros(())) / (self._loss.on_cpu() * self._scale.on_cpu()))


class _Completing(Observer):
    """Runs backward only as far as the loss calls, which costs next to nothing."""

    def __init__(self, seen: StepLosses) -> None:
        self._seen = seen

    def on_loss(self, loss: Tensor) -> None:
        self._seen.follow(loss)
        if loss.requires_grad and (edges := self._seen.recorder.edges):
            torch.autograd.grad(loss.sum(), edges, retain_graph=True, allow_unused=True)
            edges.clear()


def record_rerun(seen: StepLosses, sandbox: Sandbox, step: Step, batch: Any) -> None:
    """Fill in `seen` from a forward pass in a sandbox."""
    with sandbox.attempt(seen.recorder.listening(is_rerun=True)):
        step.run(clone_batch(batch), _Completing(seen))
    seen.recorder.edges.clear()
