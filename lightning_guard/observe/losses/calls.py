"""One call of a loss function, with a sample of what it was given."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_guard.engine.ops.function_mode import FunctionCall
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.readback import QueuedCopy
from lightning_guard.observe.elements import is_plain

Kind = Literal["classes", "binary", "distance"]
KINDS: dict[str, Kind] = {
    **dict.fromkeys(("cross_entropy", "nll_loss", "kl_div", "log_softmax", "gather"), "classes"),
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits"), "binary"),
    **dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"), "distance"),
}
_MOST_ELEMENTS, _FEWEST_ROWS, _MOST_COLUMNS = 2**16, 32, 512
"""Keeping a whole prediction through backward could make a language model run out of memory."""


class LossCall:
    """One call of a loss function. A row is one prediction, such as a token's logits.

    Index it by name for the tensors that it has copied to the CPU:

    - `prediction` and `target` hold some of the rows, and `rows` their numbers.
    - `weight` is the gradient of the step's loss with respect to each of those rows' losses.
    - `classes` holds every row's class, and `counted` says which of them add to the step's loss.
    - `value` is the sum of the call's result, and `share` the mean of that result's gradient.

    Attributes:
        kind: Says whether a row scores classes, holds yes-or-no answers, or holds plain numbers.
        options: The keyword arguments, with `True` in place of a tensor.
        rows: How many the whole prediction has.
        producer: "softmax" or "sigmoid", if the prediction comes straight from one.
    """

    def __init__(
        self, call: FunctionCall, site: Site, result: Tensor, given: Tensor, target: Tensor | None
    ) -> None:
        self.site, self.kind = site, KINDS[call.name]
        self.options = {key: isinstance(each, Tensor) or each for key, each in call.kwargs.items()}
        ops = _chain(call.argument(0, "input"))
        self.producer = next((op.lower() for op in ops if op in ("Softmax", "Sigmoid")), None)
        self.copies: dict[str, QueuedCopy] = {}
        if self.kind == "classes":
            matrix = torch.atleast_2d(given.detach())
        else:
            matrix = given.detach().reshape(len(given) if given.ndim else 1, -1)
        self.rows, counted = matrix.shape[:-1].numel(), None
        if target is not None and target.ndim < given.ndim and self.kind == "classes":
            target = target.detach().flatten().to(torch.long, copy=True)
            counted = target != self.ignore_index
            if isinstance(class_weights := call.kwargs.get("weight"), Tensor):
                counted &= class_weights[target * counted] != 0
            self._copy(classes=target)
        sample = _Sample(matrix, self.kind, counted)
        value = result.detach().sum(dtype=torch.float32)
        self._copy(prediction=sample.of(matrix).float(), value=value)
        if target is not None:
            picked = sample.of(target)
            self._copy(target=picked.float() if counted is None else picked, rows=sample.rows)
        result.register_hook(partial(self._note_weights, sample, counted))

    def __contains__(self, name: str) -> bool:
        return name in self.copies

    def __getitem__(self, name: str) -> Tensor:
        return self.copies[name].on_cpu()

    @property
    def ignore_index(self) -> int:
        return self.options.get("ignore_index", -100)

    def _copy(self, **tensors: Tensor) -> None:
        self.copies |= {name: QueuedCopy(tensor) for name, tensor in tensors.items()}

    def _note_weights(self, sample: "_Sample", counted: Tensor | None, gradient: Any) -> None:
        if not is_plain(gradient):
            return
        each = gradient.detach()
        if "target" not in self or each.numel() not in (self.rows, sample.shape.numel()):
            each = each.sum().expand(self.rows)
        weights = sample.of(each).float() * (-1 if self.site.op == "gather" else 1)
        if counted is not None:
            self._copy(counted=(counts := counted & (each.flatten() != 0)))
            weights = torch.where(counts[sample.rows, None], weights, 0)
        self._copy(weight=weights, share=gradient.detach().float().mean())


class _Sample:
    """Which rows and columns of a prediction are kept. It holds no large tensor itself."""

    def __init__(self, matrix: Tensor, kind: Kind, counted: Tensor | None) -> None:
        """Spread the choice evenly over the rows that count. A row may come up more than once."""
        self.shape, count, columns = matrix.shape, matrix.shape[:-1].numel(), matrix.shape[-1]
        self._column_step = 1 if kind == "classes" else columns // _MOST_COLUMNS | 1
        most = max(_MOST_ELEMENTS * self._column_step // columns, _FEWEST_ROWS)
        self.rows = torch.arange(min(count, most), device=matrix.device)
        if count > most and counted is not None:
            self.rows = (~counted).byte().argsort(stable=True)[self.rows * counted.sum() // most]
        elif count > most:
            self.rows = self.rows * count // most

    def of(self, values: Tensor) -> Tensor:
        """Sample a tensor that has a number for each row, or for each element."""
        shape = self.shape[:-1]
        if values.numel() == shape.numel():
            return values.detach().flatten()[self.rows, None]
        places = torch.unravel_index(self.rows, shape) if len(shape) > 1 else (self.rows,)
        return values.detach().reshape(self.shape)[..., :: self._column_step][places]


def loss_arguments(call: FunctionCall) -> tuple[Tensor, Tensor | None] | None:
    """Return the prediction, with any classes on its last axis, and the target."""
    given, name = call.argument(0, "input"), call.name
    if name == "log_softmax":
        axis = call.argument(1, "dim")
        implicit = 0 if given.ndim in (0, 1, 3) else 1
        return given.movedim(implicit if axis is None else axis, -1), None
    if name == "gather":  # a cross entropy that is written by hand
        axis, index = call.argument(1, "dim"), call.argument(2, "index")
        if "LogSoftmax" not in _chain(given) or index.shape[axis] != 1:
            return None
        has_every_row = index.numel() * given.shape[axis] == given.numel()
        return (given.movedim(axis, -1), index.squeeze(axis)) if has_every_row else None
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
