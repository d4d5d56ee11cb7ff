"""Private names that have no better home, and what happens when any is gone."""

from collections.abc import Callable
from functools import wraps
from pkgutil import resolve_name
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


# Without one of these, a feature does less and raises nothing. Any other raises `Unsupported`.
_RELIED_ON = {
    "torch._C:_storage_Use_Count": "memory that tensors share is counted twice",
    "torch._C:DisableTorchFunction": "a census runs the code of tensor subclasses",
    "torch:Tensor._backward_hooks": "hooks on parameters are not set aside in a rerun",
    "torch:Tensor._post_accumulate_grad_hooks": "an optimizer in backward steps in a rerun",
    "torch.autograd:_engine_run_backward": "no fix is tried, and backward's lines may be wrong",
    "torch._ops:OpOverload.decompose": "a NaN in evaluation gets a coarser op",
    "torch._dynamo.utils:counters": "a fault of compiled code is not told apart",
    "torch.utils.data:DataLoader._get_iterator": "findings name no dataset rows",
    "torch.utils.data._utils.worker:_worker_loop": "a worker's iterator is not searched",
}


class Unsupported(RuntimeError):
    """This version of torch or Lightning lacks a private name that we use."""


def private(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a function that uses private names, and explain it when one has disappeared."""

    @wraps(function)
    def explained(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (AttributeError, ImportError) as error:
            raise Unsupported(
                f"this version of torch or Lightning lacks a private name that we need ({error})"
            ) from error

    return explained


def missing_names() -> dict[str, str]:
    """Return the private names of torch that are gone, each with what that costs."""
    missing = {}
    for name, loss in _RELIED_ON.items():
        try:
            resolve_name(name)
        except (AttributeError, ImportError):
            missing[name.replace(":", ".")] = loss
    return missing


@private
def own_store(prefix: str) -> Any:
    """Return the default process group's key-value store, with a prefix on every key."""
    c10d: Any = torch.distributed.distributed_c10d
    return c10d.PrefixStore(prefix, c10d._get_default_store())


@private
def event_writer(writer: Any) -> Any:
    """Return what takes `Summary` protos for a `SummaryWriter`, which has no public method."""
    return writer._get_file_writer()
