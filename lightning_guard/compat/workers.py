"""Private names of a DataLoader's workers: where a fetch failed, and which worker is awaited."""

import faulthandler
import multiprocessing.connection
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from signal import strsignal
from traceback import walk_tb
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from torch.utils.data._utils import fetch, worker

from lightning_guard.compat.frames import locals_of

_ATTRIBUTE = "lightning_guard_failure"


class FailedFetch(NamedTuple):
    """What the frames of an exception in a dataset or in collation show.

    Attributes:
        index: What the outermost `__getitem__` was asked for, if that raised.
        forms: The shapes or types of each sample's parts, if collation raised.
    """

    index: Any
    forms: list[str]

    @property
    def odd_samples(self) -> list[int]:
        """The positions of those whose form differs from that of most."""
        usual, count = Counter(self.forms).most_common(1)[0] if self.forms else ("", 0)
        odd = [n for n, form in enumerate(self.forms) if form != usual]
        return odd if count > len(odd) else []


class WorkerStart(NamedTuple):
    """A `worker_init_fn` that runs a function of ours before the user's own."""

    ours: Callable[[], None]
    theirs: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        with suppress(Exception):  # the run can do without
            self.ours()
        if self.theirs is not None:
            self.theirs(worker_id)


def describe_failures() -> None:
    """In a worker, send a `FailedFetch` along with each exception. Its message stays as it is."""
    wrap = vars(worker)["ExceptionWrapper"]

    def described(*args: Any, **kwargs: Any) -> Any:
        wrapper = wrap(*args, **kwargs)
        with suppress(Exception):
            vars(wrapper)[_ATTRIBUTE] = failed_fetch(sys.exc_info()[2])
        return wrapper

    vars(worker)["ExceptionWrapper"] = described


def dump_stacks_on(signal: int | None, path: str | None) -> None:
    """In a worker, append the stacks of all threads to a file whenever a signal comes."""
    if signal is not None and path is not None:
        faulthandler.register(signal, os.open(path, os.O_WRONLY | os.O_APPEND), chain=True)


def failed_fetch(traceback: TracebackType | None) -> FailedFetch | None:
    """Return `None` unless the exception came from fetching a batch, here or in a worker."""
    frames = [frame for frame, _ in walk_tb(traceback)]
    if frames and frames[-1].f_code.co_name == "reraise":
        return getattr(frames[-1].f_locals.get("self"), _ATTRIBUTE, FailedFetch(None, []))
    starts = [n for n, frame in enumerate(frames) if frame.f_globals is vars(fetch)]
    if not starts:
        return None
    samples = frames[starts[0]].f_locals.get("data")
    is_stream = "Iterable" in type(frames[starts[0]].f_locals.get("self")).__name__
    if isinstance(samples, list) and not is_stream:
        return FailedFetch(None, [_form(each) for each in samples])
    for frame in frames[starts[0] :]:
        if frame.f_code.co_name == "__getitem__" and frame.f_code.co_argcount > 1:
            index: Any = frame.f_locals.get(frame.f_code.co_varnames[1])
            return FailedFetch(int(index) if hasattr(index, "__index__") else None, [])
    return FailedFetch(None, [])


def _form(sample: Any) -> str:
    if isinstance(sample, dict):
        return "{" + ", ".join(f"{key}: {_form(each)}" for key, each in sample.items()) + "}"
    if isinstance(sample, tuple):
        return f"({', '.join(map(_form, sample))})"
    if isinstance(sample, list):
        return f"a list of {len(sample)}"
    return str(list(sample.shape)) if hasattr(sample, "shape") else type(sample).__name__


def awaited_worker(frames: Iterator[FrameType]) -> tuple[int, int] | None:
    """Return the number and the process id of the worker whose batch some thread waits for."""
    for frame in frames:
        if frame.f_code.co_name == "_next_data":
            with suppress(AttributeError, LookupError):
                iterator = locals_of(frame)["self"]
                number = iterator._task_info[iterator._rcvd_idx][0]
                return number, iterator._workers[number].pid
    return None


def workers_signals(traceback: TracebackType | None) -> list[str]:
    """Name the signals that have ended workers, if the error came from waiting for a batch.

    A worker that dies while its batch is being received gives only a connection error.
    """
    for frame, _ in walk_tb(traceback):
        if frame.f_code.co_name == "_try_get_data":
            workers = getattr(frame.f_locals.get("self"), "_workers", ())
            multiprocessing.connection.wait([each.sentinel for each in workers], timeout=1)
            return [strsignal(-code) or "" for each in workers if (code := each.exitcode or 0) < 0]
    return []
