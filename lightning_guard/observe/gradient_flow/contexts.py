"""Tell the user's own `no_grad`, which declares an intent, from one that hides in a call."""

import sys
from enum import Enum, auto
from types import FrameType

import torch

from lightning_guard.compat.frames import locals_of
from lightning_guard.engine.ops.code_owner import LIGHTNING, code_owner, is_within

_HIDING = ("torch.distributions", *LIGHTNING)
"""Their `sample` and `all_gather` hand back values that look as if they had a graph."""


class _Holder(Enum):
    USER = auto()
    HIDING = auto()
    FRAMEWORK = auto()


class NoGradBlocks:
    """The blocks that are open, by who has opened them."""

    def __init__(self) -> None:
        self._open: dict[int, _Holder] = {}

    @property
    def is_users(self) -> bool:
        return _Holder.USER in self._open.values() or torch.is_inference_mode_enabled()

    @property
    def is_hidden(self) -> bool:
        return _Holder.HIDING in self._open.values() and not self.is_users

    def switched(self, is_enabled: bool) -> None:
        """Take a call of `set_grad_enabled`, from within that call."""
        if (frame := _outermost_switch(sys._getframe(1))) is None or frame.f_back is None:
            return
        block = id(locals_of(frame).get("self"))
        if is_enabled or frame.f_code.co_name == "__exit__":
            self._open.pop(block, None)
        else:
            self._open[block] = _holder(frame.f_back.f_globals.get("__name__"))


def _outermost_switch(frame: FrameType | None) -> FrameType | None:
    found = None
    while frame is not None:
        if frame.f_globals is vars(torch.autograd.grad_mode):
            found = frame
        elif found:
            break
        frame = frame.f_back
    return found


def _holder(module: object) -> _Holder:
    if is_within(module, _HIDING):
        return _Holder.HIDING
    is_decorator = module == torch.no_grad.__call__.__module__
    return _Holder.USER if is_decorator or code_owner(module) != "framework" else _Holder.FRAMEWORK
