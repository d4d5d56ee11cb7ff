"""See each call of torch's functions in a real step, without changing anything."""

import sys
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_guard.compat.function_modes import unnoticed, with_dropped_arguments
from lightning_guard.compat.patching import do_nothing
from lightning_guard.engine.batches.tree import clone_batch
from lightning_guard.engine.host import Host
from lightning_guard.engine.ops.function_mode import FunctionCall
from lightning_guard.engine.ops.source_location import Site, SiteFinder
from lightning_guard.engine.refusals import current
from lightning_guard.engine.rerun.sandbox import lone_sandbox
from lightning_guard.engine.step import LossCollector, Step


class CallListener(TorchFunctionMode):
    """This is a function mode, because a dispatch mode would change which kernels run.

    Args:
        names: If given, only the functions of these names are listened to, which is much faster.

    Attributes:
        failure: An error of ours, after which the step went on unwatched.
    """

    def __init__(self, root: nn.Module, names: Container[str] | None = None) -> None:
        super().__init__()
        self.failure: Exception | None = None
        self._sites, self._is_in_rerun = SiteFinder(root), False
        self._wanted = names

    def before(self, call: FunctionCall) -> Any:
        """Return what `after` needs, or `None` to skip it."""
        raise NotImplementedError

    def after(self, call: FunctionCall, noted: Any, result: Any) -> None:
        raise NotImplementedError

    def run(self, call: FunctionCall) -> Any:
        """Make the call. In a rerun, a subclass may change it instead of using the two above."""
        noted = self._safely(self.before, call)
        result = call.run()
        if noted is not None:
            self._safely(self.after, call, noted, result)
        return result

    def site(self, op: str) -> Site:
        return self._sites.at(sys._getframe(1), op)

    @contextmanager
    def listening(self, *, is_rerun: bool = False) -> Iterator[None]:
        self._is_in_rerun = is_rerun
        with unnoticed(self):
            yield

    def listen_to_rerun(
        self, host: Host, step: Step, batch: Any, on_update: Callable[..., None] = do_nothing
    ) -> None:
        """Listen to an eager rerun of a compiled step, or raise `CannotRerun`."""
        with (
            lone_sandbox(step, host.device, batch, host.world_size) as sandbox,
            sandbox.attempt(self.listening(is_rerun=True)),
        ):
            step.run(clone_batch(batch), LossCollector(1.0, on_update))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **(kwargs or {}))
        kwargs = with_dropped_arguments(function, args, kwargs or {})
        is_wanted = self._wanted is None or getattr(function, "__name__", "") in self._wanted
        # A rerun inside a real step is another check's.
        if not is_wanted or self.failure or current.is_running != self._is_in_rerun:
            return function(*args, **kwargs)
        return self.run(FunctionCall(function, args, kwargs))

    def _safely(self, work: Any, *args: Any) -> Any:
        try:
            return work(*args)
        except Exception as error:
            self.failure = error
            return None
