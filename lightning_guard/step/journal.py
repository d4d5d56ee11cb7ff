"""Undo in-place edits of tensors that are too large to copy in advance."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_guard.runtime.torch_private import (
    Op,
    TorchDispatchMode,
    local_part,
    storage_id,
    written_tensors,
)
from lightning_guard.step.snapshot import overwrite


class WriteJournal(TorchDispatchMode):
    """Copies a protected tensor just before the first op that writes to its memory.

    Steps do edit weights: a momentum encoder's update, weight clipping, `Embedding(max_norm=...)`.
    """

    def __init__(self, protected: Sequence[Tensor]) -> None:
        super().__init__()
        self._unwritten: dict[int, list[Tensor]] = {}
        for tensor in protected:
            self._unwritten.setdefault(storage_id(tensor), []).append(tensor.detach())
        self.written: list[Tensor] = []
        self._copies: list[Tensor] = []

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for target in map(local_part, written_tensors(op, args, kwargs)):
            if target.layout == torch.strided:
                for tensor in self._unwritten.pop(storage_id(target), ()):
                    self.written.append(tensor)
                    self._copies.append(tensor.clone())
        return op(*args, **kwargs)

    def undo(self) -> None:
        overwrite(self.written, self._copies)
