"""Read the user's source for containers that it caps by hand, without running any of it."""

import ast
import inspect
import operator
import textwrap
import types
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_guard.checks.memory.holders import containers
from lightning_guard.compat.frames import locals_of
from lightning_guard.engine.ops.code_owner import code_owner, names_in

_ADDING = frozenset({"append", "appendleft", "add", "extend", "insert", "heappush"})
_REMOVING = frozenset({"pop", "popleft", "popitem", "remove", "clear", "heappop"})
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


class _Cap(NamedTuple):
    """A container and its limit. `counter` is what a condition compares with that limit."""

    container: ast.expr
    limit: ast.expr
    counter: ast.expr | None = None


def shares_filled(owners: Iterable[Any], names: frozenset[str]) -> dict[int, float]:
    """Return, by `id`, how full the containers are that some objects or generators cap.

    Args:
        names: Only code that mentions one of these is read.
    """
    shares: dict[int, float] = {}
    for owner in owners:
        for code, scope in _scopes(owner, names):
            for cap in _caps_in(code):
                container, limit = _value(cap.container, scope), _value(cap.limit, scope)
                length = _length(container)
                if not (length and type(limit) in (int, float) and length <= limit + 1):
                    continue
                parts = ast.walk(cap.counter) if cap.counter else ()
                counts = (n for part in parts if type(n := _value(part, scope)) is int)
                if cap.counter is None or length in counts:
                    shares[id(container)] = length / max(limit, length)
    return shares


def heeds_capacity(owner: object, name: str) -> bool:
    """Say whether an attribute such as `queue_size` may be meant for the container `name`."""
    methods = (method for method in _methods(type(owner)) if method.__name__ != "__init__")
    uses = [names for method in methods if name in (names := names_in(method.__code__))]
    return not uses or any(containers.CAPACITY.search(each) for names in uses for each in names)


def _methods(kind: type) -> Iterator[types.FunctionType]:
    for cls in kind.__mro__:
        if code_owner(cls.__module__) in ("user", "library"):
            for member in list(vars(cls).values()):
                while type(member) is types.FunctionType:
                    yield member
                    member = vars(member).get("__wrapped__")


@lru_cache(maxsize=256)
def _methods_naming(kind: type, names: frozenset[str]) -> list[types.FunctionType]:
    return [method for method in _methods(kind) if not names.isdisjoint(names_in(method.__code__))]


def _scopes(owner: Any, names: frozenset[str]) -> Iterator[tuple[types.CodeType, dict[str, Any]]]:
    if type(owner) is types.GeneratorType:
        frame, code = owner.gi_frame, owner.gi_code
        if frame and not names.isdisjoint([*code.co_varnames, *code.co_names]):
            yield code, frame.f_globals | locals_of(frame)
    elif type(owner) is types.FunctionType:
        is_users = code_owner(owner.__globals__.get("__name__")) == "user"
        if is_users and not names.isdisjoint(names_in(owner.__code__)):
            yield owner.__code__, owner.__globals__
    else:
        kind: Any = type(owner)
        for method in _methods_naming(kind, names):
            code = method.__code__
            yield code, method.__globals__ | dict.fromkeys(code.co_varnames[:1], owner)


@lru_cache(maxsize=256)
def _caps_in(code: types.CodeType) -> list[_Cap]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return []
    caps: list[_Cap] = []
    for node in ast.walk(tree):
        if isinstance(node, (ast.If, ast.While)):
            caps += _guarded(node)
        elif isinstance(node, (ast.Assign, ast.Delete)):
            caps += _sliced(node)
    return caps


def _guarded(branch: ast.If | ast.While) -> Iterator[_Cap]:
    """Find `if len(x) > n: x.pop(0)` and `if len(x) < n: x.append(y)`."""
    match branch.test:
        case ast.BoolOp(op=ast.And(), values=tests):
            pass
        case only:
            tests = [only]
    for test in tests:
        if not isinstance(test, ast.Compare):
            continue
        others = {ast.unparse(other) for other in tests if other is not test}
        below = isinstance(test.ops[0], (ast.Lt, ast.LtE, ast.NotEq))
        sides = test.left, test.comparators[0]
        for (counter, limit), has_room in ((sides, below), (sides[::-1], not below)):
            blocks = branch.body, branch.orelse
            room, full = blocks if has_room else blocks[::-1]
            overfilled = {ast.unparse(each) for each in _called(full, _ADDING)}
            for container in _added_to(room):
                if ast.unparse(container) not in overfilled and (has_room or not others):
                    yield _Cap(container, limit, counter)
            for container in _taken_from(full):
                # Any other condition may keep it from ever being trimmed.
                if has_room or others <= {ast.unparse(container)}:
                    yield _Cap(container, limit, counter)


def _nodes(block: list[ast.stmt]) -> Iterator[ast.AST]:
    return (node for statement in block for node in ast.walk(statement))


def _called(block: list[ast.stmt], methods: frozenset[str]) -> Iterator[ast.expr]:
    """Yield the containers on which some statements call one of these methods."""
    for node in _nodes(block):
        match node:
            case ast.Call(ast.Attribute(owner, name), arguments) if name in methods:
                yield arguments[0] if name.startswith("heap") and arguments else owner


def _added_to(block: list[ast.stmt]) -> Iterator[ast.expr]:
    yield from _called(block, _ADDING)
    for node in _nodes(block):
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield node.value


def _taken_from(block: list[ast.stmt]) -> Iterator[ast.expr]:
    yield from _called(block, _REMOVING)
    for node in _nodes(block):
        match node:
            case ast.Subscript(value=container, ctx=ast.Del()):
                yield container
            case ast.Assign([ast.Attribute() | ast.Name() as container], value):
                if _has_fewer_items(value, than=container):
                    yield container


def _has_fewer_items(value: ast.expr, than: ast.expr) -> bool:
    match value:
        case ast.List(elts=[]) | ast.Dict(keys=[]):
            return True
        case ast.Subscript(whole, ast.Slice(lower, upper, step)) if lower or upper or step:
            return ast.unparse(whole) == ast.unparse(than)
    return False


def _sliced(statement: ast.Assign | ast.Delete) -> Iterator[_Cap]:
    """Find `x = x[-n:]`, `x = x[:n]`, `del x[:-n]` and `del x[n:]`."""
    target = statement.targets[0]
    container = target.value if isinstance(target, ast.Subscript) else target
    cut = statement.value if isinstance(statement, ast.Assign) else target
    is_its_own = ast.unparse(container) in ast.unparse(cut)
    if is_its_own and isinstance(cut, ast.Subscript) and isinstance(cut.slice, ast.Slice):
        head, tail = cut.slice.upper, cut.slice.lower
        if isinstance(statement, ast.Delete):
            head, tail = tail, head
        if tail is None and head is not None:
            yield _Cap(container, head)
        elif head is None and isinstance(tail, ast.UnaryOp):
            yield _Cap(container, tail.operand)


def _value(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    """Evaluate names, attributes, lengths and arithmetic. Anything else is `None`."""
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name):
            return scope.get(name)
        case (
            ast.Call(func=ast.Name(id="len"), args=[sized])
            | ast.Call(func=ast.Attribute(value=sized, attr="size"), args=[ast.Constant(value=0)])
            | ast.Subscript(ast.Attribute(value=sized, attr="shape"), ast.Constant(value=0))
        ):
            return _length(_value(sized, scope))
        case ast.Attribute(owner, name) | ast.Subscript(owner, ast.Constant(value=str(name))):
            return _member(_value(owner, scope), name)
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            numbers = _value(left, scope), _value(right, scope)
            if all(type(number) in (int, float) for number in numbers):
                return _ARITHMETIC[type(op)](*numbers)
    return None


def _member(owner: Any, name: str) -> Any:
    if issubclass(type(owner), dict):
        return dict.get(owner, name)
    variables = containers.attributes(owner)
    # A property such as `hparams` usually returns a private twin.
    found = variables | variables.get("_buffers", {})
    return found.get(name, found.get(f"_{name}", inspect.getattr_static(owner, name, None)))


def _length(value: Any) -> int | None:
    for base in (*containers.CONTAINERS, Tensor, np.ndarray):
        if issubclass(type(value), base):
            with suppress(TypeError):  # it has no axis
                return base.__len__(value)
    return None
