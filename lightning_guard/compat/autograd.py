"""Private torch names for hooks on tensors, and for autograd's graph."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from lightning_guard.compat.patching import Method, wrapped
from lightning_guard.compat.private import private

SAVED_TENSORS_ARE_VISIBLE = hasattr(getattr(torch._C._autograd, "SavedTensor", None), "data")
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def hook_registries(tensor: Tensor) -> list[dict[int, Any] | None]:
    return [getattr(tensor, name, None) for name in _HOOKS]


def tensor_hooks(tensor: Tensor) -> Iterator[tuple[str, Any]]:
    return ((name, hooks) for name in _HOOKS if (hooks := getattr(tensor, name, None)))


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


def backward_under(mode: AbstractContextManager[Any]) -> AbstractContextManager[None]:
    """Enter a function mode again for this thread's engine: `backward` has left it by then."""
    thread = get_ident()

    def run_under_mode(run: Method, *args: Any, **kwargs: Any) -> Any:
        with mode if get_ident() == thread else nullcontext():
            return run(*args, **kwargs)

    return wrapped(torch.autograd, "_engine_run_backward", run_under_mode)


@private
def newest_node_number() -> int:
    """Return the sequence number of the autograd node that this thread made last."""
    return torch._C._autograd._get_sequence_nr() - 1


@private
def running_node_number() -> int | None:
    """Return the sequence number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def saved_by(node: Any) -> Iterator[Any]:
    """Yield what an autograd node saved. Unpacking it would rerun checkpointed code."""
    kind: Any = type(node)
    for name in _saved_names(kind):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # backward has freed it
            continue
        for each in saved if isinstance(saved, tuple) else (saved,):
            yield getattr(each, "data", None)


@cache
def _saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def node_number(node: Any) -> int | None:
    """Return a node's place in the order of creation."""
    return node._sequence_nr() if hasattr(node, "_sequence_nr") else None


def last_divisor(loss: Tensor) -> float:
    """Return what the last ops have divided a loss by, if it was a plain number, or else 1."""
    node: Any = loss.grad_fn
    divisor = 1.0
    while node is not None and node.name().startswith(("Div", "Mul")):
        (node_below, _), *others = node.next_functions
        if any(other for other, _ in others):
            break
        # A loss scale is a tensor on the device, and a Python number arrives as float64 or int64.
        number = node._saved_other
        is_plain = not isinstance(number, Tensor) or (number.is_cpu and number.itemsize == 8)
        if is_plain and (value := float(number)):
            divisor *= value if node.name().startswith("Div") else 1 / value
        node = node_below
    return round(divisor, 6)


@private
def is_in_custom_function() -> bool:
    """Tell the forward pass of an `autograd.Function` from the user's own `no_grad`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def around_backward(
    before: Callable[[Tensor], None], after: Callable[[], None]
) -> AbstractContextManager[None]:
    """Call two functions around each of this thread's passes that add to `.grad`.

    The first gets the tensor that the pass starts from.
    """
    thread, is_running = get_ident(), False

    def run_between(run: Method, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_running
        if is_running or get_ident() != thread or not kwargs.get("accumulate_grad"):
            return run(*args, **kwargs)
        before(args[0][0])
        is_running = True  # a reentrant checkpoint makes passes of its own
        try:
            result = run(*args, **kwargs)
        finally:
            is_running = False
        after()
        return result

    # A compiled step that calls `backward` would have the compiler trace this, and warn.
    skipped = torch.compiler.disable(run_between, recursive=False)
    return wrapped(torch.autograd, "_engine_run_backward", skipped)
