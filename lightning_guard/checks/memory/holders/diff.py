"""What a census finds under each path, and what has grown between two of them."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

PROFILER = "torch.profiler"
"""The path of what a recording profiler keeps, which no census can reach."""


def module_label(namespace: dict[str, Any]) -> str:
    """Return a module's name, or its file's for a script."""
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    return Path(str(file)).stem if file and not name[:1].isalpha() else name


Measure = Literal["bytes", "device", "graph", "pages", "files", "workers", "opaque"]
"""
- `bytes`, `device`: memory on the CPU and on an accelerator; `graph`: the part in autograd.
- `pages`: bytes that share a page with a reference count, which a forked reader copies.
- `files`, `workers`: open descriptors and live child processes.
- `opaque`: objects of extension types, whose size Python cannot see.
"""


@dataclass(slots=True)
class Holding:
    """One object that has a path, with everything under it that has none.

    Attributes:
        count: The items of a container, not counting vacant slots.
        items: What most of them are, in the singular.
        capacity: The count that the container or its owner declares as the most it will hold.
        filled: The share it has reached of a limit that the user's code enforces.
        keyed: Items are stored under keys, as in a cache.
        hit_rate: Of a `functools` cache.
        sampled: The amounts are scaled up from some of the items.
        is_rough: The amounts come from a thorough search. They show who grows, not how fast.
        in_module: Only a search of all modules has found it.
    """

    path: str
    parent: str | None
    kind: str
    in_dataset: bool = False
    in_metric: bool = False
    count: int | None = None
    items: str = "item"
    capacity: int | None = None
    filled: float | None = None
    keyed: bool = False
    hit_rate: float | None = None
    sampled: bool = False
    is_rough: bool = False
    in_module: bool = False
    own: Counter[Measure] = field(default_factory=Counter)
    total: Counter[Measure] = field(default_factory=Counter)

    def __str__(self) -> str:
        if self.count is None:
            return f"{self.path}: {self.kind}"
        plural = "" if self.count == 1 else " objects" if self.items.endswith("s") else "s"
        return f"{self.path}: {self.kind} of {self.count:,} {self.items}{plural}"


Census = dict[str, Holding]
"""Holdings by path; a parent comes before its children."""


class Reach(NamedTuple):
    """How far a census got.

    Attributes:
        unfinished: The starting points from which it did not get to the end.
        partial: For each container that it saw only part of, that share. The least comes first.
    """

    objects: int
    unfinished: list[str]
    partial: dict[str, float]


@dataclass
class Grower:
    """A holding that has grown. Over several workers, `gain` is the sum."""

    before: Holding
    after: Holding
    gain: Counter[Measure]
    processes: int = 1

    @property
    def new_items(self) -> int:
        return (self.after.count or 0) - (self.before.count or 0)

    def per_item(self, gain: float) -> float:
        return gain / self.new_items if self.new_items > 0 else 0.0

    @property
    def is_mostly_graph(self) -> bool:
        return self.gain["graph"] >= 0.5 * (self.gain["bytes"] + self.gain["device"]) > 0


def compare(before: Census, after: Census) -> list[Grower]:
    """Credit each change to the deepest path that both censuses have."""
    gains: dict[str, Counter[Measure]] = {path: Counter() for path in after if path in before}
    for census, enter in ((after, Counter.update), (before, Counter.subtract)):
        for holding in census.values():
            path: str | None = holding.path
            while path is not None and path not in gains:
                path = census[path].parent
            if path is not None:
                enter(gains[path], holding.own)
    growers = (_steadied(Grower(before[p], after[p], gain)) for p, gain in gains.items())
    return [grower for grower in growers if grower.gain]


def _steadied(grower: Grower) -> Grower:
    """Keep the gains, less what two different samples of one container could have caused."""
    after, gain = grower.after, grower.gain
    if after.sampled and after.count and grower.new_items > 0:
        share = grower.new_items / after.count
        gain = Counter({name: round(share * amount) for name, amount in after.own.items()})
    elif after.sampled and not after.is_rough:
        gain = Counter({name: n for name, n in gain.items() if n > 0.15 * after.own[name]})
    grower.gain = +gain
    return grower


def merged(growers: list[Grower]) -> list[Grower]:
    """Add up the growers that several processes have under one path."""
    by_path: dict[str, Grower] = {}
    for grower in growers:
        if (first := by_path.setdefault(grower.after.path, grower)) is not grower:
            first.gain.update(grower.gain)
            first.processes += 1
    return list(by_path.values())
