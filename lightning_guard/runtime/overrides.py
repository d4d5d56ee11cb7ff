"""Changes to single objects that are undone on exit. Classes and modules are never patched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

_ABSENT = object()


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """Stand in for a method that must have no effect."""


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadow an attribute on one instance, bypassing its `__setattr__`."""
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
            owner, name = self._place
            return partial, (_call_class_method, owner, name)
        return partial, (self.shadowed,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.wrapper is None:
            return self.__wrapped__(*args, **kwargs)
        return self.wrapper(self.__wrapped__, *args, **kwargs)


def _call_class_method(owner: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(owner), name)(owner, *args, **kwargs)


def _put_back(owner: object, name: str, previous: object) -> None:
    if previous is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = previous
