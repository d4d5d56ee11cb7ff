"""See each call of torch's functions, in a real step or in a rerun of one."""

import sys
from collections.abc import Callable, Container, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_guard.compat.function_modes import unnoticed, with_dropped_arguments
from lightning_guard.engine.batches.tree import clone_batch, with_members
from lightning_guard.engine.host import Host
from lightning_guard.engine.ops.function_mode import FunctionCall
from lightning_guard.engine.ops.source_location import Site, SiteFinder
from lightning_guard.engine.refusals import CannotRerun, current
from lightning_guard.engine.rerun.sandbox import Sandbox, lone_sandbox
from lightning_guard.engine.step import LossCollector, Observer, Step

Around = Generator[FunctionCall, Any, None]
"""Code around one call. To get the result it does `result = yield call`, at most once."""


class CallListener(TorchFunctionMode):
    """Runs `around` for each call. A dispatch mode would change which kernels run.

    Args:
        names: If given, only the functions of these names are listened to, which is much faster.

    Attributes:
        failure: Describes an error of ours, after which the step went on unwatched.
    """

    def __init__(self, root: nn.Module, names: Container[str] | None = None) -> None:
        super().__init__()
        self.failure: str | None = None
        self._sites, self._wanted, self._is_in_rerun = SiteFinder(root), names, False

    def around(self, call: FunctionCall) -> Around:
        """Look at a call. Only in a rerun may it yield another call in its place."""
        raise NotImplementedError

    def site(self, op: str) -> Site:
        return self._sites.at(sys._getframe(1), op)

    def listening(self, *, is_rerun: bool = False) -> AbstractContextManager[None]:
        self._is_in_rerun = is_rerun
        return unnoticed(self)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **(kwargs or {}))
        kwargs = with_dropped_arguments(function, args, kwargs or {})
        is_wanted = self._wanted is None or getattr(function, "__name__", "") in self._wanted
        # A rerun inside a real step is another check's.
        if is_wanted and not self.failure and current.is_running == self._is_in_rerun:
            around = self.around(FunctionCall(function, args, kwargs))
            if call := self._safely(around.send, None):
                self._safely(around.send, result := call.run())
                return result
        return function(*args, **kwargs)

    def _safely(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except StopIteration:
            return None
        except Exception as error:
            self.failure = f"following the step raised {error!r}"
            return None


class CallHook(CallListener):
    """A listener that is one function. The function gets each call and the `site` method."""

    def __init__(
        self, root: nn.Module, hook: Callable[..., Around], names: Container[str] | None = None
    ) -> None:
        super().__init__(root, names)
        self._hook = hook

    def around(self, call: FunctionCall) -> Around:
        return self._hook(call, self.site)


class BatchRerun(NamedTuple):
    """A step and its batch in an open sandbox, where they can run any number of times."""

    sandbox: Sandbox
    step: Step
    batch: Any

    def run(
        self,
        listener: CallListener | None = None,
        *,
        changes: Mapping[str, Tensor] | None = None,
        observer: Observer | None = None,
    ) -> list[float]:
        """Run the forward pass and return its losses.

        Args:
            changes: Other tensors for some places in the batch.
            observer: Gets the losses instead, and decides whether backward runs.
        """
        batch = with_members(self.batch, changes) if changes else self.batch
        collector = LossCollector(factor=None)
        with self.sandbox.attempt(*[listener.listening(is_rerun=True)] if listener else ()):
            self.step.run(clone_batch(batch), observer or collector)
            return [float(loss.float().sum()) for loss in collector.losses]


@contextmanager
def rerunning(host: Host, step: Step, batch: Any) -> Iterator[BatchRerun]:
    """Open a sandbox on this rank alone, or raise `CannotRerun`."""
    if engine := host.parallelism.opaque_engine:
        raise CannotRerun(f"a step cannot be rerun under {engine}")
    with lone_sandbox(step, host.device, batch, host.world_size) as sandbox:
        yield BatchRerun(sandbox, step, batch)
