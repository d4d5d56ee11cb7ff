"""Save whatever a rerun is about to reach, and put it back."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from lightning_guard.compat.dispatch import without_modes
from lightning_guard.compat.patching import do_nothing
from lightning_guard.engine.refusals import OutOfMemory, refuse
from lightning_guard.engine.rerun.native_calls import (
    guarded_function,
    is_a_sink,
    is_foreign_function,
    muted_sink,
)
from lightning_guard.engine.state.parts import copy_size, form_of, is_large, save
from lightning_guard.engine.state.saved import Attributes, Elements, Globals, Length, Saved
from lightning_guard.engine.state.saved_native import Cache, Generator
from lightning_guard.engine.state.stand_ins import is_iterator, refuse_use, stand_in_for
from lightning_guard.engine.state.threads import OtherThreads, assigned_by
from lightning_guard.engine.state.walk import Link, Walk, mentioned_in, nearby

_HOLDING_METHODS = (type, staticmethod, classmethod)
MOST_OBJECTS = 200_000
"""Comparing this many after every probe takes several seconds in all."""


class MutableState:
    """The saved state of a rerun. It grows as each function starts, by what that can reach.

    Args:
        spare_bytes: The most that copies may take.
        strict: Refuse what cannot be put back. Otherwise effects are only dropped.

    Attributes:
        filled_caches: The code behind the `lru_cache`s that cannot be emptied afterwards.
        tensors: Those that have been found so far. `on_tensor` is called with each further one.
    """

    def __init__(self, root: nn.Module, spare_bytes: float, *, strict: bool) -> None:
        self.threads = OtherThreads()
        self.filled_caches: set[CodeType] = set()
        self.tensors: list[Tensor] = []
        self.on_tensor: Callable[[Tensor], None] = do_nothing
        self._root, self._spare_bytes, self._strict = root, spare_bytes, strict
        self._walk = Walk(self._visit)
        self._saved: list[tuple[Link, Saved]] = []
        self._parts: dict[int, list[Saved]] = {}
        self._earlier: dict[int, list[Saved]] = {}
        self._reached: dict[int, Link] = {}
        self._opened: set[int] = set()
        self._unsaved: list[Link] = []
        self._contested: set[str] = set()
        self._assigned: set[str] = set()
        self._unread: list[CodeType] = []
        self._hooks: ExitStack | None = None
        # A name can be computed, so small things are saved whether or not any code spells it out.
        for link, parts in nearby(root).values():
            self._keep(link, parts)

    @property
    def generators(self) -> list[Any]:
        return [part.owner for _, part in self._saved if type(part) is Generator]

    def add(self, links: Iterable[Link], names: Iterable[str] = ()) -> None:
        """Save objects, and what code that uses `names` can reach from them."""
        self._walk.name(names)
        for link in links:
            self._walk.add(link)
        self._follow()

    def add_earlier(self, parts: Iterable[Saved]) -> None:
        """Prepare for going back to earlier copies, which may hold objects that are gone now."""
        for part in parts:
            key, link = id(part.owner), Link(part.owner)
            if key not in self._parts and type(part) is not Globals:
                self._keep(link, save(part.owner, whole=False))
            kind = Elements if type(part) is Length else type(part)
            if not any(type(each) is kind for each in self._parts.get(key, ())):
                self._saved.append((link, kind(part.owner)))
            if key in self._reached or type(part) is Globals:
                self._walk.enter(self._reached.get(key, link), [part])
            else:
                self._earlier.setdefault(key, []).append(part)
        self._follow()

    def before_running(self, code: CodeType, namespace: dict[str, Any] | None) -> None:
        """Save what a function can reach. `namespace` holds its globals, if they are rewound."""
        self._unread.append(code)
        if namespace is not None:
            self._add_globals(namespace)
        self.add((), mentioned_in(code))

    def open(self, values: Iterable[Any]) -> None:
        """Follow every attribute of some objects, for code that computes the names it uses."""
        for key in set(map(id, values)) & self._reached.keys() - self._opened:
            self._opened.add(key)
            self._walk.enter(self._reached[key], self._parts[key], every_name=True)
        self._follow()

    def restore(self) -> None:
        # Where two copies overlap, as an array and its view do, the earlier one is right.
        for _, part in reversed(self._saved):
            if part.has_changed():
                self.threads.restore(part)

    @contextmanager
    def protected(self) -> Iterator[None]:
        """Keep a rerun away from what cannot be saved. Call `restore` afterwards."""
        self._hooks = ExitStack()
        try:
            for link in self._unsaved:
                self._protect(link)
            yield
        finally:
            self._hooks.close()
            self._hooks = None

    def changed(self) -> list[tuple[Link, Saved]]:
        with without_modes():
            return [(link, part) for link, part in self._saved if part.has_changed()]

    def accept_changes(self, but: Iterable[Saved] = ()) -> None:
        """Keep what real code has changed: a signal handler, or an import."""
        excluded = set(but)
        with without_modes():
            for index, (link, part) in enumerate(self._saved):
                if part not in excluded and part.has_changed():
                    self._saved[index] = link, (fresh := type(part)(part.owner))
                    parts = self._parts[id(link.value)]
                    parts[:] = [fresh if each is part else each for each in parts]
                    if id(link.value) in self._reached:
                        self._walk.enter(link, [fresh])
        self._follow()

    def _follow(self) -> None:
        if self._walk.has_work:
            with without_modes():
                self._walk.run()
        if self._contested and self._strict:
            while self._unread:
                self._assigned |= assigned_by(self._unread.pop())
            for name in self._assigned & self._contested:
                refuse(f"the step and another thread both assign `{name}`")

    def _add_globals(self, namespace: dict[str, Any]) -> None:
        if id(namespace) not in self._reached:
            link = self._reached[id(namespace)] = Link(namespace)
            self._keep(link, [Globals(namespace)])
            self._note_threads(self._parts[id(namespace)])
            self._walk.enter(link, self._parts[id(namespace)])

    def _visit(self, link: Link) -> Iterable[Saved]:
        value, key = link.value, id(link.value)
        if key in self._reached:
            return ()
        is_layer = issubclass(type(value), nn.Module) and value is not self._root
        if self._strict and (self.threads.reaches if is_layer else self.threads.shares)(value):
            refuse(f"the step reaches `{link.place}`, which another thread uses")
        holder = link.holder
        is_member = holder is not None and not issubclass(type(holder.owner), _HOLDING_METHODS)
        if form_of(type(value)).is_opaque or (is_member and is_foreign_function(value)):
            if self._strict or callable(value) or is_iterator(value) or is_a_sink(value):
                self._unsaved.append(link)
                self._protect(link)
            return ()
        if key not in self._parts or is_large(value):
            self._keep(link, save(value, whole=self._affords(link)))
        self._reached[key], parts = link, self._parts[key]
        self._note_threads(parts)
        if issubclass(type(value), Tensor) and value.grad_fn is not None:
            self._unsaved.append(link)
            self._protect(link)
        if parts and type(cache := parts[-1]) is Cache and not cache.was_empty:
            function = getattr(value, "__wrapped__", None)
            self.filled_caches |= {function.__code__} if type(function) is FunctionType else set()
        return parts + self._earlier.pop(key, [])

    def _keep(self, link: Link, parts: list[Saved]) -> None:
        self._parts[id(link.value)] = parts
        if issubclass(type(link.value), Tensor):
            self.tensors.append(link.value)
            self.on_tensor(link.value)
        self._saved += ((link, part) for part in parts if part.can_change)

    def _affords(self, link: Link) -> bool:
        size = copy_size(link.value)
        if size <= self._spare_bytes and len(self._reached) < MOST_OBJECTS:
            self._spare_bytes -= size
            return True
        if self._strict:
            refuse(OutOfMemory(f"the step reaches `{link.place}`, which is too large to put back"))
        return False

    def _note_threads(self, parts: list[Saved]) -> None:
        for part in parts:
            if isinstance(part, Attributes) and (theirs := self.threads.assigned_on(part.owner)):
                self._contested |= {name for name, _ in part.members() if name in theirs}

    def _protect(self, link: Link) -> None:
        value, holder = link.value, link.holder

        def refuse_backward(gradients: Any) -> None:
            """A backward pass frees a graph, and the real step would then fail on it."""
            refuse(f"the loss depends on `{link.place}`, whose graph was built before the step")

        if self._hooks is None:
            return
        if issubclass(type(value), Tensor):
            if value.grad_fn is not None:
                self._hooks.callback(value.grad_fn.register_prehook(refuse_backward).remove)
        elif function := _having_as_default(link):
            defaults, stand_in = function.__defaults__ or (), self._stand_in(link)
            self._hooks.callback(setattr, function, "__defaults__", defaults)
            function.__defaults__ = tuple(stand_in if each is value else each for each in defaults)
        elif holder is None or not holder.put(link.key, self._stand_in(link)):
            if self._strict or is_iterator(value):
                refuse_use(value, link.place)
        elif holder.by_name:  # a container may have been rearranged, and is restored as a whole
            self._hooks.callback(holder.put, link.key, value)

    def _stand_in(self, link: Link) -> Any:
        value = link.value
        if is_foreign_function(value):
            return guarded_function(value, link.place)
        if self._strict or is_iterator(value):
            return stand_in_for(value, link.place)
        return muted_sink(value) if is_a_sink(value) else value


def _having_as_default(link: Link) -> FunctionType | None:
    """Find the function that has a default such as `file=sys.stdout`."""
    holder = link.parent
    function = holder.parent.value if holder and holder.parent else None
    defaults = function.__defaults__ if type(function) is FunctionType else None
    is_default = any(each is link.value for each in defaults or ())
    return function if is_default else None
