"""Let a step that has gone NaN run to its end, without changing any file of the user's.

What it writes goes to a scratch folder. An effect that cannot be diverted ends the rerun.
"""

import builtins
import dis
import io
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from lightning_guard.compat.patching import Method, replaced
from lightning_guard.engine.ops.code_owner import code_owner
from lightning_guard.engine.refusals import current
from lightning_guard.engine.rerun.outside_effects import WRITING, is_in_compiler, is_in_scratch

_CHANGING_FILES = ("mkdir", "remove", "unlink", "rmdir", "rename", "replace", "link", "symlink")


@contextmanager
def effects_dropped() -> Iterator[None]:
    with ExitStack() as stack:
        current.scratch = stack.enter_context(tempfile.TemporaryDirectory("lightning_guard"))
        stack.callback(setattr, current, "scratch", None)
        for owner in (builtins, io):
            stack.enter_context(replaced(owner, "open", partial(_open, owner.open)))
        stack.enter_context(replaced(os, "open", partial(_open, os.open)))
        for name in (*_CHANGING_FILES, "chmod", "utime"):
            stack.enter_context(replaced(os, name, partial(_change_file, getattr(os, name))))
        yield


def is_path(value: object) -> bool:
    """Say whether an argument names a folder, or a file with a suffix in a folder that exists."""
    if isinstance(value, os.PathLike):
        return True
    if not isinstance(value, str) or not value:
        return False
    suffix = os.path.splitext(value)[1][1:]
    has_suffix = suffix.isalnum() and not suffix.isdigit()  # "2.0" is a version
    return os.path.isdir(value) or (has_suffix and os.path.isdir(os.path.dirname(value) or "."))


def in_scratch(path: Any) -> Any:
    """Return the place that stands for a path."""
    if is_in_scratch(path):
        return path
    place = os.path.join(str(current.scratch), os.path.basename(os.fsdecode(path)))
    return Path(place) if isinstance(path, Path) else place


def divert_arguments(frame: FrameType) -> None:
    """Divert the paths that the user's code hands to a library, just as its function starts.

    The library may write from native code. A call whose result is used only reads, as a rule.
    """
    caller = frame.f_back
    if caller and code_owner(caller.f_globals.get("__name__")) == "user" and drops_result(caller):
        variables = frame.f_locals
        for name in [name for name, value in variables.items() if is_path(value)]:
            variables[name] = in_scratch(variables[name])


def drops_result(frame: FrameType) -> bool:
    """Say whether the call that a frame is making stands alone, and so is made for its effect."""
    later = (each for each in _instructions(frame.f_code) if each[0] > frame.f_lasti)
    return next((name for _, name in later if name != "CALL"), "") == "POP_TOP"


@lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[tuple[int, str]]:
    return [(each.offset, each.opname) for each in dis.get_instructions(code)]


def _is_diverted() -> bool:
    return current.is_running and bool(current.scratch) and not is_in_compiler(sys._getframe(1))


def _open(real: Method, file: Any, *args: Any, **kwargs: Any) -> Any:
    mode = args[0] if args else kwargs.get("flags", kwargs.get("mode", "r"))
    writes = mode & WRITING if isinstance(mode, int) else not set(mode).isdisjoint("wax+")
    if writes and _is_diverted() and not isinstance(file, int) and file != os.devnull:
        file = in_scratch(file)
    return real(file, *args, **kwargs)


def _change_file(real: Method, *args: Any, **kwargs: Any) -> Any:
    return None if _is_diverted() and not is_in_scratch(*args[:2]) else real(*args, **kwargs)
