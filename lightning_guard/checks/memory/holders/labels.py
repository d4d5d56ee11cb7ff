"""What a census calls a module."""

from pathlib import Path
from typing import Any

PROFILER = "torch.profiler"
"""The path of what a recording profiler keeps, which no census can reach."""


def module_label(namespace: dict[str, Any]) -> str:
    """Return a module's name, or its file's for a script."""
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    return Path(str(file)).stem if file and not name[:1].isalpha() else name
