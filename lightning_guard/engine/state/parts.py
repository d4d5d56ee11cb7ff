"""Which parts an object has to save, and which objects cannot be saved at all."""

import array
import builtins
import random
import struct
import threading
from collections import deque
from collections.abc import Callable, MappingView, Sized
from contextvars import ContextVar
from functools import cache, lru_cache
from types import CellType, MappingProxyType, ModuleType
from typing import Any, NamedTuple, TypeVar
from weakref import ProxyTypes

import numpy as np
import torch
from torch import Tensor, nn

from lightning_guard.compat.tensors import is_readable
from lightning_guard.compat.torchscript import SCRIPT_CORES
from lightning_guard.engine.ops.code_owner import code_owner, is_compiler, is_within
from lightning_guard.engine.state import saved, saved_native
from lightning_guard.engine.state.saved import Saved

T = TypeVar("T")

ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None), object})
SMALL_BYTES = 256 * 1024
SMALL_LENGTH = 1024

_POINTER = struct.calcsize("P")
# Logging is muted in a rerun. The others mirror state outside Python, which is not put back.
_LEFT_ALONE = ("lightning_guard", "logging", "torch._dynamo", "torch.distributed")
_WITHOUT_STATE = (
    *(type(threading.Lock()), type(threading.RLock())),  # whoever takes a lock gives it back
    *(MappingProxyType, MappingView, BaseException, random.SystemRandom, slice, *ProxyTypes),
)
_CONTENTS: dict[Any, type[Saved]] = {
    dict: saved.Items,
    (list, deque, set): saved.Elements,
    (tuple, frozenset): saved.References,
    (CellType, ContextVar): saved.Variable,
    (bytearray, array.array): saved_native.Bytes,
    np.ndarray: saved_native.Array,
    Tensor: saved_native.Binding,
    SCRIPT_CORES: saved_native.ScriptAttributes,
    saved_native.Generator.KINDS: saved_native.Generator,
    type(cache(len)): saved_native.Cache,
}


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Cache a function of a class, within bounds: some programs make classes without end."""
    return lru_cache(maxsize=4096)(function)


class Form(NamedTuple):
    """How the instances of a class store things.

    Attributes:
        is_opaque: Native code holds state that Python cannot read or put back.
    """

    parts: tuple[type[Saved], ...] = ()
    is_opaque: bool = False


def save(value: Any, *, whole: bool = True) -> list[Saved]:
    """Copy an object's parts. Unless `whole`, large contents are left out."""
    kind = type(value)
    if value is vars(builtins):  # emptying it to put it back would take `zip` and `len` away
        return []
    if (base := _pointer_base(kind)) and base.__len__(value) <= SMALL_LENGTH:  # on every step
        return [part(value) for part in form_of(kind).parts]
    if issubclass(kind, (type, ModuleType)):
        return _save_namespace(value)
    parts = form_of(kind).parts
    if issubclass(kind, Tensor) and not has_memory(value):
        parts = (saved.Attributes,)
    elif not whole and is_large(value):
        parts = tuple(part for part in parts if part.by_name)
        parts += (saved.Length,) if issubclass(kind, list) else ()
    return [part(value) for part in parts]


def is_large(value: Any) -> bool:
    if base := _pointer_base(type(value)):
        return base.__len__(value) > SMALL_LENGTH
    return copy_size(value) > SMALL_BYTES


def copy_size(value: Any) -> int:
    """Return about how many bytes `save` would take."""
    kind = type(value)
    if base := _pointer_base(kind):
        return _POINTER * base.__len__(value)
    if issubclass(kind, np.ndarray):
        return value.nbytes if value.flags.writeable or value.dtype == object else 0
    return memoryview(value).nbytes if issubclass(kind, (bytearray, array.array)) else 0


def is_rewound(module: object) -> bool:
    """Say whether a rerun puts back the globals and class attributes of a module."""
    return code_owner(module) in ("user", "library") and not is_compiler(module)


@per_class
def form_of(kind: type) -> Form:
    is_left_alone = is_within(kind.__module__, _LEFT_ALONE) or is_compiler(kind.__module__)
    if kind in ATOMS or issubclass(kind, (type, ModuleType)):
        return Form()
    if is_left_alone and not issubclass(kind, nn.Module):
        return Form()
    parts: list[type[Saved]] = []
    if kind.__dictoffset__ or issubclass(kind, threading.local):
        parts.append(saved.Attributes)
    if saved.slots_of(kind):
        parts.append(saved.Slots)
    if issubclass(kind, _WITHOUT_STATE):
        return Form((saved.References,))
    if contents := next((p for bases, p in _CONTENTS.items() if issubclass(kind, bases)), None):
        return Form((*parts, contents))
    native = next(filter(_has_native_fields, reversed(kind.__mro__)), None)
    if native is None or native is threading.local:
        return Form(tuple(parts))
    if hasattr(kind, "__next__"):
        return Form(is_opaque=True)
    # Dtypes, streams, graph nodes, and the handles of threads.
    if code_owner(native.__module__) == "framework" or native.__module__ == "_thread":
        return Form(tuple(parts))
    return Form((*parts, saved.References)) if _is_fixed(native) else Form(is_opaque=True)


@per_class
def _pointer_base(kind: type) -> type[Sized] | None:
    bases: tuple[type[Sized], ...] = (dict, list, tuple, deque, set, frozenset)
    return next((base for base in bases if issubclass(kind, base)), None)


def has_memory(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return False
    return tensor.layout is not torch.strided or tensor.is_nested or is_readable(tensor)


def _save_namespace(value: Any) -> list[Saved]:
    if issubclass(type(value), ModuleType):
        namespace = ModuleType.__getattribute__(value, "__dict__")
        return [saved.Globals(namespace)] if is_rewound(namespace.get("__name__")) else []
    bases = type.__getattribute__(value, "__mro__")
    return [saved.ClassAttributes(value)] if is_rewound(bases[0].__module__) else []


def _has_native_fields(kind: type) -> bool:
    """Say whether instances are larger than their Python attributes account for."""
    pointers = len(saved.slots_of(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + pointers * _POINTER


def _is_fixed(kind: type) -> bool:
    """Say whether instances are functions, descriptors or values, or offer no way to change."""
    own = {name: value for base in kind.__mro__[:-1] for name, value in vars(base).items()}
    public = [value for name, value in own.items() if not name.startswith("_")]
    if "__setitem__" in own:
        return False
    if "__get__" in own or ("__eq__" in own and kind.__hash__ is not None):
        return True
    return not (any(map(callable, public)) if "__call__" in own else public)
