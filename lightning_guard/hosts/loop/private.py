"""Private names of DDP and of Fabric, which ships as `lightning.fabric` and `lightning_fabric`."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_guard.compat.patching import replaced
from lightning_guard.compat.private import private

_NAMESPACES = ("lightning.fabric", "lightning_fabric")
_WRAPPERS = {
    "_FabricModule": "_original_module",
    "_FabricOptimizer": "_optimizer",
    "_FabricDataLoader": "_dataloader",
}


@private
def fabric_classes(module: str, name: str) -> tuple[type[Any], ...]:
    """Return the copies of a class that have been imported. No other can have an instance."""
    return tuple(getattr(each, name) for each in _copies_of(module))


@private
def without_fabric(value: Any) -> Any:
    """Return the module, optimizer or loader that Fabric has wrapped, or else the value."""
    for wrapper, attribute in _WRAPPERS.items():
        if isinstance(value, fabric_classes("wrappers", wrapper)):
            return getattr(value, attribute)
    return value


@private
def strategy_of(model: Any) -> Any:
    """Return the strategy of the Fabric that has set up a model, if one has."""
    is_wrapped = isinstance(model, fabric_classes("wrappers", "_FabricModule"))
    return model._strategy if is_wrapped else None


def is_in_join(wrapper: Any) -> bool:
    """Say whether a DDP wrapper is inside `join`, where an idle rank answers only DDP."""
    return wrapper._join_config.enable


@contextmanager
def as_fabrics_backward() -> Iterator[None]:
    """Allow `loss.backward()` where Fabric insists on its own, which would apply the loss scale."""
    with ExitStack() as stack:
        for module in _copies_of("wrappers"):
            stack.enter_context(replaced(module, "_in_fabric_backward", True))
        yield


LOGGERS = "_loggers"
"""The attribute behind `Fabric.loggers`."""


def _copies_of(module: str) -> list[Any]:
    names = (f"{namespace}.{module}" for namespace in _NAMESPACES)
    return [sys.modules[name] for name in names if name in sys.modules]
