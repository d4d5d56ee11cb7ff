"""Changes to single objects that are undone on exit. Classes and modules are never patched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
    link = _Link(wrapper, getattr(owner, name), vars(owner).get(name, _ABSENT))
    vars(owner)[name] = link
    try:
        yield
    finally:
        link.wrapper = None
        while isinstance(top := vars(owner).get(name), _Link) and top.wrapper is None:
            _put_back(owner, name, top.shadowed)


class _Link:
    def __init__(
        self, wrapper: Callable[..., Any], original: Callable[..., Any], shadowed: object
    ) -> None:
        self.wrapper: Callable[..., Any] | None = wrapper
        self.shadowed = shadowed
        # Under this name `inspect.signature` and Lightning's `is_overridden` see through us.
        self.__wrapped__ = original

    def __getstate__(self) -> dict[str, Any]:
        """Travel as a plain call: a spawned worker may get the Trainer with its dataset."""
        return vars(self) | {"wrapper": None}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.wrapper is None:
            return self.__wrapped__(*args, **kwargs)
        return self.wrapper(self.__wrapped__, *args, **kwargs)


def _put_back(owner: object, name: str, previous: object) -> None:
    if previous is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = previous
