"""The call of an op that has made a non-finite value."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from lightning_guard.compat.dispatch import Op, argument_defaults, has_tag, tensors_in
from lightning_guard.engine.tensors.finite import first_index, pieces
from lightning_guard.engine.tensors.norms import exact_values

_MOST_REPEATED = 2**20


@dataclass
class Birth:
    """One op's operands as they were before it ran, and which of its results went bad."""

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tensor
    position: int
    """Of `result` among the op's returned tensors, followed by those that it overwrote."""
    bad: Tensor
    repeat: Callable[[tuple[Any, ...], dict[str, Any]], list[Tensor]]

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(zip(argument_defaults(self.op), self.args, strict=False)) | self.kwargs

    def value_at_fault(self, operand: Any) -> Any:
        """Return the element of an operand that gave the first bad element of a pointwise op."""
        if not isinstance(operand, Tensor):
            return operand
        return exact_values(operand).expand(self.bad.shape)[self.first_bad].item()

    @cached_property
    def first_bad(self) -> tuple[int, ...]:
        return first_index(self.bad)

    def at_bad_elements(self) -> "Birth":
        """Return a pointwise call on some of the bad elements alone, which is cheap to repeat."""
        tensors = tensors_in([*self.args, *self.kwargs.values()])
        is_dense = all(t.layout == torch.strided and not t.is_nested for t in tensors)
        if self.bad.numel() <= _MOST_REPEATED or not (is_pointwise(self.op) and is_dense):
            return self

        def taken(value: Any) -> Any:
            if not isinstance(value, Tensor) or not value.ndim:
                return value
            pairs = zip(pieces(value.expand(self.bad.shape)), pieces(self.bad), strict=True)
            found = (piece[bad] for piece, bad in pairs)
            return torch.cat(list(islice((each for each in found if len(each)), 2)))

        kwargs = {name: taken(value) for name, value in self.kwargs.items()}
        args, result, bad = tuple(map(taken, self.args)), taken(self.result), taken(self.bad)
        return replace(self, args=args, kwargs=kwargs, result=result, bad=bad)


def is_pointwise(op: Op) -> bool:
    return has_tag(op, "pointwise")
