"""Record the calls of torch's loss functions and embeddings in one step, without a sync."""

import math
from collections import deque
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lightning_guard.compat.devices import is_capturing
from lightning_guard.compat.tensors import is_readable, local_part
from lightning_guard.engine.ops.function_mode import FunctionCall
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.readback import QueuedCopy
from lightning_guard.observe.call_listener import CallListener

Kind = Literal["classes", "binary", "distance"]
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("cross_entropy", "nll_loss", "kl_div", "log_softmax", "gather"), "classes"),
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits"), "binary"),
    **dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"), "distance"),
}
_LOOKUPS = ("embedding", "one_hot")
_NAMES = {*_KINDS, *_LOOKUPS, "__getitem__"}
_MOST_CALLS = 32
"""A decoder may call its loss once for each position. The last calls are kept."""
_MOST_ELEMENTS, _FEWEST_ROWS, _MOST_COLUMNS = 2**16, 32, 512
"""Keeping a whole prediction through backward could make a language model run out of memory."""


@dataclass(eq=False)
class LossCall:
    """One call of a loss function. A row is one prediction, such as a token's logits.

    Attributes:
        kind: Says whether a row scores classes, holds yes-or-no answers, or holds plain numbers.
        options: The keyword arguments, with `True` in place of a tensor.
        rows: How many the whole prediction has.
        producer: "softmax" or "sigmoid", if the prediction comes straight from one.
        copies: Tensors on their way to the CPU, for the properties below.
    """

    site: Site
    kind: Kind
    options: dict[str, Any]
    rows: int
    producer: str | None
    copies: dict[str, QueuedCopy] = field(default_factory=dict)

    def read(self, name: str) -> Tensor | None:
        """Return a copy by its name, if the call has it.

        `prediction` and `target` hold some of the rows, and `weight` the gradient of the step's
        loss with respect to each one's loss. `classes` holds every row's class, `counted` says
        which of them add to the step's loss, and `value` is the sum of the call's result.
        """
        return self.copies[name].on_cpu() if name in self.copies else None

    @cached_property
    def prediction(self) -> Tensor:
        return self.copies["prediction"].on_cpu()

    @property
    def classes(self) -> tuple[Tensor, Tensor] | None:
        """Every row's class and whether it counts, for a loss over class numbers."""
        classes, counted = self.read("classes"), self.read("counted")
        return None if classes is None or counted is None else (classes, counted)

    @property
    def is_minimised(self) -> bool:
        """Whether training lowers it for any row, and does not only raise it."""
        return bool((self.copies["weight"].on_cpu() > 0).any())


class Lookup(NamedTuple):
    """A call that turns a matrix of tokens into vectors."""

    site: Site
    tokens: QueuedCopy


class LossRecorder(CallListener):
    """Keeps samples of what the loss functions are given. Backward tells which of them count.

    Attributes:
        calls: Those on the way to the step's loss, once backward has run.
        lookups: Are recorded only `with_tokens`.
        selections: Each time that a mask picked from a matrix of integers: the matrix and the mask.
    """

    def __init__(self, root: nn.Module, device: torch.device, *, with_tokens: bool) -> None:
        super().__init__(root, _NAMES if with_tokens else _KINDS)
        self.lookups: deque[Lookup] = deque(maxlen=_MOST_CALLS)
        self.selections: deque[tuple[QueuedCopy, QueuedCopy]] = deque(maxlen=_MOST_CALLS)
        self.edges: list[GradientEdge] = []
        self._calls: deque[LossCall] = deque(maxlen=_MOST_CALLS)
        self._device = device

    @property
    def calls(self) -> list[LossCall]:
        return [call for call in self._calls if "weight" in call.copies]

    @property
    def is_full(self) -> bool:
        return len(self._calls) == _MOST_CALLS

    def before(self, call: FunctionCall) -> Any:
        given = call.argument(0, "input")
        if not is_plain(given) or not given.numel() or is_capturing(self._device):
            return None
        if call.name in _KINDS:
            return given.requires_grad or None
        is_tokens = given.ndim == 2 and not given.is_floating_point()
        if is_tokens and call.name in _LOOKUPS:
            self.lookups.append(Lookup(self.site(call.name), QueuedCopy(given.clone())))
        elif is_tokens and is_plain(mask := call.args[1]) and mask.dtype == torch.bool:
            self.selections.append((QueuedCopy(given.clone()), QueuedCopy(mask.clone())))
        return None

    def after(self, call: FunctionCall, noted: Any, result: Any) -> None:
        if result.requires_grad and (found := describe_call(call, self.site(call.name), result)):
            self._calls.append(found)
            if self._is_in_rerun:
                self.edges.append(get_gradient_edge(result))


def is_plain(value: Any) -> TypeGuard[Tensor]:
    """Leave out sparse, nested and sharded tensors, and those that `vmap` has wrapped."""
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_nested:
        return False
    return local_part(value) is value and not value.is_complex() and is_readable(value)


class _Sample(NamedTuple):
    """Which rows and columns of a prediction are kept. It holds no large tensor itself."""

    shape: torch.Size
    rows: Tensor
    column_step: int

    @classmethod
    def choose(cls, matrix: Tensor, kind: Kind, counted: Tensor | None) -> "_Sample":
        """Spread the choice evenly over the rows that count. A row may come up more than once."""
        count, columns = matrix.shape[:-1].numel(), matrix.shape[-1]
        step = 1 if kind == "classes" else columns // _MOST_COLUMNS | 1
        most = max(_MOST_ELEMENTS * step // columns, _FEWEST_ROWS)
        rows = torch.arange(min(count, most), device=matrix.device)
        if count > most and counted is not None:
            rows = (~counted).byte().argsort(stable=True)[rows * counted.sum() // most]
        elif count > most:
            rows = rows * count // most
        return cls(matrix.shape, rows, step)

    def of(self, values: Tensor) -> Tensor:
        """Sample a tensor that has a number for each row, or for each element."""
        *shape, _ = self.shape
        if values.numel() == math.prod(shape):
            return values.detach().flatten()[self.rows, None]
        places = torch.unravel_index(self.rows, shape) if len(shape) > 1 else (self.rows,)
        return values.detach().reshape(self.shape)[..., :: self.column_step][places]


def describe_call(call: FunctionCall, site: Site, result: Tensor) -> LossCall | None:
    """Return a record of a call, which the gradient of its result will complete."""
    if (arguments := loss_arguments(call)) is None:
        return None
    (given, target), kind = arguments, _KINDS[call.name]
    if kind == "classes":
        matrix = given.detach() if given.ndim > 1 else given.detach()[None]
    else:
        matrix = given.detach().reshape(len(given) if given.ndim else 1, -1)
    options = {key: isinstance(each, Tensor) or each for key, each in call.kwargs.items()}
    producer = _producer(call.argument(0, "input"))
    record = LossCall(site, kind, options, matrix.shape[:-1].numel(), producer)
    counted = None
    if target is not None and target.ndim < given.ndim and kind == "classes":
        target = target.detach().flatten().to(torch.long, copy=True)
        counted = target != call.kwargs.get("ignore_index", -100)
        if isinstance(class_weights := call.kwargs.get("weight"), Tensor):
            counted &= class_weights[target * counted] != 0
        record.copies["classes"] = QueuedCopy(target)
    sample = _Sample.choose(matrix, kind, counted)
    record.copies["prediction"] = QueuedCopy(sample.of(matrix).float())
    record.copies["value"] = QueuedCopy(result.detach().sum(dtype=torch.float32))
    if target is not None:
        picked = sample.of(target)
        record.copies["target"] = QueuedCopy(picked.float() if counted is None else picked)
        record.copies["rows"] = QueuedCopy(sample.rows)
    result.register_hook(partial(_note_weights, record, sample, counted))
    return record


def _note_weights(
    record: LossCall, sample: _Sample, counted: Tensor | None, gradient: Tensor | None
) -> None:
    if gradient is None or not is_plain(gradient):
        return
    each, sizes = gradient.detach(), (record.rows, sample.shape.numel())
    if "target" not in record.copies or each.numel() not in sizes:
        each = each.sum().expand(record.rows)
    weights = sample.of(each).float() * (-1 if record.site.op == "gather" else 1)
    if counted is not None:
        record.copies["counted"] = QueuedCopy(counts := counted & (each.flatten() != 0))
        weights = torch.where(counts[sample.rows, None], weights, 0)
    record.copies["weight"] = QueuedCopy(weights)
    record.copies["share"] = QueuedCopy(gradient.detach().float().mean())


def loss_arguments(call: FunctionCall) -> tuple[Tensor, Tensor | None] | None:
    """Return the prediction, with any classes on its last axis, and the target."""
    given, name = call.argument(0, "input"), call.name
    if name == "log_softmax":
        axis = call.argument(1, "dim")
        implicit = 0 if given.ndim in (0, 1, 3) else 1
        return given.movedim(implicit if axis is None else axis, -1), None
    if name == "gather":  # a cross entropy that is written by hand
        axis, index = call.argument(1, "dim"), call.argument(2, "index")
        is_logarithm = "LogSoftmax" in _chain(given)
        if (
            is_logarithm
            and index.shape[axis] == 1
            and index.numel() * given.shape[axis] == given.numel()
        ):
            return given.movedim(axis, -1), index.squeeze(axis)
        return None
    if not is_plain(target := call.argument(1, "target")):
        return None
    if name in ("cross_entropy", "nll_loss") and given.ndim > 1:
        return given.movedim(1, -1), target.movedim(1, -1) if target.ndim == given.ndim else target
    return (given, target) if target.numel() == given.numel() else None


def _chain(tensor: Tensor) -> list[str]:
    """Name the ops before a tensor, back to one that has combined several with gradients."""
    node, names = tensor.grad_fn, []
    while node is not None:
        names.append(node.name().partition("Backward")[0])
        inputs = [each for each, _ in node.next_functions if each is not None]
        node = inputs[0] if len(inputs) == 1 else None
    return names


def _producer(prediction: Tensor) -> str | None:
    return next((op.lower() for op in _chain(prediction) if op in ("Softmax", "Sigmoid")), None)
