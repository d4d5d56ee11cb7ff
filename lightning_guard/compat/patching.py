"""Changes to single objects that are undone on exit. Classes are never patched."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

Method = Callable[..., Any]

_ABSENT = object()
_observer: ContextVar[Callable[[object], None] | None] = ContextVar("observer", default=None)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """Stand in for a method that must have no effect."""


@contextmanager
def observed(observer: Callable[[object], None]) -> Iterator[None]:
    """Show each object to `observer` before `replaced` changes it."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadow an attribute on one instance, bypassing its `__setattr__`."""
    if observer := _observer.get():
        observer(owner)
    previous = vars(owner).get(name, _ABSENT)
    vars(owner)[name] = value
    try:
        yield
    finally:
        _put_back(owner, name, previous)


@contextmanager
def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Route one instance's method through `wrapper(original, *args, **kwargs)`.

    Several parts may wrap one method and unwrap it in any order.
    """
    link = _Link(wrapper, owner, name)
    vars(owner)[name] = link
    try:
        yield
    finally:
        link.wrapper = None
        while isinstance(top := vars(owner).get(name), _Link) and top.wrapper is None:
            _put_back(owner, name, top.shadowed)


class _Link:
    def __init__(self, wrapper: Callable[..., Any], owner: object, name: str) -> None:
        self.wrapper: Callable[..., Any] | None = wrapper
        self.shadowed = vars(owner).get(name, _ABSENT)
        self._place = owner, name
        # Under this name `inspect.signature` and Lightning's `is_overridden` see through us.
        self.__wrapped__ = getattr(owner, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Travel as the plain method: a spawned worker may get the Trainer with its dataset."""
        if self.shadowed is _ABSENT:
            return getattr, self._place  # the copy of the owner has no attributes yet
        return partial, (self.shadowed,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.wrapper is None:
            return self.__wrapped__(*args, **kwargs)
        return self.wrapper(self.__wrapped__, *args, **kwargs)


def kept_out_of_copies(owner: object) -> AbstractContextManager[None]:
    """Leave `wrapped` methods out of what `pickle` and `copy` take from an object."""

    def get_state(original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        state = dict(original())
        for name, value in list(state.items()):
            while isinstance(value, _Link):
                state[name] = value = value.shadowed
        return {name: value for name, value in state.items() if value is not _ABSENT}

    return wrapped(owner, "__getstate__", get_state)


def _put_back(owner: object, name: str, previous: object) -> None:
    if previous is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = previous
