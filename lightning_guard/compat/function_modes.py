"""Keep a function mode from changing what torch computes."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lightning_guard.compat.frames import locals_of
from lightning_guard.compat.patching import Method, wrapped
from lightning_guard.compat.private import private


def with_dropped_arguments(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Call this from `__torch_function__`, for the keywords that the user really passed.

    Functions that are written in Python hand their arguments on one by one, and some forget one:
    `l1_loss` loses its `weight`.
    """
    if not inspect.isfunction(function):
        return kwargs
    code, frame = function.__code__, sys._getframe(2).f_back
    names = code.co_varnames[len(args) : code.co_argcount + code.co_kwonlyargcount]
    dropped = [name for name in names if name not in kwargs]
    if not dropped or frame is None or frame.f_code is not code:
        return kwargs
    variables = locals_of(frame)
    return kwargs | {name: variables[name] for name in dropped}


@contextmanager
def unnoticed(mode: TorchFunctionMode) -> Iterator[None]:
    """Enter a mode, and hide it from layers that would take another kernel because of it."""

    def has_torch_function(ask: Method, values: Any) -> bool:
        if _active_modes()[-1:] != [mode]:
            return ask(values)
        mode.__exit__(None, None, None)
        try:
            return ask(values)
        finally:
            mode.__enter__()

    with wrapped(torch.overrides, "has_torch_function", has_torch_function), mode:
        yield


@private
def _active_modes() -> list[TorchFunctionMode]:
    return torch.overrides._get_current_function_mode_stack()
