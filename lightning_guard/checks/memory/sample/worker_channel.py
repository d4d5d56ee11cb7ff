"""Take a census inside a DataLoader worker, when the main process asks for one.

A thread answers, since a persistent worker runs no user code between epochs and signal handlers
are the user's. Spawned workers import this file, so it must not import Lightning.
"""

import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing import Pipe
from time import monotonic
from typing import TYPE_CHECKING, Any

from torch.utils.data import get_worker_info

from lightning_guard.checks.memory.holders.census import IN_WORKER, THOROUGH_IN_WORKER, Tier
from lightning_guard.checks.memory.holders.inspection import Inspection, SearchPlan, inspect_process
from lightning_guard.compat import os_counters
from lightning_guard.compat.dataloader import WORKER_LOOP
from lightning_guard.compat.frames import current_frames, locals_of
from lightning_guard.engine.ops.code_owner import code_owner

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

PATIENCE_SECONDS = 5.0


class Channel:
    """The main process's end of the pipe to one worker."""

    def __init__(self) -> None:
        self._line, self.far_end = Pipe()
        self._question = 0

    def ask(self, plan: SearchPlan | None) -> None:
        self._question += 1
        with suppress(OSError):
            self._line.send((self._question, plan))

    def answer(self, deadline: float) -> Inspection | None:
        """Return the answer to the last question, or `None` if the worker is gone or stuck."""
        with suppress(OSError, EOFError):
            while self._line.poll(max(deadline - monotonic(), 0)):
                question, inspection = self._line.recv()
                if question == self._question:
                    return inspection
        return None

    def close(self) -> None:
        with suppress(OSError):
            self._line.send(None)  # forked siblings hold this end too, so closing is not noticed
        self._line.close()


class StartChannel:
    """A `worker_init_fn` that calls the user's own and starts the answering thread."""

    def __init__(
        self, original: Callable[[int], None] | None, name: str, lines: "list[Connection[Any, Any]]"
    ) -> None:
        self.original, self._name, self._lines = original, name, lines
        self._forked, self._sifted = True, 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_forked": False}

    def __call__(self, worker_id: int) -> None:
        with suppress(Exception):  # without the thread the worker still loads data
            self._born = os_counters.footprint(os.getpid()), os_counters.heap()
            line = self._lines[worker_id]
            threading.Thread(target=self._serve, args=(line,), daemon=True).start()
        if self.original is not None:
            self.original(worker_id)

    def _serve(self, line: "Connection[Any, Any]") -> None:
        with suppress(OSError, EOFError):
            while (request := line.recv()) is not None:
                (question, plan), inspection = request, None
                # A full collection would write to every inherited container.
                collecting = gc.isenabled()
                gc.disable()
                with suppress(Exception):
                    inspection = self._inspect(plan)
                if collecting:
                    gc.enable()
                line.send((question, inspection))

    def _inspect(self, plan: SearchPlan | None) -> Inspection:
        copied = (os_counters.faulted_bytes(os.getpid()) or 0) if self._forked else 0
        # No registries, because a search of all modules would copy tens of megabytes.
        found = inspect_process(self._roots(), THOROUGH_IN_WORKER if plan else IN_WORKER, plan, {})
        footprint, heap = self._born
        allocated = max(found.footprint.resident - footprint.resident, 0)
        if found.heap and heap:
            allocated = max(allocated, found.heap.used - heap.used)
        sifted, self._sifted = self._sifted, max(self._sifted, found.sifted)
        return found._replace(copied=copied, allocated=allocated + sifted)

    def _roots(self) -> Iterator[tuple[str, Any, Tier]]:
        yield f"{self._name}.dataset", getattr(get_worker_info(), "dataset", None), Tier.DATA
        frame = current_frames().get(threading.main_thread().ident or 0)
        function, variable = WORKER_LOOP
        while frame is not None and frame.f_code.co_name != function:
            frame = frame.f_back
        fetcher = locals_of(frame).get(variable) if frame else None
        collate = _unwrapped(getattr(fetcher, "collate_fn", None))
        yield f"{self._name}.collate_fn", collate, Tier.DATA
        yield f"iter({self._name}.dataset)", getattr(fetcher, "dataset_iter", None), Tier.DATA
        yield f"{self._name}.worker_init_fn", _unwrapped(self.original), Tier.DATA


def _unwrapped(function: object) -> object:
    """Take off another check's wrappers, at which a census would stop."""
    while code_owner(type(function).__module__) == "ours":
        function = getattr(function, "__wrapped__", None)
    return function
