"""Undo a rerun's in-place edits of tensors."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_guard.compat.dispatch import (
    Op,
    TorchDispatchMode,
    is_view,
    tensors_in,
    without_modes,
    written_tensors,
)
from lightning_guard.compat.tensors import is_readable, local_part, memory_of, storage_of

_IS_PROFILING_CHEAP_TO_PAUSE = sys.version_info < (3, 12)  # later ones instrument all code anew
_MOST_COPIED = 32 * 2**20


class WriteJournal(TorchDispatchMode):
    """Copies a tensor that is older than the rerun, just before the first op that writes to it.

    Args:
        before_op: Is called with each op, and may end the rerun.
        before_allocating: Likewise, with a new tensor or one that is about to be copied.
        only: Protect nothing but these tensors' memory.
    """

    def __init__(
        self,
        before_op: Callable[[Op], None],
        before_allocating: Callable[[Tensor], None],
        only: Sequence[Tensor] | None = None,
    ) -> None:
        super().__init__()
        self._before_op, self._before_allocating = before_op, before_allocating
        self._only = None if only is None else {storage_of(t) for t in only}
        self._new: set[int] = set()
        self._copies: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    @property
    def written(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._copies.values()]

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Only our own modes run beneath a plain op, and profiling them would double its cost.
        watcher = sys.getprofile() if _IS_PROFILING_CHEAP_TO_PAUSE else None
        if types or op.namespace != "aten" or not callable(watcher):
            return self._run(op, args, kwargs or {})
        sys.setprofile(None)
        try:
            return self._run(op, args, kwargs or {})
        finally:
            sys.setprofile(watcher)

    def _run(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        self._before_op(op)
        targets = written_tensors(op, args, kwargs)
        for target in targets:
            self.protect(target)
        result = op(*args, **kwargs)
        if not (targets or is_view(op)):
            # Some ops hand back their input's memory without saying so.
            given = [storage_of(tensor) for tensor in tensors_in(args[:1])[:1]]
            for tensor in tensors_in(result):
                if (memory := storage_of(tensor)) not in given:
                    self._new.add(memory)
                    self._before_allocating(tensor)
        return result

    def protect(self, tensor: Tensor) -> None:
        """Copy a tensor now, unless the rerun has made it."""
        tensor = local_part(tensor)
        memory = memory_of(tensor)
        is_foreign = self._only is not None and memory[0] not in self._only
        if not (is_foreign or memory[0] in self._new or memory in self._copies or tensor.is_meta):
            self._before_allocating(tensor)
            with without_modes(), torch.inference_mode(tensor.is_inference()):
                target = tensor.detach() if tensor.layout is torch.strided else tensor
                self._copies[memory] = target, tensor.detach().clone()

    def undo(self) -> None:
        for tensor, copy in reversed(self._copies.values()):
            overwrite([tensor], [copy])


def are_cheap_to_copy(tensors: Sequence[Tensor]) -> bool:
    """Say whether tensors can be copied beforehand, in place of watching each op that writes."""
    is_safe = all(map(_is_private_and_plain, tensors))
    return is_safe and sum(tensor.nbytes for tensor in tensors) <= _MOST_COPIED


def _is_private_and_plain(tensor: Tensor) -> bool:
    """What another process writes to shared memory must not be taken back."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    is_special = tensor.is_nested or tensor.is_meta or tensor.is_quantized or tensor.is_inference()
    return not (is_special or (tensor.is_cpu and tensor.is_shared())) and is_readable(tensor)


def overwrite(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Set tensors' values in place, unseen by autograd's version counters."""
    for tensor, value in zip(tensors, values, strict=True):
        with torch.inference_mode(tensor.is_inference()):
            if tensor.layout != torch.strided or tensor.shape != value.shape:
                tensor.data = value.clone()
            elif _is_borrowed_and_unchanged(tensor.data, value):
                continue
            elif 0 not in tensor.stride():
                tensor.data.copy_(value)
            else:  # `copy_` refuses to write one element twice
                distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
                tensor.data[distinct].copy_(value[distinct])


def _is_borrowed_and_unchanged(tensor: Tensor, value: Tensor) -> bool:
    """Memory that torch has not allocated may be mapped read-only, and a write would then crash."""
    with suppress(RuntimeError):  # some tensors, such as quantized ones, have no view as bytes
        if tensor.is_cpu and not tensor.untyped_storage().resizable():
            return torch.equal(*(each.unsqueeze(-1).view(torch.uint8) for each in (tensor, value)))
    return False
