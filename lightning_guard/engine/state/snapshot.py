"""An earlier moment that reruns start from, and that a skipped batch returns to."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_guard.compat.devices import RandomState
from lightning_guard.compat.tensors import clones, is_readable, local_part
from lightning_guard.engine.state.saved import Attributes, Saved
from lightning_guard.engine.state.saved_native import Generator
from lightning_guard.engine.state.threads import OtherThreads
from lightning_guard.engine.state.undo_writes import overwrite


class Snapshot:
    """Parts of objects, the values of tensors, and the global random streams."""

    def __init__(
        self, parts: list[Saved], tensors: Sequence[Tensor] = (), random: RandomState | None = None
    ) -> None:
        self.parts, self.random = parts, random
        self.tensors = list(tensors)
        self._copies: list[Tensor] = []
        if tensors:
            self._copies += clones([t.detach() if t.requires_grad else t for t in tensors])

    def __bool__(self) -> bool:
        return bool(self.parts or self.tensors or self.random)

    def include(self, tensor: Tensor, copy: Tensor) -> None:
        """Restore `tensor` too, from a copy that the caller made."""
        self.tensors.append(tensor)
        self._copies.append(copy)

    def copy_of(self, tensor: Tensor) -> Tensor | None:
        pairs = zip(self.tensors, self._copies, strict=True)
        return next((copy for original, copy in pairs if original is tensor), None)

    @contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """Keep `restore` from undoing what real code, such as a signal handler, does meanwhile."""
        before = [type(part)(part.owner) for part in self.parts]
        yield
        for index, part in enumerate(before):
            earlier = self.parts[index]
            if isinstance(earlier, Attributes) and isinstance(part, Attributes):
                earlier.adopt(part.changed_names())
            elif part.has_changed():
                self.parts[index] = Saved(part.owner)

    def restore(self, threads: OtherThreads, *, random_streams: bool = True) -> None:
        for part in self.parts:
            if (random_streams or type(part) is not Generator) and part.has_changed():
                threads.restore(part)
        overwrite(self.tensors, self._copies)
        if random_streams and self.random is not None:
            self.random.restore()


def plain_tensors(values: Sequence[Any]) -> list[Tensor]:
    """Return the dense tensors among some values that are no part of a graph."""
    tensors = [local_part(value) for value in values if isinstance(value, Tensor)]
    return [
        tensor
        for tensor in tensors
        if tensor.layout == torch.strided
        and tensor.grad_fn is None
        and not (tensor.is_nested or tensor.is_meta or nn.parameter.is_lazy(tensor))
        and is_readable(tensor)
    ]
