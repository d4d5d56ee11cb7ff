"""Lightning ships twice, as `lightning.pytorch` and `pytorch_lightning`, with separate classes."""

from functools import cache
from importlib.util import find_spec

from lightning_guard.hosts.imports import import_undisturbed

NAMESPACES = tuple(name for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name))


@cache
def lightning_classes(path: str) -> tuple[type, ...]:
    """Return every copy of a Lightning class, such as `"callbacks.ModelCheckpoint"`."""
    module, _, name = f".{path}".rpartition(".")
    return tuple(getattr(import_undisturbed(namespace + module), name) for namespace in NAMESPACES)
