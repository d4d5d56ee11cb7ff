"""Run a half-precision step in float32, where values can be compared closely."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lightning_guard.compat.patching import replaced
from lightning_guard.compat.tensors import Op, TorchDispatchMode, written_tensors
from lightning_guard.hosts.trainer.namespaces import lightning_classes
from lightning_guard.hosts.trainer.private import attached_trainer

HALVES = (torch.float16, torch.bfloat16)


@contextmanager
def in_float32(module: nn.Module) -> Iterator[None]:
    """Widen the forward pass. Backward works too, unless the parameters are halves themselves."""
    with ExitStack() as stack:
        plugin = getattr(attached_trainer(module), "precision_plugin", None)
        if isinstance(plugin, lightning_classes("plugins.MixedPrecision")):
            # The mode would turn each of autocast's casts into a copy of a weight.
            stack.enter_context(replaced(plugin, "train_step_context", nullcontext))
        stack.enter_context(_Widening())
        yield


class _Widening(TorchDispatchMode):
    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or written_tensors(op, args, kwargs):
            return op(*args, **kwargs)
        return op(*map(_widened, args), **{name: _widened(v) for name, v in kwargs.items()})


def _widened(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.float() if argument.dtype in HALVES else argument
    if isinstance(argument, list):
        return list(map(_widened, argument))
    return torch.float32 if isinstance(argument, torch.dtype) and argument in HALVES else argument
