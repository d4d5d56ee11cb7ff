"""Weigh everything that some objects keep alive, and give each large thing a path.

The walk is breadth-first, so an object counts once, under its shortest path. Globals and class
attributes are found through the code that names them. Large containers are sampled.
"""

import io
import mmap
import socket
import types
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from enum import IntEnum
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset

from lightning_guard.memory import contents
from lightning_guard.memory.contents import Contents, Edge
from lightning_guard.memory.holdings import Census, Holding
from lightning_guard.memory.origins import locals_of, module_label, names_in, origin_of
from lightning_guard.runtime import retention
from lightning_guard.runtime.torch_private import stored_indices, stored_values

TENSOR_BYTES = 400
NODE_BYTES = 600
SMALLEST_LISTED = 8192
_LONGEST_PATH = 300
_ATOMS = frozenset({str, bytes, int, float, complex, bool, type(None)})
_HUBS = frozenset({"Trainer", "Logger", "RootLogger"})
_KINDS = {"Tensor": "tensor", "ndarray": "array", "str": "string", contents.CACHE.__name__: "cache"}


class Tier(IntEnum):
    """The order of the search. Each tier has its own effort, so that none starves another."""

    DATA = 0
    USER_CODE = 1
    TRAINER = 2
    CALLERS = 3
    LIBRARY_CODE = 4


class Effort(NamedTuple):
    """How many objects each tier may touch, items a sample has, and graph nodes are followed."""

    objects: tuple[int, int, int, int, int]
    sample: int
    nodes: int


IN_MAIN = Effort((60_000, 10_000, 10_000, 5_000, 10_000), 128, 20_000)
IN_WORKER = Effort((1_000, 400, 0, 0, 200), 32, 500)
"""Each object touched in a forked worker may copy a page."""


class _Visit(NamedTuple):
    value: Any
    path: str | None
    owner: Holding | None
    weight: float = 1.0
    capacity: int | None = None


def take_census(roots: Iterable[tuple[str, Any, Tier]], effort: Effort = IN_MAIN) -> Census:
    """Return what is reachable from some named objects.

    >>> import torch
    >>> census = take_census([("kept", {"logits": [torch.zeros(2500)] * 3}, Tier.DATA)])
    >>> print(census["kept['logits']"])
    kept['logits']: list of 3 tensors
    >>> census["kept"].total["bytes"] // 10_000
    1
    """
    walk = _Walk(effort)
    for path, value, tier in roots:
        walk.queues[tier].append(_Visit(value, path, None))
    with retention.plain_tensors():
        walk.run()
    return _summed(walk.census)


class _Walk:
    def __init__(self, effort: Effort) -> None:
        self.census: Census = {}
        self.queues: list[deque[_Visit]] = [deque() for _ in Tier]
        self._effort = effort
        self._tier = Tier.DATA
        self._objects_left = list(effort.objects)
        self._nodes_left = effort.nodes
        self._seen: dict[int, object] = {}  # the values keep their ids from being reused
        self._storages: set[tuple[str, int]] = set()

    def run(self) -> None:
        for self._tier in Tier:
            queue = self.queues[self._tier]
            while queue and self._objects_left[self._tier] > 0:
                # A container that another thread is changing, or an exotic tensor, is left out.
                with suppress(Exception):
                    self._visit(queue.popleft())

    def _visit(self, visit: _Visit) -> None:
        value, kind = visit.value, type(visit.value)
        if id(value) in self._seen or kind is types.ModuleType:
            return
        lineage = {cls.__name__: origin_of(cls.__module__) for cls in kind.__mro__}
        if "ours" in lineage.values():
            return
        if self._tier < Tier.TRAINER and any(lineage.get(n) == "framework" for n in _HUBS):
            self.queues[Tier.TRAINER].append(visit)  # everything is reachable from these
            return
        self._seen[id(value)] = value
        if issubclass(kind, type):
            self._enter_class(value)
            return
        holding = self._holding_for(visit, is_metric="Metric" in lineage)
        if kind not in _ATOMS and origin_of(kind.__module__) != "framework":
            self._enter_class(kind)
        self._weigh(value, holding, visit.weight)
        self._enter(visit, holding)

    def _holding_for(self, visit: _Visit, is_metric: bool) -> Holding:
        owner, kind = visit.owner, type(visit.value)
        if visit.path is None or visit.path in self.census:
            return owner or self.census[str(visit.path)]
        self.census[visit.path] = holding = Holding(
            visit.path,
            owner and owner.path,
            _KINDS.get(kind.__name__, kind.__name__),
            in_dataset=issubclass(kind, Dataset) or bool(owner and owner.in_dataset),
            in_metric=is_metric or bool(owner and owner.in_metric),
        )
        return holding

    def _weigh(self, value: Any, holding: Holding, weight: float) -> None:
        kind, own = type(value), holding.own
        size = TENSOR_BYTES if issubclass(kind, Tensor) else contents.shallow_size(value)
        if kind is np.ndarray and value.base is None and not self._is_new("cpu", _address(value)):
            size -= value.nbytes
        own["bytes"] += round(weight * size)
        own["pages"] += round(weight * min(size, mmap.PAGESIZE))
        if kind in _ATOMS or kind in contents.CONTAINERS:
            return
        if issubclass(kind, Tensor):
            self._weigh_storages(value, holding, weight)
            if value.grad_fn is not None:
                self._weigh_graph(value.grad_fn, holding, weight)
        elif issubclass(kind, BaseProcess):
            own["workers"] += round(weight * value.is_alive())
        elif issubclass(kind, (io.FileIO, mmap.mmap, Connection)):
            own["files"] += round(weight * (not value.closed))
        elif issubclass(kind, socket.socket):
            own["files"] += round(weight * (value.fileno() >= 0))
        elif contents.is_opaque(value):
            own["opaque"] += round(weight)

    def _weigh_storages(self, tensor: Tensor, holding: Holding, weight: float) -> int:
        total = 0
        indices = [stored_indices(tensor)] if tensor.is_sparse else []
        for part in (stored_values(tensor), *indices):
            storage, place = part.untyped_storage(), part.device.type
            if place != "meta" and self._is_new(place, storage.data_ptr()):
                # The items that a sample stands for may be views of this very storage.
                copies = max(weight / retention.storage_users(storage), 1) if weight > 1 else 1
                size = round(copies * storage.nbytes())
                holding.own["bytes" if place == "cpu" else "device"] += size
                holding.own["files"] += round(copies * (place == "cpu" and storage.is_shared()))
                total += size
        return total

    def _weigh_graph(self, root: Any, holding: Holding, weight: float) -> None:
        nodes, count, saved = deque([root]), 0, 0
        oldest = newest = retention.node_number(root)
        while nodes and (self._nodes_left > 0 or not count):
            if (node := nodes.popleft()) is None or id(node) in self._seen:
                continue
            self._seen[id(node)] = node
            if (number := retention.node_number(node)) is not None:
                oldest = min(oldest or number, number)
            elif hasattr(node, "variable"):
                continue  # a leaf's node, which all graphs share
            count, self._nodes_left = count + 1, self._nodes_left - 1
            nodes.extend(child for child, _ in node.next_functions)
            for kept in (*retention.saved_by(node), *getattr(node, "__dict__", {}).values()):
                if issubclass(type(kept), Tensor) and not issubclass(type(kept), nn.Parameter):
                    saved += self._weigh_storages(kept, holding, weight)
        size = round(weight * count * NODE_BYTES)
        if nodes and newest and oldest and count > self._effort.nodes / 2 and newest > oldest:
            # A chain such as `total += loss`, too long to follow: it goes on as it began.
            size += round((size + saved) * oldest / (newest - oldest))
        holding.own["bytes"] += size
        holding.own["graph"] += size + saved

    def _is_new(self, place: str, address: int) -> bool:
        known = (place, address) in self._storages
        self._storages.add((place, address))
        return not known

    def _enter(self, visit: _Visit, holding: Holding) -> None:
        value, kind = visit.value, type(visit.value)
        if kind in _ATOMS or (kind is dict and "__builtins__" in value):
            return
        most = self._effort.sample if holding.path == visit.path else contents.MOST_NAMED
        variables = contents.attributes(value)
        edges: list[Edge] = []
        if kind is types.FunctionType:
            edges = self._enter_function(value)
        elif kind is types.MethodType:
            variables = {"__self__": value.__self__, "__func__": value.__func__}
        elif kind is types.GeneratorType:
            variables = locals_of(value.gi_frame) if value.gi_frame else {}
            edges = contents.hidden_parts(value, most) if value.gi_yieldfrom else []
        elif kind is contents.CACHE:
            self._enter_items(visit, holding, contents.cached(value, most))
        elif base := next((b for b in contents.CONTAINERS if issubclass(kind, b)), None):
            self._enter_items(visit, holding, contents.contents(value, base, most))
        elif issubclass(kind, Tensor):
            variables.update(retention.tensor_hooks(value))
        elif issubclass(kind, np.ndarray):
            edges = [(None, value.base)]
            if value.dtype == object and value.base is None and value.size:
                picked = [(None, item) for item in value.flat[:: -(-value.size // most)]]
                items = Contents(list(picked), value.size, value.size / len(picked))
                self._enter_items(visit, holding, items)
        elif not variables or origin_of(kind.__module__) == "framework":
            edges = [] if issubclass(kind, nn.Module) else contents.hidden_parts(value, most)
            named = {id(each) for each in variables.values()}
            edges = [edge for edge in edges if not _repeats(edge[1], variables, named)]
        if issubclass(kind, nn.Module):
            for registry in ("_modules", "_parameters", "_buffers"):
                variables.update(variables.pop(registry, {}))
        capacity = contents.declared_capacity(variables) or (visit.capacity if edges else None)
        if kind is types.GeneratorType and "self" in variables:
            capacity = capacity or contents.declared_capacity(
                contents.attributes(variables["self"])
            )
        edges += [(f".{name}", each) for name, each in variables.items()]
        del variables
        self._follow(edges, visit, holding, visit.weight, capacity)

    def _enter_items(self, visit: _Visit, holding: Holding, items: Contents) -> None:
        if holding.path == visit.path:
            kind = type(visit.value)
            holding.count, holding.sampled = items.count, items.scale > 1
            holding.capacity, holding.hit_rate = items.capacity, items.hit_rate
            if items.capacity is None and contents.MOST_NAMED < items.count <= (
                visit.capacity or 0
            ):
                holding.capacity = visit.capacity
            holding.keyed = kind is contents.CACHE or issubclass(kind, (dict, set))
            if items.edges and kind is not contents.CACHE:
                name = type(items.edges[-1][1]).__name__
                holding.items = _KINDS.get(name, name)
        self._follow(items.edges, visit, holding, visit.weight * items.scale, visit.capacity)

    def _follow(
        self, edges: list[Edge], visit: _Visit, owner: Holding, weight: float, capacity: int | None
    ) -> None:
        has_path = owner.path == visit.path and len(owner.path) < _LONGEST_PATH
        queue = self.queues[self._tier]
        for label, value in edges:
            kind = type(value)
            if value is None or (kind in contents.CONTAINERS and not value):
                continue
            self._objects_left[self._tier] -= 1
            # An object that many items share is there once, however many items are sampled.
            share = max(weight / contents.references(value), 1) if weight > 1 else 1
            small = kind in _ATOMS and value.__sizeof__() < SMALLEST_LISTED
            if small and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._weigh(value, owner, share)
            elif not small:
                path = owner.path + label if has_path and label else None
                queue.append(_Visit(value, path, owner, share, capacity))

    def _enter_class(self, kind: type) -> None:
        for cls in kind.__mro__:
            if id(cls.__mro__) not in self._seen:
                self._seen[id(cls.__mro__)] = cls.__mro__
                for name, member in list(vars(cls).items()) if self._code_tier(cls) else ():
                    self._add_root(f"{cls.__name__}.{name}", member, self._code_tier(cls))

    def _enter_function(self, function: types.FunctionType) -> list[Edge]:
        code, namespace = function.__code__, function.__globals__
        if origin_of(namespace.get("__name__")) == "ours":
            return []
        if tier := self._code_tier(function):
            names = names_in(code)
            self._objects_left[self._tier] -= len(names) // 4
            self._add_globals(namespace, names, tier, depth=2)
        edges: list[Edge] = [(".__defaults__", function.__defaults__)]
        edges.append((".__kwdefaults__", function.__kwdefaults__))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                edges.append((f".<closure {name}>", cell.cell_contents))
        return edges

    def _add_globals(
        self, namespace: dict[str, Any], names: list[str], tier: Tier, depth: int
    ) -> None:
        for name in dict.fromkeys(name for name in names if name in namespace):
            value = namespace[name]
            if type(value) is not types.ModuleType:
                self._add_root(f"{module_label(namespace)}.{name}", value, tier)
            elif depth and (inner := _TIERS.get(origin_of(value.__name__))):
                self._add_globals(vars(value), names, max(tier, inner), depth - 1)

    def _add_root(self, path: str, value: object, tier: Tier | None) -> None:
        if tier is not None and value is not None:
            self.queues[max(tier, self._tier)].append(_Visit(value, path, None))

    def _code_tier(self, code: type | types.FunctionType) -> Tier | None:
        is_function = type(code) is types.FunctionType
        # `functools.wraps` overwrites a function's `__module__`.
        return _TIERS.get(
            origin_of(code.__globals__.get("__name__") if is_function else code.__module__)
        )  # type: ignore[union-attr]


_TIERS = {"user": Tier.USER_CODE, "library": Tier.LIBRARY_CODE}


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _repeats(part: object, variables: dict[str, Any], named: set[int]) -> bool:
    """Say whether a referent is an attribute, or the dict of them, and so has a better path."""
    return id(part) in named or (type(part) is dict and part.keys() == variables.keys())


def _summed(census: Census) -> Census:
    """Fill in the totals, and drop what is too small to matter."""
    for holding in reversed(census.values()):
        holding.total.update(holding.own)
        if holding.parent is not None:
            census[holding.parent].total.update(holding.total)
    listed: Census = {}
    for path, holding in census.items():
        total = holding.total
        counted = total["files"] or total["workers"] or total["opaque"]
        if counted or total["bytes"] + total["device"] >= SMALLEST_LISTED:
            listed[path] = holding
        elif holding.parent in listed:
            listed[holding.parent].own.update(total)
    return listed
