"""Tell why autograd records no graph for a call: a `no_grad` block, or a custom function."""

import inspect
import sys
from collections.abc import Iterator
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Literal

import torch

from lightning_guard.compat.autograd import is_in_custom_function
from lightning_guard.compat.frames import locals_of
from lightning_guard.engine.ops.code_owner import LIGHTNING, code_owner, is_within
from lightning_guard.engine.ops.source_location import SiteFinder
from lightning_guard.observe.gradient_flow.graph import CustomCall

_HIDING = ("torch.distributions", *LIGHTNING)
"""Their `sample` and `all_gather` use `no_grad` inside, where the user does not see it."""
_Opener = Literal["user", "hiding", "framework"]


class NoGradBlocks:
    """Tells the user's own `no_grad`, which declares an intent, from one that hides in a call."""

    def __init__(self) -> None:
        self._open: dict[int, _Opener] = {}

    @property
    def is_users(self) -> bool:
        return "user" in self._open.values() or torch.is_inference_mode_enabled()

    @property
    def is_hidden(self) -> bool:
        return "hiding" in self._open.values() and not self.is_users

    def switched(self, is_enabled: bool) -> None:
        """Note that a block begins or ends. Call this from within `set_grad_enabled`."""
        if (frame := _outermost_switch(sys._getframe(1))) is None or frame.f_back is None:
            return
        block = id(locals_of(frame).get("self"))
        if is_enabled or frame.f_code.co_name == "__exit__":
            self._open.pop(block, None)
        else:
            self._open[block] = _opener(frame.f_back.f_globals.get("__name__"))


def _outermost_switch(innermost: FrameType) -> FrameType | None:
    found = None
    for frame, _ in walk_stack(innermost):
        if frame.f_globals is vars(torch.autograd.grad_mode):
            found = frame
        elif found:
            break
    return found


def _opener(module: object) -> _Opener:
    if is_within(module, _HIDING):
        return "hiding"
    is_decorator = module == torch.no_grad.__call__.__module__
    return "user" if is_decorator or code_owner(module) != "framework" else "framework"


class CustomFunctions:
    """Tells in which call of an `autograd.Function` the step is.

    It goes by the frame of `forward`, since `apply` is native code in newer versions of torch.
    """

    def __init__(self, sites: SiteFinder) -> None:
        self._sites = sites
        self._names: dict[CodeType, str] = {}
        self._latest: tuple[FrameType, CustomCall] | None = None

    def enclosing(self) -> CustomCall | None:
        """Return the outermost one, and the same object for as long as its call lasts."""
        frame = None
        if is_in_custom_function() and (frame := self._outermost_forward()) is None:
            self._names = dict(_forwards(torch.autograd.Function))  # a step may define a new one
            frame = self._outermost_forward()
        if frame is None:
            self._latest = None
        elif self._latest is None or self._latest[0] is not frame:
            site = self._sites.at(frame.f_back, self._names[frame.f_code])
            self._latest = frame, CustomCall(site)
        return self._latest[1] if self._latest else None

    def _outermost_forward(self) -> FrameType | None:
        frames = [each for each, _ in walk_stack(sys._getframe(1)) if each.f_code in self._names]
        return frames[-1] if frames else None


def _forwards(base: type[torch.autograd.Function]) -> Iterator[tuple[CodeType, str]]:
    for kind in base.__subclasses__():
        forward = inspect.unwrap(kind.forward) if "forward" in vars(kind) else None
        if inspect.isfunction(forward):
            yield forward.__code__, kind.__name__
        yield from _forwards(kind)
