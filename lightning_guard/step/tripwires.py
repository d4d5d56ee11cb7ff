"""Stop a rerun before it does something that cannot be undone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from lightning_guard.runtime.torch_private import Op, TorchDispatchMode, is_collective
from lightning_guard.step.inventory import Slot, is_consumable

_CONSUMING_METHODS = frozenset({"get", "get_nowait", "read", "readline", "readlines", "send"})


class CannotRerun(BaseException):
    """The step cannot run again without a trace; the text says why, as a clause.

    It is no `Exception`, so that a broad `except` in the user's step does not swallow it.
    """


@contextmanager
def iterators_wired(slots: Sequence[Slot]) -> Iterator[None]:
    """Replace iterators and queues with stand-ins that end the rerun when they are drawn from."""
    wired = []
    for holder, key in slots:
        try:
            source = holder[key]
        except LookupError:
            continue
        if is_consumable(source):
            holder[key] = _Tripwire(source, key)
            wired.append((holder, key, source))
    try:
        yield
    finally:
        for holder, key, source in reversed(wired):
            holder[key] = source


def refuse_step(*args: Any, **kwargs: Any) -> NoReturn:
    raise CannotRerun("the step runs an optimizer of its own, whose state cannot be put back")


class _Tripwire:
    def __init__(self, source: object, key: object) -> None:
        self._source = source
        is_named = isinstance(key, str) and key != "cell_contents"
        self._name = f"`{key}`" if is_named else f"a {type(source).__name__}"

    def __iter__(self) -> "_Tripwire":
        return self

    def __next__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CannotRerun(
            f"the step draws from an iterator ({self._name}), which cannot be rewound"
        )

    def __getattr__(self, name: str) -> Any:
        return self.__next__ if name in _CONSUMING_METHODS else getattr(self._source, name)


class NoCollectives(TorchDispatchMode):
    """Ends a rerun that one rank makes alone when it reaches a collective, which would hang."""

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_collective(op):
            raise CannotRerun("the step communicates with other ranks")
        return op(*args, **(kwargs or {}))
