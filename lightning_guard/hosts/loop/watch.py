"""What `Guard.watch` returns."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Generic, Literal, TypeVar
from weakref import WeakSet

import torch

from lightning_guard.compat.compiled import uncompiled
from lightning_guard.engine import options
from lightning_guard.engine.check import Check
from lightning_guard.engine.dispatcher import Dispatcher
from lightning_guard.engine.run import Guarding
from lightning_guard.engine.runner import Runner
from lightning_guard.findings.errors import GuardWarning, warn
from lightning_guard.hosts.loop.events import LoopEvents
from lightning_guard.hosts.loop.host import LoopHost, Stop
from lightning_guard.hosts.loop.spread import Place, meet
from lightning_guard.hosts.loop.step import LoopStep

T = TypeVar("T")
LoaderPhase = Literal["train", "validation"]

_BUSY: "WeakSet[Check]" = WeakSet()
_NOT_ENTERED = "Use a watch once, inside its block: `with guard.watch(model, optimizer) as watch:`."
_IN_USE = "This Guard is watching a loop already. Give each of two loops a Guard of its own."
_NO_STEP = (
    "Guard has checked nothing, because the loop never called `watch.step`. Compute the loss "
    "with `loss = watch.step(loss_of, batch)`."
)
_UNSEEN_WORKERS = (
    "A DataLoader has workers, and whether they repeat each other was not checked.",
    "Hand the loader over: `for batch in watch.loader(loader)`.",
)


class Watch:
    """Watches one loop, for as long as its `with` block lasts.

    The checks start with the first step or the first pass over a loader. With several ranks, all
    must enter the block, and make the same number of training steps.
    """

    _expects_steps = True

    def __init__(self, guarding: Guarding, new_host: Callable[[Place], LoopHost]) -> None:
        self._guarding, self._checks, self._new_host = guarding, guarding.checks, new_host
        self._cleanup = ExitStack()
        self._state: Literal["new", "entered", "over"] = "new"
        self._host: LoopHost | None = None
        self._events: LoopEvents | None = None
        self._runners: dict[str, Runner] = {}

    def __enter__(self) -> "Watch":
        if self._state != "new":
            raise RuntimeError(_NOT_ENTERED)
        if any(check in _BUSY for check in self._checks):
            raise RuntimeError(_IN_USE)
        self._state, self._place = "entered", meet()
        _BUSY.update(self._checks)
        self._cleanup.callback(_BUSY.difference_update, self._checks)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> bool:
        host, events = self._host, self._events
        self._state, self._host, self._events = "over", None, None
        is_stop = isinstance(error, Stop) and error.args[0] is host
        if error is not None and not is_stop:
            try:
                if events is not None:
                    events.fail(error)
            finally:
                self._cleanup.__exit__(kind, error, trace)
            return False
        with self._cleanup:
            if events is not None:
                events.end()
        has_no_step = host is None or (events is not None and not events.has_run_a_step)
        if self._expects_steps and has_no_step:
            warn(_NO_STEP, GuardWarning)
        return is_stop

    def step(self, loss_of: Callable[..., T], batch: Any, *others: Any) -> T:
        """Return `loss_of(batch, *others)`, and watch the backward pass and the update that follow.

        Under `torch.no_grad()` this is `evaluate`.

        Args:
            loss_of: Runs the model and returns the loss: alone, in a tuple, or under "loss" in a
                dict. It may be called again, on parts of the batch, and that leaves no trace.
            batch: Everything that has a row for each sample.
        """
        name = "training_step" if torch.is_grad_enabled() else "validation_step"
        return self._run(name, loss_of, batch, others)

    def evaluate(self, function: Callable[..., T], batch: Any, *others: Any) -> T:
        """Return `function(batch, *others)`, and test the tensors and numbers in the result.

        The modes of the model and of autograd are left as they are. One rank may evaluate alone.
        """
        return self._run("validation_step", function, batch, others)

    def loader(self, loader: Iterable[T], phase: LoaderPhase = "train") -> "WatchedLoader[T]":
        """Return an iterable with the loader's own batches. Each pass in "train" is an epoch.

        With it, findings name dataset rows, and the loader's workers are checked too.
        """
        options.one_of("phase", phase, LoaderPhase)
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise TypeError(f"`loader` must be a DataLoader or another iterable; got {loader!r}.")
        return WatchedLoader(loader, lambda: self._follow(loader, phase))

    def _run(self, name: str, function: Callable[..., T], batch: Any, others: Any) -> T:
        step = self._step(name, function, others)
        return self._events.run(step, batch) if self._events else function(batch, *others)

    @uncompiled
    def _step(self, name: str, function: Callable[..., Any], others: Any) -> LoopStep:
        if not callable(function):
            raise TypeError(
                "A watched step takes a function and its batch, as in `watch.step(loss_of, batch)`"
                f", so that it can be run again; got a {type(function).__name__}."
            )
        host = self._host or self._start(has_loader=False)
        step = LoopStep(host.module, name, others, function=function, parts=host.parts, host=host)
        step.has_gradients = torch.is_grad_enabled()
        if torch.is_autocast_enabled(device := host.device.type):
            step.autocast = torch.get_autocast_dtype(device)
        return step

    def _follow(self, loader: Iterable[T], phase: LoaderPhase) -> Iterator[T]:
        if self._state == "entered" and self._host is None:
            self._start(has_loader=True)
        return self._events.passes.follow(loader, phase) if self._events else iter(loader)

    @torch.inference_mode(False)
    def _start(self, *, has_loader: bool) -> LoopHost:
        if self._state != "entered":
            raise RuntimeError(_NOT_ENTERED)
        self._host = host = self._new_host(self._place)
        parts, cleanup = host.parts, self._cleanup
        cleanup.callback(host.close)
        host.run.announce()
        cleanup.enter_context(host.run.call(self._guarding))
        cleanup.callback(host.scalars.send)
        dispatcher, runners = Dispatcher(host.run), self._runners
        cleanup.callback(runners.clear)
        for check in self._checks:
            runners[check.check] = Runner(check, host, dispatcher)
            cleanup.push(runners[check.check].close)
        if obstacle := parts.obstacle:
            for runner in runners.values():
                runner.not_checked(*obstacle)
            return host
        self._events = LoopEvents(host, dispatcher, runners, cleanup)
        if parts.has_workers and not has_loader:
            self._events.note(_UNSEEN_WORKERS, "update")
        return host


class WatchedLoader(Generic[T]):
    """A loader whose passes a watch follows. It has the loader's length and attributes."""

    def __init__(self, loader: Iterable[T], begin: Callable[[], Iterator[T]]) -> None:
        self._loader, self._begin = loader, begin

    def __iter__(self) -> Iterator[T]:
        return self._begin()

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)
