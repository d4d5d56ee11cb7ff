"""Run a function at the start of each DataLoader worker."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, get_args

from torch.utils.data import DataLoader

from lightning_guard.compat.dataloader import around_new_iterators
from lightning_guard.compat.patching import replaced
from lightning_guard.compat.workers import WorkerStart
from lightning_guard.engine.batches.dataset_rows import loaders_by_place
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.runner import Runner
from lightning_guard.findings.fields import Phase


class WorkerStarts(Monitor):
    """Runs a function in each new worker, before the loader's own `worker_init_fn`.

    Args:
        make_function: Returns the function, which must be picklable. It is called only if needed.
    """

    def __init__(self, runner: Runner, make_function: Callable[[], Callable[[], None]]) -> None:
        super().__init__(runner)
        self._make_function = make_function
        self._wrapped: dict[int, ExitStack] = {}

    def loader_opened(self, loader: Any) -> None:
        has_workers = isinstance(loader, DataLoader) and vars(loader).get("num_workers")
        if has_workers and id(loader) not in self._wrapped:
            start = partial(WorkerStart, self._make_function())
            self._wrapped[id(loader)] = stack = ExitStack()
            stack.enter_context(wrapped_for_workers(loader, "worker_init_fn", start))

    def epoch_started(self) -> None:
        """Let go of loaders that were replaced, so that their workers can exit."""
        phases = (loaders_by_place(self.host.loaders(phase)) for phase in get_args(Phase))
        self._release(keep={id(loader) for loaders in phases for _, loader in loaders})

    def close(self) -> None:
        self._release(keep=set())

    def _release(self, keep: set[int]) -> None:
        for key in self._wrapped.keys() - keep:
            self._wrapped.pop(key).close()


def wrapped_for_workers(
    loader: DataLoader[Any], name: str, wrap: Callable[[Any], Any]
) -> AbstractContextManager[None]:
    """Give new workers `wrap(attribute)` in place of one of a loader's attributes."""

    def make_iterator(original: Callable[[], Any]) -> Any:
        with replaced(loader, name, wrap(getattr(loader, name))):
            return original()

    return around_new_iterators(loader, make_iterator)
