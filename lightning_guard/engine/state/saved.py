"""Shallow copies of single objects, chosen by how an object stores things and not by its class."""

import gc
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from operator import is_
from types import CellType, FunctionType, MemberDescriptorType
from typing import Any, ClassVar
from weakref import ProxyTypes, ref

Member = tuple[Any, Any]
"""A key or an attribute's name, and what it held."""

ABSENT = object()
_BUILT_IN = (dict, OrderedDict, list, set, deque)


class Saved:
    """One part of an object at one moment. This base is for a part that cannot change.

    Attributes:
        by_name: Code can get at a member only by naming it.
        is_contents: The part is a container's contents, whose writers cannot be told apart.
    """

    by_name: ClassVar[bool] = False
    is_contents: ClassVar[bool] = False

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    @property
    def can_change(self) -> bool:
        return type(self).restore is not Saved.restore

    def members(self) -> Iterable[Member]:
        return ()

    def has_changed(self) -> bool:
        return False

    def copier(self) -> Callable[[], Any]:
        """Return the quickest way to save this part again. `from_copy` takes what it gives."""
        if type(self) in (Items, Elements) and type(self.owner) in _BUILT_IN:
            return self.owner.copy
        if type(self) is Attributes:
            return attributes_of(self.owner).copy
        return partial(type(self), self.owner)

    @classmethod
    def from_copy(cls, owner: Any, copy: Any) -> "Saved":
        if isinstance(copy, Saved):
            return copy
        part = cls(owner if issubclass(cls, Attributes) else copy)
        if isinstance(part, Attributes):
            part._copy = copy
        part.owner = owner
        return part

    def restore(self, kept: Container[str] = ()) -> None:
        """Put the copy back, apart from the attributes that are `kept`."""

    def put(self, key: Any, value: Any) -> bool:
        """Replace one of the owner's members, and return whether that is possible."""
        return False


class References(Saved):
    """What a tuple, a bound method, a partial, a function or a weak reference leads to."""

    def members(self) -> Iterable[Member]:
        owner, kind = self.owner, type(self.owner)
        if kind is FunctionType:  # its globals count once it runs
            found = [*(owner.__closure__ or ()), owner.__defaults__, owner.__kwdefaults__]
        elif "cython" in kind.__name__:  # an extension's globals are not put back
            found = []
        elif kind in ProxyTypes:
            found = []
            with suppress(ReferenceError, AttributeError):
                found = [owner.__init__.__self__]
        elif issubclass(kind, ref):
            found = [ref.__call__(owner)]
        else:
            own = attributes_of(owner)
            found = [each for each in gc.get_referents(owner) if each is not own]
        return ((None, each) for each in found)


class Attributes(Saved):
    """The `__dict__` of an instance, a function or a module."""

    by_name = True

    def __init__(self, owner: Any) -> None:
        self.owner, self._class = owner, type(owner)
        self._copy = self._read().copy()

    def members(self) -> Iterable[Member]:
        return self._copy.items()

    def has_changed(self) -> bool:
        now, copy = self._read(), self._copy
        is_same = len(now) == len(copy) and all(map(is_, now.values(), copy.values()))
        return not (is_same and type(self.owner) is self._class and now.keys() == copy.keys())

    def changed_names(self) -> list[str]:
        now, copy = self._read().copy(), self._copy
        return [name for name in now | copy if now.get(name, ABSENT) is not copy.get(name, ABSENT)]

    def adopt(self, names: list[str]) -> None:
        """Take the present values of some attributes into the copy."""
        now = self._read()
        self._copy = {name: value for name, value in self._copy.items() if name not in names}
        self._copy |= {name: now[name] for name in names if name in now}

    def restore(self, kept: Container[str] = ()) -> None:
        if type(self.owner) is not self._class:
            object.__setattr__(self.owner, "__class__", self._class)
        for name in self.changed_names():
            if name not in kept:
                self.put(name, self._copy.get(name, ABSENT))

    def put(self, key: Any, value: Any) -> bool:
        if value is ABSENT:
            del self._read()[key]
        else:
            self._read()[key] = value
        return True

    def _read(self) -> dict[str, Any]:
        return attributes_of(self.owner)


class Globals(Attributes):
    """The dict in which a function looks up its global names."""

    def members(self) -> Iterable[Member]:
        """Leave out the importer, which under pytest leads to all of pytest."""
        return (each for each in super().members() if each[0] not in ("__spec__", "__loader__"))

    def _read(self) -> dict[str, Any]:
        return self.owner


class ClassAttributes(Attributes):
    def put(self, key: Any, value: Any) -> bool:
        try:
            if value is ABSENT:
                type.__delattr__(self.owner, key)
            else:
                type.__setattr__(self.owner, key, value)
        except TypeError:  # an extension's class
            return False
        return True

    def _read(self) -> dict[str, Any]:
        return type.__getattribute__(self.owner, "__dict__").copy()


class Slots(Attributes):
    def put(self, key: Any, value: Any) -> bool:
        slot = slots_of(type(self.owner))[key]
        if value is ABSENT:
            slot.__delete__(self.owner)
        else:
            slot.__set__(self.owner, value)
        return True

    def _read(self) -> dict[str, Any]:
        values = {}
        for name, slot in slots_of(type(self.owner)).items():
            with suppress(AttributeError):
                values[name] = slot.__get__(self.owner)
        return values


class Variable(Attributes):
    """A closure's cell or a context variable, as one attribute without a name."""

    by_name, is_contents = False, True

    def put(self, key: Any, value: Any) -> bool:
        if type(self.owner) is ContextVar:
            if value is not ABSENT:  # only the token of its first `set` could empty it
                self.owner.set(value)
        elif value is ABSENT:
            del self.owner.cell_contents
        else:
            self.owner.cell_contents = value
        return True

    def _read(self) -> dict[Any, Any]:
        owner = self.owner
        try:
            return {None: owner.cell_contents if type(owner) is CellType else owner.get()}
        except (ValueError, LookupError):
            return {}


class Items(Saved):
    """A dict's contents. The base class's methods are used, since a subclass's may do anything."""

    is_contents = True

    def __init__(self, owner: dict[Any, Any]) -> None:
        self.owner = owner
        self._base: Any = OrderedDict if issubclass(type(owner), OrderedDict) else dict
        self._keys, self._values = list(self._base.keys(owner)), list(self._base.values(owner))

    def members(self) -> Iterable[Member]:
        yield from zip(self._keys, self._values, strict=False)
        yield from ((ABSENT, key) for key in self._keys)

    def has_changed(self) -> bool:
        base, owner = self._base, self.owner
        if dict.__len__(owner) != len(self._keys):
            return True
        return bool(self._keys) and not (
            all(map(is_, base.values(owner), self._values))
            and all(map(is_, base.keys(owner), self._keys))
        )

    def restore(self, kept: Container[str] = ()) -> None:
        self._base.clear(self.owner)
        for key, value in zip(self._keys, self._values, strict=True):
            self.put(key, value)

    def put(self, key: Any, value: Any) -> bool:
        if key is not ABSENT:
            self._base.__setitem__(self.owner, key, value)
        return key is not ABSENT


class Elements(Saved):
    """The contents of a list, a deque or a set."""

    is_contents = True

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        kind = type(owner)
        self._base: Any = (
            list if issubclass(kind, list) else set if issubclass(kind, set) else deque
        )
        self._copy = list(self._base.__iter__(owner))

    def members(self) -> Iterable[Member]:
        return enumerate(self._copy)

    def has_changed(self) -> bool:
        if self._base.__len__(self.owner) != len(self._copy):
            return True
        return not all(map(is_, self._base.__iter__(self.owner), self._copy))

    def restore(self, kept: Container[str] = ()) -> None:
        self._base.clear(self.owner)
        (set.update if self._base is set else self._base.extend)(self.owner, self._copy)

    def put(self, key: Any, value: Any) -> bool:
        if self._base is not set:
            self._base.__setitem__(self.owner, key, value)
        return self._base is not set


class Length(Saved):
    """A list that is too long to copy. Appends can still be undone."""

    is_contents = True

    def __init__(self, owner: list[Any]) -> None:
        self.owner, self._length = owner, list.__len__(owner)

    def has_changed(self) -> bool:
        return list.__len__(self.owner) != self._length

    def restore(self, kept: Container[str] = ()) -> None:
        list.__delitem__(self.owner, slice(self._length, None))


def attributes_of(owner: Any) -> dict[str, Any]:
    """Return an object's `__dict__`, or an empty one, without running any code of its class."""
    base: Any = threading.local if issubclass(type(owner), threading.local) else object
    try:
        return base.__getattribute__(owner, "__dict__")
    except (AttributeError, TypeError):
        return {}


def slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    slotted = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return {n: v for own in slotted for n, v in own.items() if type(v) is MemberDescriptorType}
