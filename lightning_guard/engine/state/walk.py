"""Follow references from some roots, as far as some code could."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_guard.compat.torchscript import SCRIPT_CORES
from lightning_guard.engine.ops.code_owner import code_owner
from lightning_guard.engine.state.parts import ATOMS, per_class, save
from lightning_guard.engine.state.saved import Saved
from lightning_guard.engine.state.saved_native import Generator

MOST_NEARBY = 4000
"""How many objects `nearby` saves besides its roots. That takes about 20 ms."""

REGISTRIES = frozenset(vars(nn.Module()))


class Link(NamedTuple):
    """An object, and how it was found: under `key` in the part `holder` of `parent`'s object."""

    value: Any
    key: Any = None
    holder: Saved | None = None
    parent: "Link | None" = None

    @property
    def root(self) -> "Link":
        link = self
        while link.parent is not None:
            link = link.parent
        return link

    @property
    def place(self) -> str:
        """The attributes and keys that lead to the object, such as `env.state`."""
        keys: list[str] = []
        link: Link | None = self
        while link is not None:
            if isinstance(link.key, str) and link.key not in REGISTRIES:
                keys.append(link.key)
            link = link.parent
        return ".".join(reversed(keys)) or type(self.value).__name__


class Walk:
    """Visits what containers hold at once, and an attribute only when some code has named it.

    Args:
        visit: Is called for every link, and returns the parts of an object that it has not seen.
    """

    def __init__(self, visit: Callable[[Link], Iterable[Saved]]) -> None:
        self.names: set[str] = set()
        self._visit = visit
        self._waiting: dict[str, list[Link]] = defaultdict(list)
        self._queue: deque[Link] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self._queue)

    def add(self, link: Link) -> None:
        self._queue.append(link)

    def name(self, names: Iterable[str]) -> None:
        for name in set(names) - self.names:
            self.names.add(name)
            self._queue += self._waiting.pop(name, ())

    def enter(self, link: Link, parts: Iterable[Saved], *, every_name: bool = False) -> None:
        for part in parts:
            by_name = part.by_name and not every_name
            for member in links_in(part, link):
                is_waiting = by_name and member.key not in self.names
                (self._waiting[member.key] if is_waiting else self._queue).append(member)

    def run(self) -> None:
        while self._queue:
            link = self._queue.popleft()
            if parts := self._visit(link):
                self.enter(link, parts)
                kind = link.value if issubclass(type(link.value), type) else type(link.value)
                self._queue += (Link(base, base.__name__) for base in _own_classes(kind))


def links_in(part: Saved, parent: Link) -> Iterator[Link]:
    members = part.members()
    return (Link(value, key, part, parent) for key, value in members if type(value) not in ATOMS)


def mentioned_in(code: CodeType) -> list[str]:
    """Return the names that a function can use: its own, and those that it spells out."""
    texts = (each for each in code.co_consts if type(each) is str and each.isidentifier())
    return [code.co_name, *code.co_names, *texts]


def nearby(root: nn.Module) -> dict[int, tuple[Link, list[Saved]]]:
    """Save the small things that a model holds, nearest first, whatever its code names."""
    modules = [Link(module, name or None) for name, module in root.named_modules()]
    queue, most = deque(modules), MOST_NEARBY + len(modules)
    found: dict[int, tuple[Link, list[Saved]]] = {}
    while queue and len(found) < most:
        link = queue.popleft()
        if id(link.value) not in found and is_data(type(link.value)):
            found[id(link.value)] = link, (parts := save(link.value, whole=False))
            if len(queue) < most:
                members = (member for part in parts for member in links_in(part, link))
                is_module = issubclass(type(link.value), nn.Module)
                queue += (m for m in members if not (is_module and m.key in REGISTRIES))
    return found


@per_class
def is_data(kind: type) -> bool:
    """Leave out namespaces, and the machinery of training: Trainers, loggers, datasets."""
    kinds = (nn.Module, Tensor, dict, *SCRIPT_CORES, *Generator.KINDS)
    if issubclass(kind, kinds) or kind.__module__ == "numpy":
        return True
    is_machinery = any(code_owner(base.__module__) == "framework" for base in kind.__mro__)
    return not (is_machinery or issubclass(kind, (type, ModuleType)))


@per_class
def _own_classes(kind: type) -> tuple[type, ...]:
    owners = ("user", "library")
    return tuple(base for base in kind.__mro__ if code_owner(base.__module__) in owners)
