"""Copies of state that native code holds, through the interface that each kind offers."""

import array
import pickle
import random
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_guard.compat.autograd import hook_registries
from lightning_guard.compat.tensors import memory_of
from lightning_guard.compat.torchscript import plain_script_attributes, set_script_attributes
from lightning_guard.engine.state.saved import Member, References, Saved

_COMPARED_AT_ONCE = 2**22


class Bytes(Saved):
    is_contents = True

    def __init__(self, owner: "bytearray | array.array[Any]") -> None:
        self.owner, self._copy = owner, owner[:]

    def has_changed(self) -> bool:
        return bytes(self.owner) != bytes(self._copy)

    def restore(self, kept: Container[str] = ()) -> None:
        self.owner[:] = self._copy


class Array(Saved):
    is_contents = True

    def __init__(self, owner: np.ndarray) -> None:
        self.owner = owner
        self._view = np.atleast_1d(np.ndarray.view(owner, np.ndarray))
        self._copy = self._view.copy() if self._view.flags.writeable else self._view

    def members(self) -> Iterable[Member]:
        return ((None, each) for each in self._copy.flat) if self._copy.dtype == object else ()

    def has_changed(self) -> bool:
        if self._copy is self._view:
            return False
        count = self._view.nbytes // _COMPARED_AT_ONCE + 1
        now, before = (np.array_split(each, count) for each in (self._view, self._copy))
        return any(a.tobytes() != b.tobytes() for a, b in zip(now, before, strict=True))

    def restore(self, kept: Container[str] = ()) -> None:
        self._view[...] = self._copy


class Generator(Saved):
    """The position of a generator of random numbers."""

    is_contents = True
    KINDS = (
        *(random.Random, torch.Generator),
        *(np.random.Generator, np.random.RandomState, np.random.BitGenerator),
    )

    def __init__(self, owner: Any, state: Any = None) -> None:
        self.owner, self.state = owner, self._read(owner) if state is None else state

    def has_changed(self) -> bool:
        now = self._read(self.owner)
        if isinstance(now, Tensor):
            return not now.equal(self.state)
        return pickle.dumps(now) != pickle.dumps(self.state)

    def restore(self, kept: Container[str] = ()) -> None:
        owner = getattr(self.owner, "bit_generator", self.owner)
        if isinstance(owner, random.Random):
            owner.setstate(self.state)
        elif isinstance(owner, np.random.BitGenerator):
            owner.state = self.state
        else:
            owner.set_state(self.state)

    @staticmethod
    def _read(owner: Any) -> Any:
        if isinstance(owner, random.Random):
            return owner.getstate()
        if isinstance(owner, np.random.RandomState):
            return owner.get_state(legacy=False)
        if isinstance(owner, torch.Generator):
            return owner.get_state()
        return getattr(owner, "bit_generator", owner).state


class Cache(Saved):
    """A `functools.lru_cache`, which can be emptied but cannot lose single entries."""

    def __init__(self, owner: Any) -> None:
        self.owner, self.was_empty = owner, not owner.cache_info().currsize
        found = [each for _, each in References(owner).members()]
        table = next((each for each in reversed(found) if type(each) is dict), {})
        self._members = [*(each for each in found if each is not table), *table.values()]

    def members(self) -> Iterable[Member]:
        return ((None, each) for each in self._members)

    def has_changed(self) -> bool:
        return self.was_empty and bool(self.owner.cache_info().currsize)

    def restore(self, kept: Container[str] = ()) -> None:
        self.owner.cache_clear()


class Binding(Saved):
    """All of a tensor but its values: which memory it shows, its gradient and its hooks."""

    def __init__(self, owner: Tensor) -> None:
        self.owner, self._data, self._memory = owner, owner.data, memory_of(owner)
        self._requires_grad, self._is_leaf = owner.requires_grad, owner.is_leaf
        self._grad = owner.grad if owner.is_leaf else None
        self._hooks = [dict(hooks or {}) for hooks in hook_registries(owner)]

    def members(self) -> Iterable[Member]:
        return ((None, hook) for hooks in self._hooks for hook in hooks.values())

    def has_moved(self) -> bool:
        return memory_of(self.owner) != self._memory

    def has_changed(self) -> bool:
        tensor = self.owner
        return (
            self.has_moved()
            or (tensor.requires_grad, tensor.is_leaf) != (self._requires_grad, self._is_leaf)
            or (tensor.is_leaf and tensor.grad is not self._grad)
            or [hooks or {} for hooks in hook_registries(tensor)] != self._hooks
        )

    def restore(self, kept: Container[str] = ()) -> None:
        tensor = self.owner
        if self.has_moved():
            tensor.data = self._data
        if self._is_leaf:
            if not tensor.is_leaf:  # an in-place op has tied it into the rerun's graph
                tensor.detach_()
            tensor.grad, tensor.requires_grad = self._grad, self._requires_grad
        for hooks, saved in zip(hook_registries(tensor), self._hooks, strict=True):
            if hooks is not None:
                hooks.clear()
                hooks.update(saved)


class ScriptAttributes(Saved):
    """The plain attributes of a TorchScript module, which live in C++."""

    def __init__(self, owner: Any) -> None:
        self.owner, self._copy = owner, plain_script_attributes(owner)

    def has_changed(self) -> bool:
        return plain_script_attributes(self.owner) != self._copy

    def restore(self, kept: Container[str] = ()) -> None:
        set_script_attributes(self.owner, self._copy)
