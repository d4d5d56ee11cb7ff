"""Find the containers that modules and classes keep, though no code that we have seen names them.

That is where a library keeps what it has made until it is closed, as pyplot does with figures.
"""

import sys
import types
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from lightning_guard.checks.memory.holders import containers
from lightning_guard.checks.memory.holders.diff import module_label
from lightning_guard.engine.ops.code_owner import code_owner

_MUTABLE = (dict, list, set, deque)


def registries() -> dict[str, Any]:
    """Return by path those of the user's and of libraries' modules that are not empty."""
    found: dict[int, tuple[str, Any]] = {}
    for home, module in list(sys.modules.items()):
        if type(module) is not types.ModuleType or code_owner(home) not in ("user", "library"):
            continue
        namespace = vars(module)
        with suppress(Exception):  # an exotic object costs the rest of its module
            for name, *inside in _places(home, len(namespace)):
                value = namespace.get(name)
                value = _members(value, namespace).get(*inside) if inside else value
                if issubclass(type(value), _MUTABLE) and containers.length(value):
                    path = ".".join([module_label(namespace), name, *inside])
                    found.setdefault(id(value), (path, value))
    return dict(found.values())


def registry_lengths() -> dict[str, int]:
    return {path: containers.length(value) for path, value in registries().items()}


@cache
def _places(home: str, size: int) -> tuple[tuple[str, ...], ...]:
    """Return the names under which a module has a container, or may come to have one.

    Going through all modules takes a tenth of a second, so a module is gone through again only
    when its `size` has changed.
    """
    namespace = vars(sys.modules[home])
    places: list[tuple[str, ...]] = []
    with suppress(Exception):
        for name, value in list(namespace.items()):
            if value is None or issubclass(type(value), _MUTABLE):
                places += [] if name.startswith("__") else [(name,)]
            else:
                members = list(_members(value, namespace).items())
                places += [(name, key) for key, x in members if issubclass(type(x), _MUTABLE)]
    return tuple(places)


def _members(value: Any, namespace: dict[str, Any]) -> Mapping[str, Any]:
    """Return the attributes of a class or a singleton that belongs to a module."""
    home, kind = namespace.get("__name__"), type(value)
    if issubclass(kind, type):
        members: Mapping[str, Any] = type.__getattribute__(value, "__dict__")
        return members if members.get("__module__") == home else {}
    return containers.attributes(value) if kind.__module__ == home else {}
