"""Read the user's epoch hooks for containers that they empty, without running any of them."""

import dis
import inspect
import re
import types
from collections.abc import Iterable, Iterator

from lightning_guard.engine.ops.code_owner import BUILT_IN, code_owner

_BOUNDARY_HOOK = re.compile(r"on_(train|validation|test|predict)(_epoch)?_(start|end)")
_EMPTYING_METHODS = frozenset({"clear", "reset"})
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
_ENDS_A_STATEMENT = ("STORE_", "DELETE_", "POP_")


def emptied_between_epochs(owners: Iterable[object]) -> frozenset[str]:
    """Return the attributes and globals that epoch hooks of these objects clear or make anew."""
    names: set[str] = set()
    for kind in map(type, owners):
        for hook in filter(_BOUNDARY_HOOK.fullmatch, dir(kind)):
            for code in _code_of(kind, hook):
                helpers = (each for name in code.co_names for each in _code_of(kind, name))
                names.update(*map(_emptied_by, (code, *helpers)))
    return frozenset(names)


def _code_of(kind: type, name: str) -> Iterator[types.CodeType]:
    member = inspect.getattr_static(kind, name, None)
    if isinstance(member, types.FunctionType) and code_owner(member.__module__) not in BUILT_IN:
        yield inspect.unwrap(member).__code__


def _emptied_by(code: types.CodeType) -> Iterator[str]:
    statement: list[dis.Instruction] = []
    is_fresh = False
    for step in dis.get_instructions(code):
        loaded = [each.argval for each in statement if each.opname in _LOADS]
        if step.opname in ("STORE_ATTR", "STORE_GLOBAL"):
            variables = _variables_in(statement)
            # The later targets of `a, b = [], []` have no value of their own.
            if step.opname == "STORE_GLOBAL" or len(statement) > 1:
                is_fresh = variables <= (step.opname == "STORE_ATTR") and step.argval not in loaded
            if is_fresh:
                yield step.argval
        elif step.opname in ("STORE_SUBSCR", "STORE_SLICE"):
            if statement and _is_empty_literal(statement[0]) and _variables_in(statement) <= 1:
                yield from loaded[-1:]
        elif step.opname == "DELETE_SUBSCR":
            if _is_whole_slice(statement):
                yield from loaded[-1:]
        elif step.opname == "DELETE_ATTR":
            yield step.argval
        elif step.opname in _LOADS and step.argval in _EMPTYING_METHODS:
            yield from loaded[-2:] if loaded[-1:] == ["values"] else loaded[-1:]
        if step.opname.startswith(_ENDS_A_STATEMENT):
            statement = []
        elif step.opname not in ("RESUME", "NOP", "COPY_FREE_VARS"):
            statement.append(step)


def _variables_in(statement: list[dis.Instruction]) -> int:
    """Count the loads of variables, each of which may carry the old items into the new value."""
    return sum(each.opname.count("LOAD_FAST") + (each.opname == "LOAD_DEREF") for each in statement)


def _is_empty_literal(step: dis.Instruction) -> bool:
    return step.opname in ("BUILD_LIST", "BUILD_MAP") and step.arg == 0


def _is_whole_slice(statement: list[dis.Instruction]) -> bool:
    last = [each.argval for each in statement[-3:]]
    return last == [None, None, 2] or last[-1:] == [slice(None)]  # a constant since Python 3.14
