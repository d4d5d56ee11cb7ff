"""What Lightning calls for every Trainer and Fabric, wherever this package is installed.

An error here would break them all, so nothing more is imported unless the variable is set.
"""

import os
from typing import Any

from lightning_guard.hosts.imports import import_undisturbed

VARIABLE = "LIGHTNING_GUARD"
_OFF = ("", "0", "false", "no", "off")


def for_trainer() -> list[Any]:
    return _variable().trainer_callbacks(value) if (value := setting()) else []


def for_fabric() -> list[Any]:
    if setting():
        _variable().say_that_fabric_is_unguarded()
    return []


def setting() -> str | None:
    """Return the variable's value, unless it means "off"."""
    value = os.environ.get(VARIABLE, "").strip()
    return None if value.lower() in _OFF else value


def _variable() -> Any:
    return import_undisturbed("lightning_guard.cli.variable")
