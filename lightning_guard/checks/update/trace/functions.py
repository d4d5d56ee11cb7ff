"""Tell in which call of an `autograd.Function` we are."""

import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

import torch

from lightning_guard.compat.autograd import is_in_custom_function
from lightning_guard.engine.ops.source_location import SiteFinder
from lightning_guard.observe.gradient_flow.graph import Function


class CustomFunctions:
    """Goes by the frame of `forward`, since `apply` is native code in newer versions of torch."""

    def __init__(self, sites: SiteFinder) -> None:
        self._sites = sites
        self._names: dict[CodeType, str] = {}
        self._latest: tuple[FrameType, Function] | None = None

    def enclosing(self) -> Function | None:
        """Return the outermost one, and the same object for as long as its call lasts."""
        frame = None
        if is_in_custom_function() and (frame := self._outermost_forward()) is None:
            self._names = dict(_forwards(torch.autograd.Function))  # a step may define a new one
            frame = self._outermost_forward()
        if frame is None:
            self._latest = None
        elif self._latest is None or self._latest[0] is not frame:
            site = self._sites.at(frame.f_back, self._names[frame.f_code])
            self._latest = frame, Function(site)
        return self._latest[1] if self._latest else None

    def _outermost_forward(self) -> FrameType | None:
        frame: FrameType | None = sys._getframe(1)
        found = None
        while frame is not None:
            found = frame if frame.f_code in self._names else found
            frame = frame.f_back
        return found


def _forwards(base: type[torch.autograd.Function]) -> Iterator[tuple[CodeType, str]]:
    for kind in base.__subclasses__():
        forward = inspect.unwrap(kind.forward) if "forward" in vars(kind) else None
        if inspect.isfunction(forward):
            yield forward.__code__, kind.__name__
        yield from _forwards(kind)
