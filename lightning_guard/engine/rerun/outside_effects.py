"""Stop a rerun before it writes a file, starts a process or opens a socket."""

import operator
import os
import signal
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any

from lightning_guard.compat.patching import replaced
from lightning_guard.engine.ops.code_owner import code_owner, is_compiler
from lightning_guard.engine.refusals import current, refuse

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_TRUNC
_CALLS_C = "calls a C library through ctypes"
_EFFECTS = {
    "writes to {}": "open",
    "makes the folder {}": "os.mkdir",
    "changes {}": "os.remove os.rename os.rmdir os.truncate os.link os.symlink os.chmod os.chown "
    "os.utime os.chdir os.putenv os.unsetenv",
    "opens the database {}": "sqlite3.connect",
    "starts a process": "subprocess.Popen os.system os.exec os.fork os.forkpty os.posix_spawn "
    "os.spawn os.startfile",
    "signals a process": "os.kill os.killpg",
    "starts a thread": "_thread.start_new_thread _thread.start_joinable_thread",
    "uses the network": "socket.__new__ socket.bind socket.connect socket.getaddrinfo "
    "socket.gethostbyname socket.sendmsg socket.sendto syslog.syslog",
    _CALLS_C: "ctypes.dlsym",
    "waits for the user": "builtins.input builtins.breakpoint pdb.Pdb",
}
_EVENTS = {event: effect for effect, events in _EFFECTS.items() for event in events.split()}
_CHANGES_NOTHING: dict[str, Callable[..., bool]] = {
    "open": lambda path, mode, flags: not flags & WRITING or path == os.devnull,
    "os.mkdir": lambda path, *others: os.path.isdir(path),
    "os.putenv": lambda key, value: os.environ.get(os.fsdecode(key)) == os.fsdecode(value),
    "os.kill": lambda process, number: process == os.getpid(),
}
UNAUDITED_BUILTINS = {
    os.write: "writes to a file descriptor",
    os.read: "reads from a file descriptor",
    **{
        getattr(signal, name): "sets a timer"
        for name in ("alarm", "setitimer")
        if hasattr(signal, name)
    },
}
"""Effects that raise no audit event. `multiprocessing`'s pipes come down to these."""
UNAUDITED_FUNCTIONS = {
    ("torch.serialization", "_open_zipfile_writer_file"): "writes a file with torch.save",
    ("torch.library", "Library"): "registers an operator",
    ("multiprocessing.process", "BaseProcess"): "starts a process",
}
"""Constructors with such effects, by their module and class."""


@contextmanager
def effects_refused() -> Iterator[None]:
    """End a rerun on this thread at its first effect outside the process."""
    hook = _audit_hook()
    with replaced(os, "write", partial(_write, os.write)):
        hook.__setstate__((_audit, (), None, None))
        try:
            yield
        finally:
            hook.__setstate__((operator.is_, (), None, None))


def refuse_effect(effect: str, frame: FrameType | None) -> None:
    """End the rerun, unless a compiler is filling its cache."""
    if not is_in_compiler(frame):
        refuse(f"the step {effect}, which a rerun would repeat")


def is_in_compiler(frame: FrameType | None) -> bool:
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if is_compiler(module):
            return True
        frame = None if code_owner(module) == "user" else frame.f_back
    return False


def is_in_scratch(*arguments: Any) -> bool:
    """Say whether the paths among some arguments all lie in the rerun's scratch folder."""
    first, *others = arguments or [None]
    paths = [first, *(each for each in others if os.sep in str(each))]
    return bool(current.scratch) and all(str(p).startswith(str(current.scratch)) for p in paths)


@cache
def _audit_hook() -> Any:
    """Install the hook, which Python cannot remove.

    While idle it wraps a builtin, so it runs no Python code for `torch.compile` to pick up.
    """
    sys.addaudithook(hook := partial(operator.is_))
    return hook


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and current.is_running:
        is_harmless = _CHANGES_NOTHING.get(event)
        if current.scratch and (_EVENTS[event] == _CALLS_C or is_in_scratch(*arguments[:2])):
            return
        if not (is_harmless and is_harmless(*arguments)):
            refuse_effect(_EVENTS[event].format(*arguments), sys._getframe(1))


def _write(write: Callable[[int, Any], int], descriptor: int, content: Any) -> int:
    """Let `os.write` through to a file without a name, which nothing outside can open."""
    if current.is_running:
        status = os.fstat(descriptor)
        if current.scratch and status.st_nlink and not is_in_compiler(sys._getframe(1)):
            return len(content)
        if status.st_nlink or not stat.S_ISREG(status.st_mode):
            refuse_effect("writes to a file descriptor", sys._getframe(1))
    return write(descriptor, content)
