"""Record the calls of torch's loss functions and embeddings in one step, without a sync."""

import math
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lightning_guard.compat.devices import is_capturing
from lightning_guard.engine.batches.tree import tensor_leaves
from lightning_guard.engine.host import Host
from lightning_guard.engine.ops.function_mode import FunctionCall
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.readback import QueuedCopy
from lightning_guard.engine.step import Observer
from lightning_guard.observe.call_listener import Around, BatchRerun, CallListener
from lightning_guard.observe.elements import is_plain
from lightning_guard.observe.losses.calls import KINDS, LossCall, loss_arguments

_LOOKUPS = ("embedding", "one_hot")
_MOST_CALLS = 32
"""A decoder may call its loss once for each position. The last calls are kept."""
_MOST_TOKENS = 2**20


class Lookup(NamedTuple):
    """A call that turns a matrix of tokens into vectors."""

    site: Site
    tokens: QueuedCopy


class StepLosses(CallListener, Observer):
    """Samples of what one step's loss functions are given. Backward tells which of them count.

    Read it when it `has_arrived`, or it will wait for the device.

    Attributes:
        is_early: It is one of the first few steps. Only those have the following attributes.
        earlier: The step that was recorded before this one.
        members: By their places, the batch's tensors that may hold labels, tokens or masks.
        lookups: The calls of embeddings.
        selections: Each time that a mask picked from a matrix of integers: the matrix and the mask.
    """

    def __init__(self, host: Host, batch: Any, *, is_early: bool) -> None:
        super().__init__(host.module, {*KINDS, *_LOOKUPS, "__getitem__"} if is_early else KINDS)
        self.is_early, self._device = is_early, host.device
        self.earlier: StepLosses | None = None
        self.members = {
            place: QueuedCopy(member.detach().clone())
            for place, member in tensor_leaves(batch if is_early else ()).items()
            if is_plain(member) and member.ndim in (1, 2) and member.numel() <= _MOST_TOKENS
        }
        self.lookups: deque[Lookup] = deque(maxlen=_MOST_CALLS)
        self.selections: deque[tuple[QueuedCopy, QueuedCopy]] = deque(maxlen=_MOST_CALLS)
        self._calls: deque[LossCall] = deque(maxlen=_MOST_CALLS)
        self._edges: list[GradientEdge] = []
        self._loss: QueuedCopy | None = None
        self._scale: QueuedCopy | None = None

    @property
    def calls(self) -> list[LossCall]:
        """The calls on the way to the step's loss, once backward has run."""
        return [call for call in self._calls if "weight" in call]

    @property
    def is_full(self) -> bool:
        return len(self._calls) == _MOST_CALLS

    @property
    def loss(self) -> float:
        return float(self._loss.on_cpu()) if self._loss else math.nan

    @property
    def has_arrived(self) -> bool:
        copies = (copy for call in self.calls for copy in call.copies.values())
        return all(copy.has_arrived for copy in (*copies, self._scale) if copy)

    def share_of(self, calls: list[LossCall]) -> float:
        """Return roughly the share of some calls in the step's loss, or NaN without backward."""
        if not self._scale:
            return math.nan
        total = sum((each["value"] * each["share"] for each in calls), torch.zeros(()))
        return abs(float(total / (self.loss * self._scale.on_cpu())))

    def record(self, rerun: BatchRerun) -> None:
        """Listen to a rerun instead of the real step."""
        rerun.run(self, observer=self)
        self._edges.clear()

    def around(self, call: FunctionCall) -> Around:
        given = call.argument(0, "input")
        if not is_plain(given) or not given.numel() or is_capturing(self._device):
            return
        if call.name in KINDS and given.requires_grad:
            result = yield call
            if result.requires_grad and (arguments := loss_arguments(call)):
                self._calls.append(LossCall(call, self.site(call.name), result, *arguments))
                if self._is_in_rerun:
                    self._edges.append(get_gradient_edge(result))
        elif call.name not in KINDS and given.ndim == 2 and not given.is_floating_point():
            if call.name in _LOOKUPS:
                self.lookups.append(Lookup(self.site(call.name), QueuedCopy(given.clone())))
            elif is_plain(mask := call.args[1]) and mask.dtype == torch.bool:
                self.selections.append((QueuedCopy(given.clone()), QueuedCopy(mask.clone())))

    def on_loss(self, loss: Tensor) -> None:
        """Note the step's loss, and later the factor that the loop or a GradScaler gives it."""

        def note_scale(gradient: Tensor) -> None:
            self._scale = QueuedCopy(gradient.detach().float().sum())

        if loss.requires_grad:
            self._loss = QueuedCopy(loss.detach().float().sum())
            loss.register_hook(note_scale)
            # In a rerun, backward goes only as far as the loss calls, which costs next to nothing.
            if self._edges:
                torch.autograd.grad(loss.sum(), self._edges, retain_graph=True, allow_unused=True)
                self._edges.clear()
