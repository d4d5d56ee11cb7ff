"""Changes to an attribute of one object or module, which are undone on exit."""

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
    link = _Wrapper.over(owner, name, wrapper)
    vars(owner)[name] = link
    try:
        yield
    finally:
        link.switch_off()
        while isinstance(top := vars(owner).get(name), _Wrapper) and top.wrapper is None:
            _put_back(owner, name, top.shadowed)


class _Wrapper(partial[Any]):
    """A `partial`, so that calling it runs no Python code but the wrapper's."""

    wrapper: Method | None
    shadowed: Any
    __wrapped__: Method
    _place: tuple[object, str]

    @classmethod
    def over(cls, owner: object, name: str, wrapper: Method) -> "_Wrapper":
        link = cls(wrapper, original := getattr(owner, name))
        # Under `__wrapped__`, `inspect.signature` and Lightning's `is_overridden` see through us.
        link.wrapper, link.__wrapped__ = wrapper, original
        link.shadowed, link._place = vars(owner).get(name, _ABSENT), (owner, name)
        return link

    def switch_off(self) -> None:
        self.wrapper = None
        self.__setstate__((self.__wrapped__, (), {}, vars(self)))  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        """Travel as the plain method: a spawned worker may get the Trainer with its dataset."""
        if self.shadowed is _ABSENT:
            return getattr, self._place  # the copy of the owner has no attributes yet
        return partial, (self.shadowed,)


def kept_out_of_copies(owner: object) -> AbstractContextManager[None]:
    """Leave `wrapped` methods out of what `pickle` and `copy` take from an object."""

    def get_state(original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        state = dict(original())
        for name, value in list(state.items()):
            while isinstance(value, _Wrapper):
                state[name] = value = value.shadowed
        return {name: value for name, value in state.items() if value is not _ABSENT}

    return wrapped(owner, "__getstate__", get_state)


def _put_back(owner: object, name: str, previous: object) -> None:
    if previous is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = previous
