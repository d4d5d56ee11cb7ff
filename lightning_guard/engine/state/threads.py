"""What the process's other threads can get at. A rerun must neither change nor rewind that."""

import dis
import threading
from collections.abc import Iterable
from functools import lru_cache
from traceback import walk_stack
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import nn

from lightning_guard.compat.frames import current_frames, locals_of
from lightning_guard.compat.tensors import child_registry
from lightning_guard.engine.ops.code_owner import code_owner
from lightning_guard.engine.state.parts import form_of, is_rewound, save
from lightning_guard.engine.state.saved import Attributes, Globals, Saved, Variable
from lightning_guard.engine.state.walk import Link, Walk, mentioned_in

_MOST_OBJECTS = 20_000
_ASSIGNING = frozenset({"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"})


class OtherThreads:
    """Reads the code on the other threads' stacks, and the user's functions that it names."""

    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}
        self._assigned: dict[int, set[str]] = {}
        self._rebound: set[int] = set()
        for thread, frame in current_frames().items():
            frames = [each for each, _ in walk_stack(frame)]
            is_ours = any(code_owner(f.f_globals.get("__name__")) == "ours" for f in frames)
            if thread != threading.get_ident() and not is_ours:
                reader = _CodeReader(frames)
                self._objects |= reader.objects
                self._rebound |= reader.rebound
                for key in reader.objects:
                    self._assigned.setdefault(key, set()).update(reader.assigned)

    def shares(self, value: Any) -> bool:
        """Say whether another thread may edit an object's contents, or run it as a model."""
        if id(value) not in self._objects:
            return False
        form = form_of(type(value))
        if Variable in form.parts:
            return id(value) in self._rebound
        return form.is_opaque or any(part.is_contents for part in form.parts)

    def reaches(self, value: Any) -> bool:
        return id(value) in self._objects

    def assigned_on(self, value: Any) -> set[str]:
        """Return the attributes that another thread may assign on an object."""
        return self._assigned.get(id(value), set())

    def restore(self, part: Saved) -> None:
        """Restore a part, but for what another thread may have written."""
        if not (part.is_contents and self.shares(part.owner)):
            part.restore(self.assigned_on(part.owner))


def assigned_by(code: CodeType) -> frozenset[str]:
    """Return the attributes and globals that a function assigns or deletes."""
    return _names_after(code, _ASSIGNING)


@lru_cache(maxsize=8192)  # each sandbox reads the same threads again, and `dis` is slow
def _names_after(code: CodeType, opnames: frozenset[str]) -> frozenset[str]:
    if all(dis.opmap[name] not in code.co_code[::2] for name in opnames):
        return frozenset()
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname in opnames)


class _CodeReader:
    """Finds what one thread can get at."""

    def __init__(self, frames: list[FrameType]) -> None:
        self.objects: dict[int, Any] = {}
        self.assigned: set[str] = set()
        self.rebound: set[int] = set()
        self._files = {frame.f_code.co_filename for frame in frames}
        self._walk, self._seen = Walk(self._visit), set[tuple[int, int]]()
        for frame in frames:
            self._read(frame.f_code, frame.f_globals)
            for value in locals_of(frame).values():
                self._walk.add(Link(value))
        self._walk.run()

    def _read(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if (id(code), id(namespace)) in self._seen:
            return
        self._seen.add((id(code), id(namespace)))
        self._walk.name(mentioned_in(code))
        self.assigned |= assigned_by(code)
        if is_rewound(namespace.get("__name__")) and id(namespace) not in self.objects:
            self.objects[id(namespace)] = namespace
            self._walk.enter(Link(namespace), [Globals(namespace)])
        for inner in code.co_consts:
            if type(inner) is CodeType:
                self._read(inner, namespace)

    def _visit(self, link: Link) -> Iterable[Saved]:
        value, kind = link.value, type(link.value)
        if id(value) in self.objects or len(self.objects) > _MOST_OBJECTS:
            return ()
        self.objects[id(value)] = value
        parts = save(value, whole=False)
        if kind is FunctionType:
            self._read_function(value)
        elif issubclass(kind, nn.Module):  # `self.net` is no entry of `vars(self)`
            self._walk.enter(link, [Globals(child_registry(value))])
        elif kind.__module__ in ("threading", "queue"):  # its methods are not read
            self._walk.enter(link, parts, every_name=True)
        if parts and type(parts[0]) is Globals:
            self.objects[id(parts[0].owner)] = parts[0].owner
        return parts or [Attributes(value)]

    def _read_function(self, function: FunctionType) -> None:
        code = function.__code__
        # Following calls through whole libraries would name every attribute there is.
        if code_owner(function.__module__) == "user" or code.co_filename in self._files:
            self._read(code, function.__globals__)
            stores = _names_after(code, frozenset({"STORE_DEREF"}))
            cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
            self.rebound |= {id(cell) for name, cell in cells if name in stores}
