"""Private torch names that say what a tensor, a graph or a loader's iterator keeps alive.

DataLoader workers import this file, so it must not import Lightning.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

WORKER_LOOP = ("_worker_loop", "fetcher")
"""The function that a DataLoader worker runs, and its local that holds the dataset's iterator."""

SAVED_TENSORS_ARE_VISIBLE = hasattr(getattr(torch._C._autograd, "SavedTensor", None), "data")


def plain_tensors() -> AbstractContextManager[Any]:
    """Keep subclasses and function modes from seeing our questions to tensors."""
    return getattr(torch._C, "DisableTorchFunction", nullcontext)()


def storage_users(tensor: Tensor) -> int:
    """Return how many tensors share this one's storage, not counting the base of a view."""
    count = getattr(torch._C, "_storage_Use_Count", None)
    if count is None:
        return 1
    storage = tensor.untyped_storage()  # itself a user
    return max(count(storage._cdata) - 1 - tensor._is_view(), 1)


def tensor_hooks(tensor: Tensor) -> Iterator[tuple[str, Any]]:
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(tensor, name, None):
            yield name, hooks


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


def pinned_bytes() -> int | None:
    """Return the bytes that torch's allocator has page-locked, or `None` if it does not tell."""
    if not torch.cuda.is_initialized():
        return 0
    read = getattr(torch.cuda.memory, "host_memory_stats", None)
    statistics = read() if read else {}
    # The key for "taken from the driver" was renamed from `reserved` to `allocated`.
    return statistics.get("reserved_bytes.current", statistics.get("allocated_bytes.current"))
