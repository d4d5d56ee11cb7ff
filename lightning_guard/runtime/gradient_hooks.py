"""The hooks that users put on parameters."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor


@contextmanager
def without_gradient_hooks(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Suspend what `register_hook` received, such as a clamp of the finished gradient."""
    registries = (getattr(parameter, "_backward_hooks", None) for parameter in parameters)
    saved = [(hooks, hooks.copy()) for hooks in registries if hooks]
    for hooks, _ in saved:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, content in saved:
            hooks.update(content)
