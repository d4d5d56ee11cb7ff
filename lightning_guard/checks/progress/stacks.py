"""Read where the training thread is, and where the worker is that it waits for."""

import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import takewhile
from traceback import StackSummary, walk_stack
from types import FrameType
from typing import NamedTuple

from lightning_guard.compat.dataloader import WORKER_LOOP
from lightning_guard.compat.frames import current_frames
from lightning_guard.compat.workers import awaited_worker, dump_stacks_on
from lightning_guard.engine.ops.code_owner import code_owner, is_within
from lightning_guard.engine.ops.source_location import Site, parse_stack, site_in

_SIGNAL = getattr(signal, "SIGURG", None)
"""A process ignores it by default, so a worker that has not registered it yet comes to no harm."""
_ANSWER_SECONDS = 0.3
_FETCHING = (
    "torch.utils.data.dataloader",
    "lightning.pytorch.loops.fetchers",
    "pytorch_lightning.loops.fetchers",
    "lightning_guard.hosts.loop.passes",
)
_COLLECTIVES = ("torch.distributed", "torch.nn.parallel", "lightning_guard.engine.exchange")
_DEBUGGERS = ("bdb", "pdb", "_pydevd_bundle", "pydevd", "debugpy")
_COMPILERS = (
    "torch._dynamo.convert_frame",
    "torch._inductor.compile_fx",
    "torch.utils.cpp_extension",
    "triton.compiler",
)


class Whereabouts(NamedTuple):
    """Where one rank stands still.

    Attributes:
        advances: How many batches and other events it has seen, or -1 if it does not answer.
        waits_for_ranks: It is in a collective, or in a backward pass that may hold one.
        is_excused: It is in a debugger, or is compiling.
        worker: The number of the DataLoader worker that it waits for. `site` is then the worker's.
    """

    rank: int
    advances: int
    waits_for_ranks: bool = False
    is_excused: bool = False
    is_fetching: bool = False
    worker: int | None = None
    site: Site | None = None


def frames_of(thread: int) -> list[FrameType]:
    """Return a thread's frames, the innermost first."""
    innermost = current_frames().get(thread)
    return [frame for frame, _ in walk_stack(innermost)] if innermost else []


def _is_in(frames: Iterable[FrameType], packages: tuple[str, ...]) -> bool:
    return any(is_within(frame.f_globals.get("__name__"), packages) for frame in frames)


def is_fetching(frames: list[FrameType]) -> bool:
    fetching = [each for each in frames if each.f_code.co_name in ("__next__", "__iter__", "_draw")]
    return _is_in(fetching, _FETCHING)


def is_excused(frames: list[FrameType]) -> bool:
    # A debugger that has only started the program lies beneath all of its frames.
    inner = takewhile(lambda frame: frame.f_globals.get("__name__") != "__main__", frames)
    return _is_in(inner, _DEBUGGERS) or _is_in(frames, _COMPILERS)


def is_saving(frames: list[FrameType]) -> bool:
    is_in_checkpoint = any(each.f_code.co_name == "save_checkpoint" for each in frames)
    return is_in_checkpoint or _is_in(frames, ("torch.serialization",))


def locate(
    frames: list[FrameType], rank: int, advances: int, workers: "WorkerStacks"
) -> Whereabouts:
    lines = ((each, each.f_lineno) for each in reversed(frames))
    stack = StackSummary.extract(lines, lookup_lines=False)
    inner = takewhile(lambda each: code_owner(each.f_globals.get("__name__")) != "user", frames)
    waits = _is_in(inner, _COLLECTIVES) or stack[-1].name == "_engine_run_backward"
    found = Whereabouts(rank, advances, waits, is_excused(frames), is_fetching(frames))
    if awaited := awaited_worker(iter(frames)):
        return found._replace(worker=awaited[0], site=workers.site_of(awaited[1]))
    return found._replace(site=site_in(stack))


class WorkerStacks:
    """Has a worker write its stack to a file, which works even while native code holds its GIL."""

    def __init__(self) -> None:
        self._path: str | None = None

    def preparation(self) -> Callable[[], None]:
        """Return what each worker must run at its start."""
        if self._path is None:
            with suppress(OSError):  # then a stall only names the worker
                descriptor, self._path = tempfile.mkstemp(prefix="lightning_guard-stacks-")
                os.close(descriptor)
        return partial(dump_stacks_on, _SIGNAL, self._path)

    def site_of(self, pid: int) -> Site | None:
        """Ask a worker for its line. Do so only in a stall: the signal may end a native sleep."""
        if self._path is None or _SIGNAL is None:
            return None
        with suppress(OSError), open(self._path, encoding="unicode_escape") as file:
            file.seek(0, os.SEEK_END)
            os.kill(pid, _SIGNAL)
            time.sleep(_ANSWER_SECONDS)
            threads = (each for each in file.read().split("\n\n") if WORKER_LOOP[0] in each)
            # A forked worker's stack goes on into the frames of the process that made it.
            return site_in(parse_stack(next(threads, "").partition(WORKER_LOOP[0])[0])[-2::-1])
        return None

    def close(self) -> None:
        if self._path is not None:
            with suppress(OSError):
                os.remove(self._path)
