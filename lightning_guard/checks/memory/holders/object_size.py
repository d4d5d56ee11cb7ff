"""What a single object costs: its bytes, its storage, its autograd graph, its descriptor."""

import io
import mmap
import socket
from collections import Counter, deque
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_guard.checks.memory.holders import containers
from lightning_guard.checks.memory.holders.diff import Measure
from lightning_guard.compat.autograd import node_number, saved_by
from lightning_guard.compat.tensors import storage_users, stored_indices, stored_values

TENSOR_BYTES = 400
NODE_BYTES = 600
"""Typical sizes of the C++ objects behind a tensor and a node of a graph."""


class ObjectSizer:
    """Weighs the objects of one census, counting each storage and each graph node once.

    Args:
        nodes: The most graph nodes to follow.
    """

    def __init__(self, nodes: int) -> None:
        self._most_nodes = nodes
        self._nodes: dict[int, object] = {}  # the values keep their ids from being reused
        self._storages: set[tuple[str, int]] = set()

    def weigh(self, value: Any, into: Counter[Measure], weight: float) -> None:
        """Add an object, which stands for `weight` like it, but not what it refers to."""
        kind = type(value)
        size = TENSOR_BYTES if issubclass(kind, Tensor) else containers.shallow_size(value)
        owns_data = issubclass(kind, np.ndarray) and value.flags.owndata
        if owns_data and not self._is_new("cpu", value.__array_interface__["data"][0]):
            size -= value.nbytes
        into["bytes"] += round(weight * size)
        into["pages"] += round(weight * min(size, mmap.PAGESIZE))
        if kind in containers.ATOMS or kind in containers.CONTAINERS:
            return
        if issubclass(kind, Tensor):
            with suppress(RuntimeError):  # a wrapper subclass, whose attributes have the data
                self._weigh_storages(value, into, weight)
            if value.grad_fn is not None:
                self._weigh_graph(value.grad_fn, into, weight)
        elif issubclass(kind, BaseProcess):
            into["workers"] += round(weight * value.is_alive())
        elif issubclass(kind, (io.FileIO, mmap.mmap, Connection)):
            into["files"] += round(weight * (not value.closed))
        elif issubclass(kind, socket.socket):
            into["files"] += round(weight * (value.fileno() >= 0))
        elif containers.is_opaque(value):
            into["opaque"] += round(weight)

    def _weigh_storages(self, tensor: Tensor, into: Counter[Measure], weight: float) -> int:
        total = 0
        indices = [stored_indices(tensor)] if tensor.is_sparse else []
        for part in (stored_values(tensor), *indices):
            storage, place = part.untyped_storage(), part.device.type
            if place != "meta" and self._is_new(place, storage.data_ptr()):
                # The items that a sample stands for may be views of this very storage.
                copies = max(weight / storage_users(part), 1) if weight > 1 else 1
                size = round(copies * storage.nbytes())
                into["bytes" if place == "cpu" else "device"] += size
                into["files"] += round(copies * (place == "cpu" and storage.is_shared()))
                total += size
        return total

    def _weigh_graph(self, root: Any, into: Counter[Measure], weight: float) -> None:
        nodes, count, saved = deque([root]), 0, 0
        oldest = newest = node_number(root)
        while nodes and (len(self._nodes) < self._most_nodes or not count):
            node = nodes.popleft()
            # All graphs share the nodes of their leaves.
            if node is None or id(node) in self._nodes or hasattr(node, "variable"):
                continue
            self._nodes[id(node)] = node
            count += 1
            if (number := node_number(node)) is not None:
                oldest = min(oldest or number, number)
            nodes.extend(child for child, _ in node.next_functions)
            for kept in (*saved_by(node), *getattr(node, "__dict__", {}).values()):
                if issubclass(type(kept), Tensor) and not issubclass(type(kept), nn.Parameter):
                    saved += self._weigh_storages(kept, into, weight)
        size = round(weight * count * NODE_BYTES)
        if nodes and count > self._most_nodes / 2 and newest and oldest and newest > oldest:
            # A chain such as `total += loss`, too long to follow: it goes on as it began.
            size += round((size + saved) * oldest / (newest - oldest))
        into["bytes"] += size
        into["graph"] += size + saved

    def _is_new(self, place: str, address: int) -> bool:
        known = (place, address) in self._storages
        self._storages.add((place, address))
        return not known
