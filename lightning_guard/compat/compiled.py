"""Keep `torch.compile` out of our code, and tell whether a step runs compiled code."""

from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

from lightning_guard.compat.patching import Method, wrapped
from lightning_guard.compat.private import private

Function = TypeVar("Function", bound=Method)


def uncompiled(function: Function) -> Function:
    """`torch.compiler.disable`, with the types that torch leaves out."""
    return torch.compiler.disable(function)


class CompiledCode:
    """Notices calls of compiled code. Dynamo's counters would include other models' too.

    Attributes:
        has_run: Some compiled function was called while we were `noticing`.
    """

    has_run = False

    @private
    def noticing(self) -> AbstractContextManager[None]:
        # Each compiled function looks this up when it is called.
        from torch._dynamo import eval_frame

        name = "_callback_from_stance"
        getattr(eval_frame, name)  # so that its absence is explained

        def note(choose: Method, callback: Any) -> Any:
            self.has_run |= callback is not None  # which stands for `torch.compiler.disable`
            return choose(callback)

        return wrapped(eval_frame, name, note)
