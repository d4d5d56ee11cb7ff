"""Private names of a DataLoader's workers: where a fetch failed, and which worker is awaited."""

import dis
import faulthandler
import linecache
import multiprocessing.connection
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile
from signal import strsignal
from traceback import walk_tb
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple, cast

from torch.utils.data import default_collate
from torch.utils.data._utils import fetch, worker

from lightning_guard.compat.frames import locals_of

_ATTRIBUTE = "lightning_guard_failure"


class FailedFetch(NamedTuple):
    """What the frames of an exception in a dataset or in collation show.

    Attributes:
        message: The exception's type and first line, which a worker's wrapping hides.
        row: What the dataset's `__getitem__` was asked for, if that raised and it is certain.
        forms: The shapes or types of each sample's parts, if torch's own collation raised.
    """

    message: str | None = None
    is_in_collation: bool = False
    row: int | None = None
    forms: Sequence[str] = ()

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
            vars(wrapper)[_ATTRIBUTE] = failed_fetch(cast(BaseException, sys.exc_info()[1]))
        return wrapper

    vars(worker)["ExceptionWrapper"] = described


def dump_stacks_on(signal: int | None, path: str | None) -> None:
    """In a worker, append the stacks of all threads to a file whenever a signal comes."""
    if signal is not None and path is not None:
        faulthandler.register(signal, os.open(path, os.O_WRONLY | os.O_APPEND), chain=True)


def failed_fetch(error: BaseException) -> FailedFetch | None:
    """Return `None` unless the exception came from fetching a batch, here or in a worker."""
    steps = list(walk_tb(error.__traceback__))
    if steps and (last := steps[-1][0]).f_code.co_name == "reraise":
        return getattr(last.f_locals.get("self"), _ATTRIBUTE, None)
    steps = list(dropwhile(lambda step: step[0].f_globals is not vars(fetch), steps))
    if not steps:
        return None
    (fetcher, line), frames = steps[0], [frame for frame, _ in steps]
    message = f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]
    if "collate_fn" in linecache.getline(fetcher.f_code.co_filename, line):
        samples = fetcher.f_locals.get("data")
        # A function of the user's may reorder the samples, and may be meant for unlike ones.
        is_plain = fetcher.f_locals["self"].collate_fn is default_collate and isinstance(
            samples, list
        )
        return FailedFetch(message, True, None, list(map(_form, samples or ())) if is_plain else ())
    for frame in frames:
        code, is_torchs = frame.f_code, frame.f_globals["__name__"].startswith("torch.")
        if code.co_name == "__getitem__" and code.co_argcount > 1:
            index: Any = frame.f_locals.get(name := code.co_varnames[1])
            is_kept = is_torchs or not _assigns(code, name)
            return FailedFetch(
                message, row=int(index) if is_kept and hasattr(index, "__index__") else None
            )
        if not is_torchs:  # from here on an index may be another dataset's
            break
    return FailedFetch(message)


def _assigns(code: CodeType, name: str) -> bool:
    stores = (each.argval for each in dis.get_instructions(code) if "STORE_" in each.opname)
    return any(name in (target if isinstance(target, tuple) else [target]) for target in stores)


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
