"""Copy the state that an inventory lists, and put it back."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_guard.runtime.devices import RandomState
from lightning_guard.runtime.torch_private import clones, local_part
from lightning_guard.step.inventory import Container, Inventory, Slot

SMALL_BYTES = 256 * 1024
_LONGEST_COPIED_EACH_STEP = 1024
_LARGEST_ARRAY_BYTES = 64 * 1024**2


class Snapshot:
    """Attributes, containers, small tensors and random streams at one moment.

    Args:
        device: Whose global random streams to save, or `None` to save none.
        quick: Take time that does not grow with the containers: a long list is remembered by its
            length, which undoes appends, and other long containers are left out.

    Attributes:
        large: The tensors that were too large to copy. The caller protects those.
    """

    def __init__(
        self, inventory: Inventory, device: torch.device | None, *, quick: bool = False
    ) -> None:
        self.random = None if device is None else RandomState.capture(device, quick=quick)
        self._generators = [(g, generator_state(g)) for g in inventory.generators]
        self._containers: list[tuple[Container, Any]] = [
            (c, len(c) if quick and len(c) > _LONGEST_COPIED_EACH_STEP else _shallow_copy(c))
            for c in inventory.containers
        ]
        largest = SMALL_BYTES if quick else _LARGEST_ARRAY_BYTES
        self._arrays = [(a, a.copy()) for a in inventory.arrays if a.nbytes <= largest]
        self.large: list[Tensor] = []
        self._tensors: list[Tensor] = []
        self._copies: list[Tensor] = []
        if inventory.tensors:
            for tensor in tensors_at(inventory.tensors):
                (self._tensors if tensor.nbytes <= SMALL_BYTES else self.large).append(tensor)
            self._copies += clones([t.detach() if t.requires_grad else t for t in self._tensors])

    def include(self, tensor: Tensor, copy: Tensor) -> None:
        """Restore `tensor` too, from a copy that the caller made."""
        self._tensors.append(tensor)
        self._copies.append(copy)

    def copy_of(self, tensor: Tensor) -> Tensor | None:
        pairs = zip(self._tensors, self._copies, strict=True)
        return next((copy for original, copy in pairs if original is tensor), None)

    def rewound_large(self) -> list[Tensor]:
        """Return the large tensors that `restore` overwrites."""
        return [tensor for tensor in self._tensors if tensor.nbytes > SMALL_BYTES]

    def restore(self, *, random_streams: bool = True) -> None:
        for container, saved in self._containers:
            if container or saved:  # most are a module's empty hook registries
                _refill(container, saved)
        for array, saved in self._arrays:
            if array.shape == saved.shape:
                array[...] = saved
        overwrite(self._tensors, self._copies)
        if random_streams:
            for generator, state in self._generators:
                set_generator_state(generator, state)
            if self.random is not None:
                self.random.restore()


def tensors_at(slots: Sequence[Slot]) -> list[Tensor]:
    """Return the plain, dense tensors that the slots hold now."""
    tensors = []
    for holder, key in slots:
        try:
            tensor = holder[key]
        except LookupError:
            continue
        if isinstance(tensor, Tensor) and _is_plain(tensor := local_part(tensor)):
            tensors.append(tensor)
    return tensors


def overwrite(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Set tensors' values in place, unseen by autograd's version counters."""
    for tensor, value in zip(tensors, values, strict=True):
        with torch.inference_mode(tensor.is_inference()):
            if tensor.shape != value.shape or tensor.layout != torch.strided:
                tensor.data = value.clone()
            elif 0 not in tensor.stride():  # an expanded tensor cannot have been written
                tensor.data.copy_(value)


def _is_plain(tensor: Tensor) -> bool:
    return (
        tensor.layout == torch.strided
        and tensor.grad_fn is None
        and not (tensor.is_nested or tensor.is_meta or nn.parameter.is_lazy(tensor))
    )


def _shallow_copy(container: Container) -> Container:
    # A subclass's `copy` goes through its `__getitem__`, which may return something else.
    is_subclass = isinstance(container, dict) and type(container) is not dict
    return dict(container.items()) if is_subclass else container.copy()  # type: ignore[union-attr]


def _refill(container: Container, saved: Any) -> None:
    if isinstance(saved, int):
        if isinstance(container, list):
            del container[saved:]
    # Untouched containers stay untouched: some, such as frozen configurations, refuse edits.
    elif not _same_items(container, saved):
        container.clear()
        if isinstance(container, dict):
            for key, value in saved.items():
                container[key] = value
        elif isinstance(container, set):
            container.update(saved)
        else:
            container.extend(saved)


def _same_items(container: Container, saved: Any) -> bool:
    if len(container) != len(saved):
        return False
    if isinstance(container, set):
        return container == saved
    same = all(a is b for a, b in zip(container, saved, strict=True))
    if same and isinstance(container, dict):
        return all(a is b for a, b in zip(container.values(), saved.values(), strict=True))
    return same


def generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
