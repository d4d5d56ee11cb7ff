"""Walk and rebuild a batch of any form. torch's pytree treats most custom forms as one leaf."""

import copy
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_guard.engine.batches.geometric import is_graph

_DEEPEST = 12
_ATOMS = (Tensor, str, bytes, int, float, type(None), np.ndarray, Enum, Dataset, torch.Size)


def members(node: Any) -> list[tuple[str, Any]] | None:
    """Return a container's items, each with the text that reaches it, or `None` for a leaf."""
    if isinstance(node, _ATOMS):
        return None
    if isinstance(node, Mapping):
        return [(f"[{_spell(key)}]", value) for key, value in node.items()]
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return [(f".{name}", getattr(node, name)) for name in node._fields]
    if isinstance(node, (list, tuple)):
        return [(f"[{index}]", value) for index, value in enumerate(node)]
    if is_graph(node):
        return members(node.to_dict())
    attributes = _attributes(node)
    return None if attributes is None else [(f".{k}", v) for k, v in attributes.items()]


def leaves(
    node: Any, place: str = "batch", depth: int = 0, is_leaf: Callable[[Any], bool] | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield every leaf with its place. `is_leaf` picks containers that count as leaves too.

    >>> list(leaves({"depth": (1, 2)}))
    [('batch["depth"][0]', 1), ('batch["depth"][1]', 2)]
    """
    children = None if depth >= _DEEPEST or (is_leaf and is_leaf(node)) else members(node)
    if children is None:
        yield place, node
    else:
        for suffix, child in children:
            yield from leaves(child, place + suffix, depth + 1, is_leaf)


def tensor_leaves(node: Any, place: str = "batch") -> dict[str, Tensor]:
    return {where: leaf for where, leaf in leaves(node, place) if isinstance(leaf, Tensor)}


def rebuild(node: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """Copy a batch's containers, keeping their types.

    `change` sees every node, outermost first. What it returns replaces the node, unless that is
    the node itself, which is then entered.
    """
    changed = change(node)
    if changed is not node or depth == _DEEPEST:
        return changed
    if type(node) in (list, tuple):  # the usual batch, on every step
        return type(node)([rebuild(item, change, depth + 1) for item in node])
    if isinstance(node, _ATOMS):
        return node
    if isinstance(node, (list, tuple)):
        items = [rebuild(item, change, depth + 1) for item in node]
        if isinstance(node, tuple):
            # A tuple that is written in C, as torch's return types are, must make itself.
            try:
                return tuple.__new__(type(node), items)
            except TypeError:
                return type(node)(items)
        twin = copy.copy(node)
        twin[:] = items
        return twin
    if isinstance(node, dict):
        mapping = copy.copy(node)
        for key, value in node.items():
            mapping[key] = rebuild(value, change, depth + 1)
        return mapping
    if is_graph(node):  # its stores point back at it, which only its own copy puts right
        graph = copy.copy(node)
        for store in graph.stores:
            for key, value in list(store.items()):
                store[key] = rebuild(value, change, depth + 1)
        return graph
    # Other mappings keep their items in an attribute, which a shallow copy would share.
    attributes = _attributes(node)
    if attributes is not None:
        instance = copy.copy(node)
        for name, value in attributes.items():
            object.__setattr__(instance, name, rebuild(value, change, depth + 1))
        return instance
    if isinstance(node, Mapping):
        return {key: rebuild(value, change, depth + 1) for key, value in node.items()}
    return node


def clone_batch(batch: Any) -> Any:
    """Return a copy that a step may overwrite."""
    return rebuild(batch, once_each(clone_leaf))


def with_members(batch: Any, changes: Mapping[str, Tensor]) -> Any:
    """Return a batch with other tensors in some places."""
    members = tensor_leaves(batch)
    new = {id(members[place]): member for place, member in changes.items()}
    return rebuild(batch, lambda node: new.get(id(node), node))


def to_device(batch: Any, device: torch.device) -> Any:
    return rebuild(batch, once_each(lambda x: x.to(device) if isinstance(x, Tensor) else x))


def once_each(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Make `change` give one result for a leaf that a batch holds twice, as in `(x, x)`."""
    results: dict[int, Any] = {}

    def remembered(node: Any) -> Any:
        if not isinstance(node, (Tensor, np.ndarray)):
            return node
        if id(node) not in results:
            results[id(node)] = change(node)
        return results[id(node)]

    return remembered


def clone_leaf(node: Any) -> Any:
    if isinstance(node, Tensor):
        return node.detach().clone().requires_grad_() if node.requires_grad else node.clone()
    return node.copy() if isinstance(node, np.ndarray) else node


def _attributes(node: Any) -> dict[str, Any] | None:
    """Return the fields of a dataclass, or of another object that carries data."""
    if isinstance(node, type):
        return None
    if dataclasses.is_dataclass(node):
        names = (field.name for field in dataclasses.fields(node))
        fields = {name: getattr(node, name) for name in names if hasattr(node, name)}
        return fields | getattr(node, "__dict__", {})
    attributes = getattr(node, "__dict__", None)
    if not attributes or hasattr(node, "forward") or isinstance(node, Iterator):
        return None
    # Lightning moves an object to the device if it has `to`.
    is_data = isinstance(node, Mapping) or hasattr(node, "to")
    if is_data or any(isinstance(value, Tensor) for value in attributes.values()):
        return dict(attributes)
    return None


def _spell(key: object) -> str:
    return json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key)
