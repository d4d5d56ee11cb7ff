"""A batch as leaves and structure, which `torch.load(weights_only=True)` can open."""

import os
from collections import namedtuple
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_guard.compat.tensors import copy_on
from lightning_guard.engine.batches.geometric import is_graph
from lightning_guard.engine.batches.tree import members

_PLAIN = (str, bytes, bool, int, float, type(None))
_DEEPEST = 32


class Fields(dict[Any, Any]):
    """Stands in for a custom mapping or object: its members are both items and attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def encode(node: Any, depth: int = 0) -> Any:
    """Reduce a value to tensors, builtins and tagged dicts.

    >>> decode(encode({"id": np.int64(3), "span": (0, "end")}))
    {'id': 3, 'span': (0, 'end')}
    """
    if isinstance(node, Tensor):
        # A copy, because saving a view would save the whole dataset behind it.
        return copy_on(node, "cpu").requires_grad_(node.requires_grad)
    if type(node) in _PLAIN:
        return node
    if isinstance(node, (np.generic, Enum)):
        return encode(node.item() if isinstance(node, np.generic) else node.value, depth)
    if isinstance(node, np.ndarray):
        if node.dtype.kind in "biufc":
            return {"kind": "array", "tensor": torch.from_numpy(node.copy())}
        return encode(node.tolist(), depth)
    children = members(node) if depth < _DEEPEST else None
    if children is None:
        return os.fspath(node) if isinstance(node, os.PathLike) else f"<{type(node).__name__}>"
    values = [encode(child, depth + 1) for _, child in children]
    entry = {"type": f"{type(node).__module__}.{type(node).__qualname__}", "values": values}
    if isinstance(node, Mapping) or is_graph(node):
        names = (node.to_dict() if is_graph(node) else node).keys()  # a TensorDict iterates by rows
        keys = [encode(key, depth + 1) for key in names]
        return entry | {"kind": "dict" if type(node) is dict else "fields", "keys": keys}
    if isinstance(node, (list, tuple)) and not hasattr(node, "_fields"):
        return entry | {"kind": "list" if isinstance(node, list) else "tuple"}
    keys = [suffix.removeprefix(".") for suffix, _ in children]
    return entry | {"kind": "namedtuple" if isinstance(node, tuple) else "fields", "keys": keys}


def decode(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    kind = entry["kind"]
    if kind == "array":
        return entry["tensor"].numpy()
    values = [decode(value) for value in entry["values"]]
    if kind in ("list", "tuple"):
        return values if kind == "list" else tuple(values)
    keys = [decode(key) for key in entry["keys"]]
    if entry["type"] == f"{PackedSequence.__module__}.PackedSequence":
        return PackedSequence(*values)
    if kind == "namedtuple":
        return namedtuple("Batch", keys, rename=True)(*values)
    return (dict if kind == "dict" else Fields)(zip(keys, values, strict=True))


def custom_types(entry: Any) -> set[str]:
    """Return the names of the classes that `Fields` stands in for."""
    if not isinstance(entry, dict):
        return set()
    own = {entry["type"]} if entry["kind"] == "fields" else set()
    return own.union(*map(custom_types, entry.get("values", ())))
