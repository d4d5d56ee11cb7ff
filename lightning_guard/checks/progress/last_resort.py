"""Get the stacks into a file when native code holds the GIL, so that no Python thread can run."""

import faulthandler
import os
import threading
from contextlib import suppress
from functools import cache
from typing import IO

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_guard.engine.host import Host
from lightning_guard.findings import store

_STDERR = 2
_SECONDS_FOR_A_REPORT = 30

BUSY = threading.RLock()
"""The watchdog holds it while it works. A child that is forked meanwhile would inherit locks."""


class StackDump:
    """Keeps faulthandler's timer from running out. That needs no GIL to write the stacks.

    They go to `guard/stacks-rank0.txt` if the run has a folder of its own, and else to stderr.
    """

    is_armed = False

    def __init__(self, host: Host, seconds: float) -> None:
        self._host, self._seconds = host, seconds
        self._file: IO[bytes] | None = None

    def postpone(self) -> None:
        with suppress(Exception):  # a folder that cannot be written, or a closed stderr
            if self._file is None and self._host.has_loggers:
                name = f"guard/stacks-rank{self._host.rank}.txt"
                if isinstance(url_to_fs(self._host.outputs.log_dir)[0], LocalFileSystem):
                    self._file = open(store.prepare(self._host.outputs.log_dir, name)[1], "ab")  # noqa: SIM115
            faulthandler.dump_traceback_later(self._seconds, file=self._file or _STDERR)
            StackDump.is_armed = True

    @classmethod
    def cancel(cls) -> None:
        if cls.is_armed:
            cls.is_armed = False
            faulthandler.cancel_dump_traceback_later()

    def close(self) -> None:
        self.cancel()
        file, self._file = self._file, None
        if file is not None:
            with file, suppress(OSError):
                if not os.path.getsize(file.name):
                    os.remove(file.name)


def _before_fork() -> None:
    BUSY.acquire(timeout=_SECONDS_FOR_A_REPORT)
    StackDump.cancel()  # a child that sets an inherited timer again would deadlock


def _after_fork() -> None:
    with suppress(RuntimeError):  # it was not acquired in time
        BUSY.release()


@cache
def make_forks_safe() -> None:
    """Python cannot take these handlers back, so they are installed only once a run is watched."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
        )
