"""A dispatch mode that gives each op with its place in the source, and what it reads and writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_guard.compat.dispatch import (
    Op,
    TorchDispatchMode,
    decomposed,
    is_tracing,
    is_view,
    op_name,
    tensors_in,
    written_tensors,
)
from lightning_guard.engine.ops.source_location import Site, SiteFinder, display_name

_OVERWRITING = frozenset({"copy", "fill", "zero", "normal", "uniform", "bernoulli"})


class OpCall(NamedTuple):
    """An op that is about to run."""

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site

    @property
    def reads(self) -> list[Tensor]:
        is_overwritten = op_name(self.op).endswith("_") and display_name(self.op) in _OVERWRITING
        others = [value for key, value in self.kwargs.items() if key != "out"]
        return tensors_in([*self.args[is_overwritten:], *others])

    @property
    def writes(self) -> list[Tensor]:
        return written_tensors(self.op, self.args, self.kwargs)

    @property
    def is_view(self) -> bool:
        return is_view(self.op)

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)


class OpMode(TorchDispatchMode):
    """The base of every trace of one rerun of `root`."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self._find_site = SiteFinder(root)
        self._is_paused = False

    def on_op(self, call: OpCall) -> Any:
        """Run the op, and return its result."""
        raise NotImplementedError

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused or is_tracing(types):
            return op(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # where composite ops arrive whole
            with self:
                result = decomposed(op, args, kwargs)
            if result is not NotImplemented:
                return result
        return self.on_op(OpCall(op, args, kwargs, self._find_site(op)))
