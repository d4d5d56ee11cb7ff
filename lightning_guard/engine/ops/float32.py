"""Run a half-precision step in float32, where values can be compared closely."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_guard.compat.dispatch import (
    Op,
    TorchDispatchMode,
    is_view,
    only_reshapes,
    written_tensors,
)
from lightning_guard.engine.step import Step

HALVES = (torch.float16, torch.bfloat16)


@contextmanager
def in_float32(step: Step) -> Iterator[None]:
    """Widen the forward pass. Backward works too, unless the parameters are halves themselves."""
    # The mode would turn each of autocast's casts into a copy of a weight.
    with step.without_autocast(), _Widening():
        yield


class _Widening(TorchDispatchMode):
    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_view(op) or only_reshapes(op) or written_tensors(op, args, kwargs):
            return op(*args, **kwargs)
        return op(*map(_widened, args), **{name: _widened(v) for name, v in kwargs.items()})


def _widened(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.float() if argument.dtype in HALVES else argument
    if isinstance(argument, list):
        return list(map(_widened, argument))
    return torch.float32 if isinstance(argument, torch.dtype) and argument in HALVES else argument
