"""Calls into native code that may write files, or keep state that Python cannot put back."""

import ctypes
import importlib.metadata
import re
import sys
from functools import cache
from types import BuiltinFunctionType, FunctionType, ModuleType, WrapperDescriptorType
from typing import Any

from torch import nn

from lightning_guard.compat.dispatch import tensors_in
from lightning_guard.engine.ops.code_owner import code_owner
from lightning_guard.engine.refusals import current, refuse
from lightning_guard.engine.rerun.dropped_effects import drops_result, in_scratch, is_path
from lightning_guard.engine.state.stand_ins import Tripwire

# They compute and keep nothing, or launch kernels as torch itself does.
_TRUSTED = ("scipy", "triton", "cupy", "jax", "jaxlib", "keopscore", "pykeops", "taichi", "warp")
_C_FUNCTION = ctypes.CFUNCTYPE(None).__mro__[1]


def is_foreign_function(value: Any) -> bool:
    """Say whether a value is a native function that is neither Python's nor made for torch."""
    kind = type(value)
    if kind is FunctionType or issubclass(kind, (type, ModuleType, nn.Module)):
        return False
    if type(getattr(kind, "__call__", None)) is not WrapperDescriptorType:  # noqa: B004
        return False
    if issubclass(kind, _C_FUNCTION):
        return True
    if kind is BuiltinFunctionType or "cython" in kind.__name__:
        is_method = not isinstance(getattr(value, "__self__", None), (ModuleType, type(None)))
        home = value.__module__
        return _is_foreign(home) if home else not is_method and "." not in value.__qualname__
    return _is_foreign(kind.__module__)


def guarded_function(function: Any, place: str) -> Any:
    """Return a stand-in that a healthy step may call only as a kernel, with tensors."""

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments, caller = [*args, *kwargs.values()], sys._getframe(2)
        if current.scratch is None:
            if any(map(is_path, arguments)) or not tensors_in(arguments):
                refuse(f"the step calls `{place}`, native code whose effects cannot be undone")
        elif drops_result(caller):
            args = tuple(in_scratch(each) if is_path(each) else each for each in args)
            kwargs = {k: in_scratch(each) if is_path(each) else each for k, each in kwargs.items()}
        return function(*args, **kwargs)

    return Tripwire(function, lambda name: call if name == "__call__" else getattr(function, name))


def is_a_sink(value: Any) -> bool:
    """Say whether a native object leads out of the process, as a file or a database does."""
    return any(name.startswith(("close", "write")) for name in dir(type(value)))


def muted_sink(sink: Any) -> Any:
    """Return a stand-in whose methods do nothing when they are called only for their effect."""

    def answer(name: str) -> Any:
        member = getattr(sink, name)
        if name.startswith("__") or not callable(member):
            return member
        return lambda *a, **k: None if drops_result(sys._getframe(1)) else member(*a, **k)

    return Tripwire(sink, answer)


@cache
def _is_foreign(module: str) -> bool:
    package = module.partition(".")[0]
    if code_owner(module) not in ("user", "library") or package in _TRUSTED:
        return False
    try:
        requirements = importlib.metadata.requires(package) or ()
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return True
    return not any(re.match(r"torch\b(?!.*extra)", each) for each in requirements)
