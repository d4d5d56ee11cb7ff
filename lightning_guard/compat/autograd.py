"""The hooks that users put on parameters."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor


def hook_registries(tensor: Tensor) -> list[dict[int, Any] | None]:
    return [getattr(tensor, n, None) for n in ("_backward_hooks", "_post_accumulate_grad_hooks")]


def copy_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """Give `target` the hooks that `source.register_hook` received."""
    for hook in (getattr(source, "_backward_hooks", None) or {}).values():
        target.register_hook(hook)


def without_gradient_hooks(parameters: Iterable[Tensor]) -> AbstractContextManager[None]:
    """Suspend what `register_hook` received, such as a clamp of the finished gradient."""
    return _suspended(parameters, "_backward_hooks")


def without_accumulation_hooks(parameters: Iterable[Tensor]) -> AbstractContextManager[None]:
    """Suspend post-accumulate hooks, which step optimizers during backward."""
    return _suspended(parameters, "_post_accumulate_grad_hooks")


@contextmanager
def _suspended(parameters: Iterable[Tensor], registry: str) -> Iterator[None]:
    registries = (getattr(parameter, registry, None) for parameter in parameters)
    saved = [(hooks, hooks.copy()) for hooks in registries if hooks]
    for hooks, _ in saved:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, content in saved:
            hooks.update(content)
