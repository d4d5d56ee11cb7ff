"""Find the mutable state that a step can reach from its module."""

import inspect
import io
import itertools
import logging
import queue
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_guard.runtime.torch_private import buffer_registry

Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]
Slot = tuple[Any, Any]
"""A dict or list and a key in it. Its tensor is looked up when needed: a step may rebind it."""

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_guard")

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_NOT_STATE = (
    *(type, types.ModuleType, types.FunctionType, types.MethodType),
    *(logging.Logger, Dataset, DataLoader),
)
_DEEPEST = 6
_LONGEST_ENTERED = 256
_LONGEST_TALLY = 16


def is_framework(cls: type) -> bool:
    return (cls.__module__ or "").partition(".")[0] in FRAMEWORKS


def is_framework_method(instance: object, name: str) -> bool:
    """Say whether the user has not overridden a method."""
    return is_framework(next(cls for cls in type(instance).__mro__ if name in vars(cls)))


class Inventory:
    """The containers, tensors, arrays, generators and iterators under some root objects.

    Args:
        thorough: Also cover torch's own modules, hook registries and tensors inside containers.
            Without it the inventory is short enough to copy before every step.
    """

    def __init__(self, roots: Iterable[object] = (), *, thorough: bool) -> None:
        self.containers: list[Container] = []
        self.tensors: list[Slot] = []
        self.arrays: list[np.ndarray] = []
        self.generators: list[Any] = []
        self.iterators: list[Slot] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.classes: set[type] = set()
        self._thorough = thorough
        self._seen: set[int] = set()
        for root in roots:
            self._visit(root, 0)

    def named_by_methods(self) -> "Inventory":
        """Return the globals, class attributes and closures that the user's methods refer to."""
        shared = Inventory(thorough=True)
        shared._seen = set(self._seen)
        for holder, key in (slot for cls in self.classes for slot in _named_slots(cls)):
            value = holder[key]
            if isinstance(value, (dict, list, set, deque, nn.Module, *GENERATORS)):
                shared._visit(value, _DEEPEST - 2)
            elif is_consumable(value) and not isinstance(value, (itertools.count, io.IOBase)):
                shared.iterators.append((holder, key))
        return shared

    def _visit(self, value: Any, depth: int) -> None:
        if isinstance(value, _NOT_STATE) or id(value) in self._seen or depth > _DEEPEST:
            return
        self._seen.add(id(value))
        if isinstance(value, nn.Module):
            self._visit_module(value, depth)
        elif isinstance(value, GENERATORS):
            if not isinstance(value, random.SystemRandom):
                self.generators.append(value)
        elif isinstance(value, torch.optim.Optimizer):
            self.optimizers.append(value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self.arrays.append(value)
        elif isinstance(value, (dict, list, set, deque)):
            self.containers.append(value)
            self._visit_items(value, depth)
        elif isinstance(value, tuple):
            for item in value[:_LONGEST_ENTERED]:
                self._visit(item, depth + 1)
        elif isinstance(getattr(value, "__dict__", None), dict) and _holds_user_state(value):
            self.classes.add(type(value))
            self.containers.append(vars(value))
            for name in list(vars(value)):
                self._visit_slot(vars(value), name, depth + 1)

    def _visit_module(self, module: nn.Module, depth: int) -> None:
        attributes = vars(module)
        buffers = buffer_registry(module)
        is_users = not is_framework(type(module))
        self.tensors += [(buffers, name) for name in buffers]
        if is_users:
            self.classes.add(type(module))
        if is_users or self._thorough:
            self.containers += [attributes, buffers]
            for name in [name for name in attributes if name not in _MODULE_INTERNALS]:
                self._visit_slot(attributes, name, depth + 1)
        if self._thorough:
            registries = (attributes.get(name) for name in _MODULE_INTERNALS - {"_buffers"})
            self.containers += [r for r in registries if isinstance(r, (dict, set))]
        for child in module.children():
            self._visit(child, depth)

    def _visit_items(self, container: Container, depth: int) -> None:
        if len(container) > _LONGEST_ENTERED or isinstance(container, set):
            return
        if isinstance(container, dict) and type(container).__getitem__ is not dict.__getitem__:
            return  # reading runs the owner's code, such as transformers' table of activations
        # A short dict's tensors may be running totals; a list's are results, and never change.
        is_tally = isinstance(container, dict) and len(container) <= _LONGEST_TALLY
        for key in list(container) if isinstance(container, dict) else range(len(container)):
            if self._thorough or is_tally or not isinstance(container[key], Tensor):
                self._visit_slot(container, key, depth + 1)

    def _visit_slot(self, holder: Any, key: Any, depth: int) -> None:
        value = holder[key]
        if isinstance(value, Tensor):
            self.tensors.append((holder, key))
        elif is_consumable(value):
            self.iterators.append((holder, key))
        elif not isinstance(value, (str, int, float, type(None))):
            self._visit(value, depth)


def is_consumable(value: object) -> bool:
    """Say whether reading from the value takes something that cannot be put back."""
    is_queue = isinstance(value, (queue.Queue, queue.SimpleQueue)) or hasattr(
        type(value), "get_nowait"
    )
    return is_queue or isinstance(value, Iterator)


def _holds_user_state(value: object) -> bool:
    if any(cls.__name__ == "LightningDataModule" for cls in type(value).__mro__):
        return True
    # Subclasses count too: a Trainer, a logger or an optimizer is not ours to copy.
    return not isinstance(value, Tensor) and not any(map(is_framework, type(value).__mro__))


class _Attributes:
    """Lets an attribute of a class or a closure cell be a `Slot`."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name, None)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)


def _named_slots(cls: type) -> Iterator[Slot]:
    for base in cls.__mro__:
        if is_framework(base) or base.__module__.startswith(("torchmetrics", "builtins")):
            continue
        for name, member in vars(base).items():
            if isinstance(member, types.FunctionType):
                yield from _function_slots(inspect.unwrap(member))
            elif not name.startswith("_") and not hasattr(member, "__get__"):
                yield _Attributes(base), name


def _function_slots(function: Any) -> Iterator[Slot]:
    if not isinstance(function, types.FunctionType):
        return
    namespace = function.__globals__
    yield from ((namespace, name) for name in function.__code__.co_names if name in namespace)
    for cell in function.__closure__ or ():
        if cell != types.CellType():  # an empty cell cannot be read
            yield _Attributes(cell), "cell_contents"
