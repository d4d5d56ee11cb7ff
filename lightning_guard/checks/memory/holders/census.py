"""Measure everything that some objects keep alive, and give each large object a path.

The walk is breadth-first, so an object counts once, under its shortest path. Globals and class
attributes are found through the code that names them. Large containers are sampled.
"""

import mmap
import re
import types
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from enum import IntEnum
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset

from lightning_guard.checks.memory.holders import containers, source_caps
from lightning_guard.checks.memory.holders.containers import ATOMS, Contents, Edge
from lightning_guard.checks.memory.holders.diff import Census, Holding, Reach, module_label
from lightning_guard.checks.memory.holders.object_size import ObjectSizer
from lightning_guard.checks.memory.holders.outliers import Sieve
from lightning_guard.compat.autograd import tensor_hooks
from lightning_guard.compat.frames import locals_of
from lightning_guard.compat.tensors import unobserved
from lightning_guard.engine.ops.code_owner import BUILT_IN, code_owner, names_in


class Tier(IntEnum):
    """The order of the search. Each tier has its own limits, so that none starves another."""

    DATA = 0
    USER_CODE = 1
    TRAINER = 2
    CALLERS = 3
    LIBRARY_CODE = 4


class SearchLimits(NamedTuple):
    """How far a census may go.

    Attributes:
        objects: How many each tier may touch.
        neighbour_cost: What an object counts for if it lies on a page that was touched before.
        sample: How many items stand for a large container.
        nodes: How many nodes of autograd graphs are followed.
    """

    objects: tuple[int, int, int, int, int]
    neighbour_cost: float
    sample: int
    nodes: int


IN_MAIN = SearchLimits((60_000, 10_000, 10_000, 5_000, 10_000), 1.0, 128, 20_000)
IN_WORKER = SearchLimits((800, 300, 0, 0, 200), 0.1, 32, 500)
"""A forked worker copies each page that a census touches."""
THOROUGH_IN_MAIN = IN_MAIN._replace(objects=(120_000, 30_000, 30_000, 15_000, 10_000))
THOROUGH_IN_WORKER = IN_WORKER._replace(objects=(3000, 1000, 0, 0, 500))


SMALLEST_LISTED = 8192
_SMALLEST_CAPPED = 500_000
_LONGEST_PATH = 300
_MOST_SIFTED = 4_000_000
_MOST_OUTLIERS = 256
_HUBS = frozenset({"Trainer", "Logger", "RootLogger"})
_KINDS = {Tensor: "tensor", np.ndarray: "array", str: "string", containers.CACHE: "cache"}
_TIERS = {"user": Tier.USER_CODE, "library": Tier.LIBRARY_CODE}


class _Visit(NamedTuple):
    value: Any
    path: str | None
    owner: Holding | None
    weight: float = 1.0
    capacity: int | None = None


def take_census(roots: Iterable[tuple[str, Any, Tier]], limits: SearchLimits = IN_MAIN) -> Census:
    """Return what is reachable from some named objects.

    >>> import torch
    >>> census = take_census([("kept", {"logits": [torch.zeros(2500)] * 3}, Tier.DATA)])
    >>> print(census["kept['logits']"])
    kept['logits']: list of 3 tensors
    >>> census["kept"].total["bytes"] // 10_000
    1
    """
    return CensusWalk(limits).take(roots)


def kind_name(value: object) -> str:
    return _KINDS.get(type(value), type(value).__name__)


class CensusWalk:
    """One census.

    Args:
        known: Objects to leave out, with all that is reachable only through them.
        sift_bytes: How much memory it may touch to find what a container's sample misses.
    """

    def __init__(
        self, limits: SearchLimits, *, known: Iterable[object] = (), sift_bytes: float = 0
    ) -> None:
        self.seen = {id(each): each for each in known}  # the values keep their ids from reuse
        self.named: dict[str, Any] = {}
        self._census: Census = {}
        self._queues: list[deque[_Visit]] = [deque() for _ in Tier]
        self._limits = limits
        self._tier = Tier.DATA
        self._objects_left = list(map(float, limits.objects))
        self._sizer = ObjectSizer(limits.nodes)
        self._sieve = Sieve(_MOST_SIFTED, sift_bytes, self.seen) if sift_bytes else None
        self._classes: set[type] = set()
        self._pages: set[int] = set()
        self._partial: dict[str, float] = {}

    @property
    def sifted_bytes(self) -> int:
        return self._sieve.page_bytes if self._sieve else 0

    def take(self, roots: Iterable[tuple[str, Any, Tier]]) -> Census:
        for path, value, tier in roots:
            self._queues[tier].append(_Visit(value, path, None))
        with unobserved():
            self._run()
            census = _summed(self._census)
            with suppress(Exception):  # another thread may be changing what the code names
                self._find_caps(census)
        return census

    def reach(self) -> Reach:
        waiting = (visit for queue in self._queues for visit in queue)
        roots = dict.fromkeys(self._root_of(visit) for visit in waiting)
        objects = len(self.seen) + (self._sieve.objects if self._sieve else 0)
        return Reach(objects, list(roots), dict(sorted(self._partial.items(), key=itemgetter(1))))

    def _root_of(self, visit: _Visit) -> str:
        holding = visit.owner
        while holding and holding.parent:
            holding = self._census[holding.parent]
        return holding.path if holding else str(visit.path)

    def _run(self) -> None:
        for self._tier in Tier:
            queue = self._queues[self._tier]
            while queue and self._objects_left[self._tier] > 0:
                # A container that another thread is changing, or an exotic tensor, is left out.
                with suppress(Exception):
                    self._visit(queue.popleft())

    def _find_caps(self, census: Census) -> None:
        """Note how full the large holdings are, where the code around them sets a limit."""
        sizes = {path: held.total["bytes"] + held.total["device"] for path, held in census.items()}
        large = [path for path, size in sizes.items() if size >= _SMALLEST_CAPPED]
        names = frozenset(name for path in large for name in re.findall(r"\w+", path)[-1:])
        shares = source_caps.shares_filled(self.named.values(), names) if names else {}
        for path in large:
            census[path].filled = shares.get(id(self.named[path]))

    def _visit(self, visit: _Visit) -> None:
        value, kind = visit.value, type(visit.value)
        if id(value) in self.seen or kind is types.ModuleType:
            return
        lineage = {cls.__name__: code_owner(cls.__module__) for cls in kind.__mro__}
        if "ours" in lineage.values():
            return
        if self._tier < Tier.TRAINER and any(lineage.get(n) == "framework" for n in _HUBS):
            self._queues[Tier.TRAINER].append(visit)  # everything is reachable from these
            return
        self.seen[id(value)] = value
        if issubclass(kind, type):
            self._enter_class(value)
            return
        holding = self._holding_for(visit, is_metric="Metric" in lineage)
        if kind not in ATOMS and code_owner(kind.__module__) not in BUILT_IN:
            self._enter_class(kind)
        self._sizer.weigh(value, holding.own, visit.weight)
        self._enter(visit, holding)

    def _holding_for(self, visit: _Visit, is_metric: bool) -> Holding:
        owner, kind = visit.owner, type(visit.value)
        if visit.path is None or visit.path in self._census:
            return owner or self._census[str(visit.path)]
        self.named[visit.path] = visit.value
        self._census[visit.path] = holding = Holding(
            visit.path,
            owner.path if owner else None,
            kind_name(visit.value),
            in_dataset=issubclass(kind, Dataset) or bool(owner and owner.in_dataset),
            in_metric=is_metric or bool(owner and owner.in_metric),
        )
        return holding

    def _enter(self, visit: _Visit, holding: Holding) -> None:
        value, kind = visit.value, type(visit.value)
        if kind in ATOMS or (kind is dict and "__builtins__" in value):
            return
        most = self._limits.sample if holding.path == visit.path else containers.MOST_NAMED
        variables = containers.attributes(value)
        edges: list[Edge] = []
        if kind is types.FunctionType:
            edges = self._enter_function(value)
        elif kind is types.MethodType:
            variables = {"__self__": value.__self__, "__func__": value.__func__}
        elif kind is types.GeneratorType:
            variables = locals_of(value.gi_frame) if value.gi_frame else {}
            edges = containers.hidden_parts(value, most) if value.gi_yieldfrom else []
        elif kind is containers.CACHE:
            self._enter_items(visit, holding, containers.cached(value, most))
        elif base := containers.base_of(kind):
            items = containers.contents(value, base, most)
            if items.scale > 1:
                self._sift(visit, holding, items, base)
            self._enter_items(visit, holding, items)
        elif issubclass(kind, Tensor):
            variables.update(tensor_hooks(value))
        elif issubclass(kind, np.ndarray):
            edges = [(None, value.base)]
            if value.dtype == object and value.base is None and value.size:
                picked = [(None, item) for item in value.flat[:: -(-value.size // most)]]
                items = Contents(list(picked), value.size, value.size / len(picked))
                self._enter_items(visit, holding, items)
        elif not variables or code_owner(kind.__module__) in BUILT_IN:
            edges = [] if issubclass(kind, nn.Module) else containers.hidden_parts(value, most)
            named = {id(each) for each in variables.values()}
            edges = [edge for edge in edges if not _repeats(edge[1], variables, named)]
        if issubclass(kind, nn.Module):
            for registry in ("_modules", "_parameters", "_buffers"):
                variables.update(variables.pop(registry, {}))
        capacity = containers.declared_capacity(variables) or (visit.capacity if edges else None)
        if kind is types.GeneratorType and "self" in variables:
            owners = containers.attributes(variables["self"])
            capacity = capacity or containers.declared_capacity(owners)
        unbounded: list[Edge] = []
        for name in list(variables):
            is_bounded = not capacity or source_caps.heeds_capacity(value, name)
            (edges if is_bounded else unbounded).append((f".{name}", variables.pop(name)))
        self._follow(edges, visit, holding, visit.weight, capacity)
        self._follow(unbounded, visit, holding, visit.weight, None)

    def _enter_items(self, visit: _Visit, holding: Holding, items: Contents) -> None:
        if holding.path == visit.path:
            kind = type(visit.value)
            holding.count, holding.sampled = items.length, items.scale > 1
            holding.capacity, holding.hit_rate = items.capacity, items.hit_rate
            is_within = containers.MOST_NAMED < items.length <= (visit.capacity or 0)
            if items.capacity is None and is_within:
                holding.capacity = visit.capacity
            holding.keyed = kind is containers.CACHE or issubclass(kind, (dict, set))
            if items.edges and kind is not containers.CACHE:
                holding.items = kind_name(items.edges[-1][1])
        self._follow(items.edges, visit, holding, visit.weight * items.scale, visit.capacity)

    def _sift(self, visit: _Visit, holding: Holding, sample: Contents, base: type) -> None:
        """Count a container's large things apart, so that its sample stands for the rest."""
        share = 1 / sample.scale
        if self._sieve:
            groups, share = self._sieve.sift(visit.value, base)
            chosen: set[int] = set()
            for large, scale in groups:
                edges: list[Edge] = [(None, x) for x in large[:: len(large) // _MOST_OUTLIERS + 1]]
                weight = visit.weight * scale * len(large) / (len(edges) or 1)
                large.clear()  # `_follow` counts references
                self._follow(edges, visit, holding, weight, None)
                chosen.update(id(each) for _, each in edges)
            in_sample = self._sieve.large_under([item for _, item in sample.edges])
            self.seen.update({key: x for key, x in in_sample.items() if key not in chosen})
            holding.is_rough = True
        if share < 1:
            self._partial[holding.path] = min(share, self._partial.get(holding.path, 1))

    def _follow(
        self, edges: list[Edge], visit: _Visit, owner: Holding, weight: float, capacity: int | None
    ) -> None:
        has_path = owner.path == visit.path and len(owner.path) < _LONGEST_PATH
        queue = self._queues[self._tier]
        for label, value in edges:
            kind = type(value)
            if value is None or (kind in containers.CONTAINERS and not value):
                continue
            page = id(value) // mmap.PAGESIZE
            cost = self._limits.neighbour_cost if page in self._pages else 1
            self._objects_left[self._tier] -= cost
            self._pages.add(page)
            # An object that many items share is there once, however many items are sampled.
            share = max(weight / containers.references(value), 1) if weight > 1 else 1
            small = kind in ATOMS and value.__sizeof__() < SMALLEST_LISTED
            if small and id(value) not in self.seen:
                self.seen[id(value)] = value
                self._sizer.weigh(value, owner.own, share)
            elif not small:
                path = owner.path + label if has_path and label else None
                queue.append(_Visit(value, path, owner, share, capacity))

    def _enter_class(self, kind: type) -> None:
        for cls in kind.__mro__:
            if (tier := _TIERS.get(code_owner(cls.__module__))) and cls not in self._classes:
                self._classes.add(cls)
                for name, member in list(vars(cls).items()):
                    self._add_root(f"{cls.__name__}.{name}", member, tier)

    def _enter_function(self, function: types.FunctionType) -> list[Edge]:
        code, namespace = function.__code__, function.__globals__
        origin = code_owner(namespace.get("__name__"))  # `wraps` overwrites `__module__`
        if origin == "ours":
            return []
        if tier := _TIERS.get(origin):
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
            elif depth and (inner := _TIERS.get(code_owner(value.__name__))):
                self._add_globals(vars(value), names, max(tier, inner), depth - 1)

    def _add_root(self, path: str, value: object, tier: Tier) -> None:
        if value is not None:
            self._queues[max(tier, self._tier)].append(_Visit(value, path, None))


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
