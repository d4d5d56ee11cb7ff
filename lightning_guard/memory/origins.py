"""Whose code an object is, which decides whether and when a census enters it."""

import sys
import types
from functools import lru_cache
from inspect import CO_OPTIMIZED
from pathlib import Path
from typing import Any, Literal

Origin = Literal["user", "library", "framework", "ours"]

_FRAMEWORKS = frozenset(
    {
        *sys.stdlib_module_names,
        *("torch", "torchmetrics", "numpy"),
        *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"),
    }
)


@lru_cache(maxsize=1024)
def origin_of(module: object) -> Origin:
    """Classify a module by its name.

    >>> origin_of("torch.nn"), origin_of("psutil"), origin_of("__main__")
    ('framework', 'library', 'user')
    """
    package = str(module).partition(".")[0]
    if package == "lightning_guard":
        return "ours"
    if package in _FRAMEWORKS:
        return "framework"
    file = str(getattr(sys.modules.get(package), "__file__", None))
    installed = "site-packages" in file or "dist-packages" in file
    return "library" if installed and package != "__main__" else "user"


def module_label(namespace: dict[str, Any]) -> str:
    """Return a module's name, or its file's for a script."""
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    return Path(str(file)).stem if file and not name[:1].isalpha() else name


def names_in(code: types.CodeType) -> list[str]:
    """Return the globals and attributes that a function or its inner functions mention."""
    inner = (each for each in code.co_consts if type(each) is types.CodeType)
    return [*code.co_names, *(name for each in inner for name in names_in(each))]


def locals_of(frame: types.FrameType) -> dict[str, Any]:
    """Copy a frame's variables without prolonging their lives."""
    variables = frame.f_locals
    copy = dict(variables)
    # Before Python 3.13 the frame keeps this snapshot, and with it values that it later drops.
    # Three references (frame, variable, argument) mean that nobody else has asked for it.
    is_snapshot = sys.version_info < (3, 13) and frame.f_code.co_flags & CO_OPTIMIZED
    if is_snapshot and sys.getrefcount(variables) == 3:
        variables.clear()
    return copy
