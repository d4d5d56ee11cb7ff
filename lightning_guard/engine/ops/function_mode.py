"""A mode that can change calls of torch's functions.

It lies above autograd, so the gradients are those of the changed code. A dispatch mode's would not.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_guard.compat.autograd import backward_under
from lightning_guard.compat.function_modes import with_dropped_arguments

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class FunctionCall(NamedTuple):
    """A function or a method that is about to run."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        """The same for `torch.log`, `x.log` and `x.log_`; `rsub` for `1 - x`."""
        return self._spelling.strip("_").removeprefix("linalg_").replace("arc", "a")

    @property
    def is_in_place(self) -> bool:
        spelling = self._spelling
        return spelling == "__setitem__" or (spelling.endswith("_") and spelling[-2:] != "__")

    @property
    def is_attribute(self) -> bool:
        return getattr(self.function, "__name__", "") == "__get__"

    @property
    def runs_backward(self) -> bool:
        return any(self.function is each for each in _BACKWARDS)

    @property
    def _spelling(self) -> str:
        named = getattr(self.function, "__self__", None) if self.is_attribute else self.function
        return getattr(named, "__name__", "")

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def argument(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def on(self, value: Tensor, position: int = 0) -> Any:
        """Run with one argument replaced."""
        args = (*self.args[:position], value, *self.args[position + 1 :])
        return self.function(*args, **self.kwargs)

    def with_options(self, **options: Any) -> Any:
        """Run a function that is written in Python with some arguments replaced."""
        bound = inspect.signature(self.function).bind(*self.args, **self.kwargs)
        return self.function(**(bound.arguments | options))


class FunctionMode(TorchFunctionMode):
    """Also sees what runs inside backward: custom functions, hooks and checkpoints."""

    def on_call(self, call: FunctionCall) -> Any:
        raise NotImplementedError

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = FunctionCall(function, args, with_dropped_arguments(function, args, kwargs or {}))
        if not call.runs_backward:
            return self.on_call(call)
        with backward_under(self):
            return call.run()
