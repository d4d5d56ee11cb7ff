"""What a rerun gets in place of loggers, open files, iterators and the like."""

import copy
import inspect
import io
import itertools
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NoReturn

from lightning_guard.compat.patching import do_nothing, replaced
from lightning_guard.engine.refusals import current, refuse
from lightning_guard.engine.rerun.dropped_effects import is_path

_WRITING = frozenset({"write", "writelines", "flush"})
_HARMLESS = frozenset({"name", "mode", "closed", "encoding", "isatty", "writable"})


class StandIn:
    """Gives a rerun other attributes. For other threads, and afterwards, it is the real thing."""

    def __init__(self, real: Any, answer: Callable[[str], Any]) -> None:
        vars(self).update(_real=real, _answer=answer)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        return self._answer(name) if current.is_running else getattr(self._real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self.__getattr__("__setattr__")(name, value)


class Tripwire(StandIn):
    """A stand-in that intercepts special methods too, which Python looks up on the class."""


def _passing_on(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self.__getattr__(name)(*args, **kwargs)


for _name in ("iter", "next", "len", "getitem", "setitem", "contains", "enter", "exit", "call"):
    setattr(Tripwire, f"__{_name}__", _passing_on(f"__{_name}__"))


def stand_in_for(value: Any, place: str) -> Any:
    """Return what a rerun gets for an object whose state cannot be put back."""
    if type(value) is itertools.count and sys.version_info < (3, 14):
        return itertools.count(*value.__reduce__()[1])

    twin = cache(partial(copy.deepcopy, value))  # is made only if the step uses the object

    def call_on_twin(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if any(map(is_path, (*args, *kwargs.values()))):
            refuse_use(value, place)
        return method(*args, **kwargs)

    def answer(name: str) -> Any:
        if _can_be_copied(type(value)):
            member = getattr(twin(), name)
            return partial(call_on_twin, member) if inspect.isroutine(member) else member
        if isinstance(value, io.IOBase) and name in _HARMLESS:
            return getattr(value, name)
        if isinstance(value, io.IOBase) and name in _WRITING and not value.readable():
            return _discard
        refuse_use(value, place)

    return Tripwire(value, answer)


def _can_be_copied(kind: type) -> bool:
    """Native code that can load its own state, as a tokenizer can, holds data and no resource."""
    loads_state = inspect.ismethoddescriptor(getattr(kind, "__setstate__", None))
    return loads_state and not hasattr(kind, "__next__")


def refuse_use(value: Any, place: str) -> NoReturn:
    if is_iterator(value):
        refuse(f"the step draws from an iterator (`{place}`), which cannot be rewound")
    kind = type(value).__name__
    refuse(f"the step uses `{place}`, a {kind} whose state cannot be put back")


def is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__") and not isinstance(value, io.IOBase)


def muted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that does nothing in a rerun."""
    return lambda *args, **kwargs: None if current.is_running else function(*args, **kwargs)


def muted_logger(logger: Any, experiment: Any) -> Any:
    """Return an experiment logger that has its name and folders, and logs nothing."""

    def answer(name: str) -> Any:
        if name == "experiment":
            return experiment
        value = getattr(logger, name)
        return do_nothing if callable(value) else value

    return StandIn(logger, answer)


@contextmanager
def output_muted() -> Iterator[None]:
    """Drop what a rerun prints or gives to `logging`."""
    with ExitStack() as stack:
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) is not None:
                stack.enter_context(replaced(sys, name, _muted_stream(stream)))
        loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
        for handler in {each for logger in loggers for each in getattr(logger, "handlers", ())}:
            handler.addFilter(_is_real)
            stack.callback(handler.removeFilter, _is_real)
        yield


def _muted_stream(stream: Any) -> StandIn:
    return StandIn(stream, lambda name: _discard if name in _WRITING else getattr(stream, name))


def _discard(content: Any = "") -> int:
    return len(content) if isinstance(content, (str, bytes)) else 0


def _is_real(record: logging.LogRecord) -> bool:
    return not current.is_running
