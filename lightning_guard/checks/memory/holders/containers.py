"""Read the contents of containers and plain objects without running any of the user's code."""

import builtins
import gc
import random
import re
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import islice, repeat
from operator import is_, is_not
from typing import Any, NamedTuple

from lightning_guard.engine.ops.code_owner import code_owner

Edge = tuple[str | None, Any]
"""An object and the text that leads to it from its owner, if it deserves a path of its own."""

ATOMS = frozenset({str, bytes, int, float, complex, bool, type(None)})
CONTAINERS = (OrderedDict, dict, list, tuple, deque, set, frozenset)
CACHE = type(lru_cache(len))
MOST_NAMED = 16

_LONGEST_SCAN = 2_000_000
_LARGEST_CACHE = 200_000
_CODE = (type, types.ModuleType, types.CodeType)
# Not `max_len` or `max_length`, which usually limit a sequence in a sample.
CAPACITY = re.compile(
    r"capacity|maxlen|max_?(size|items|entries|cached?)|(buffer|cache|memory|queue)_size"
)


class Contents(NamedTuple):
    """Some of a container's items; each stands for `scale` of them."""

    edges: list[Edge]
    length: int
    scale: float = 1.0
    capacity: int | None = None
    hit_rate: float | None = None


def contents(container: Any, base: type, most: int) -> Contents:
    """Return up to `most` items, touching no others: in a forked worker a touch copies a page."""
    size = base.__len__(container)  # type: ignore[attr-defined]
    picked, is_dict = _pick(container, base, size, most), issubclass(base, dict)
    sample = [value for _, value in picked] if is_dict else picked
    has_vacancies = sum(item is None for item in sample) > len(sample) / 8
    if (is_dict or base is list) and has_vacancies and MOST_NAMED < size <= _LONGEST_SCAN:
        return _preallocated(container, base, size, most)
    edges: list[Edge] = []
    for place, item in enumerate(picked):
        if is_dict:
            key, value = item
            named = size <= most and (type(key) is str or (type(key) is int and size <= MOST_NAMED))
            edges += [(None, key), (f"[{key!r:.60}]" if named else None, value)]
        else:
            named = size <= MOST_NAMED and base in (list, tuple)
            edges.append((f"[{place}]" if named else None, item))
    capacity = container.maxlen if base is deque else None
    return Contents(edges, size, size / (len(picked) or 1), capacity)


def values(container: Any, base: Any) -> Iterator[Any]:
    """Iterate over a dict's values, or over any other container's items."""
    return iter(base.values(container)) if issubclass(base, dict) else base.__iter__(container)


def base_of(kind: type) -> Any:
    """Return the built-in container that a type is or derives from, if any."""
    return next((base for base in CONTAINERS if issubclass(kind, base)), None)


def length(value: object) -> int:
    base = base_of(type(value))
    return base.__len__(value) if base else 0


def newest(container: Any, count: int) -> list[Any]:
    """Return the last items, the very last first. A set gives any."""
    base = base_of(type(container))
    if issubclass(base, dict):
        return list(islice(reversed(base.values(container)), count))
    return list(islice(getattr(base, "__reversed__", base.__iter__)(container), count))


def cached(cache: Any, most: int) -> Contents:
    """Return entries of a `functools.lru_cache` or `functools.cache`."""
    info = cache.cache_info()
    parts = []
    if info.currsize <= _LARGEST_CACHE or info.maxsize is None:
        own = (vars(cache), vars(cache).get("__wrapped__"))
        parts = [p for p in gc.get_referents(cache) if not issubclass(type(p), _CODE)]
        parts = [part for part in parts if part is not own[0] and part is not own[1]]
    if info.maxsize is None:  # a plain dict holds the entries
        inner = contents(next(part for part in parts if type(part) is dict), dict, most)
        picked, scale = [item for _, item in inner.edges], inner.scale
    else:  # keys and results alternate, so a run of them is a fair sample
        picked = parts[: 2 * most]
        scale = len(parts) / (len(picked) or 1)
    hit_rate = info.hits / max(info.hits + info.misses, 1)
    return Contents([(None, item) for item in picked], info.currsize, scale, info.maxsize, hit_rate)


def attributes(owner: object) -> dict[str, Any]:
    """Return an instance's dict and slots, past any `__getattr__` or property."""
    found: dict[str, Any] = {}
    kind: Any = type(owner)
    if kind.__dictoffset__:
        found.update(object.__getattribute__(owner, "__dict__"))
    for name, slot in _slots(kind):
        try:
            found[name] = slot.__get__(owner)
        except AttributeError:
            continue
    return found


def hidden_parts(owner: object, most: int) -> list[Edge]:
    """Return what an object of a C type refers to: an iterator's source, a partial's arguments."""
    parts = gc.get_referents(owner)[:most]
    return [(None, part) for part in parts if not issubclass(type(part), _CODE)]


def declared_capacity(variables: dict[str, Any]) -> int | None:
    """Return the size that an object's attributes promise for its buffer.

    >>> declared_capacity({"capacity": 500, "max_length": 128})
    500
    """
    sizes = (
        value
        for name, value in variables.items()
        if type(value) is int and value > 0 and CAPACITY.search(str(name))
    )
    return max(sizes, default=None)


def shallow_size(value: object) -> int:
    """Return `sys.getsizeof`, by the nearest C type: a Python `__sizeof__` may do anything."""
    kind: Any = type(value)
    return _size_method(kind)(value) + (16 if gc.is_tracked(value) else 0)


def is_opaque(value: object) -> bool:
    """Say whether this is an extension's object, which may own any amount of native memory."""
    kind = type(value)
    if kind.__module__ == "builtins":  # also where C types without a dotted name claim to be
        known = hasattr(builtins, kind.__name__) or kind in vars(types).values()
        return not known and not gc.is_tracked(value)
    base = next((cls for cls in kind.__mro__ if "__new__" in vars(cls)), object)
    compiled = type(vars(base)["__new__"]) is types.BuiltinFunctionType
    return compiled and code_owner(base.__module__) in ("library", "user")


def references(value: object) -> int:
    """Count the references to an edge's object, other than the census's own."""
    return max(sys.getrefcount(value) - _OWN_REFERENCES, 1)


def _count_own_references() -> int:
    edges = [(None, object())]
    return next((lambda value: sys.getrefcount(value))(value) for _, value in edges)


_OWN_REFERENCES = _count_own_references()


def _pick(container: Any, base: Any, size: int, most: int) -> list[Any]:
    """Return a sample of the items, which for a dict are pairs."""
    source, kind = container, base
    if issubclass(base, dict):
        kind = type(source := base.items(container))
    if size <= most or base in (set, frozenset):
        return list(islice(kind.__iter__(source), most))
    if base not in (list, tuple):  # indexing its middle is slow or impossible
        forward, backward = kind.__iter__(source), kind.__reversed__(source)
        return [*islice(forward, most // 2), *islice(backward, most // 2)]
    # One from each stretch, at a random offset that no pattern in the items can match.
    offsets = random.Random(0)
    places = (int((n + offsets.random()) * size / most) for n in range(most))
    return [base.__getitem__(container, place) for place in places]


def _preallocated(container: Any, base: Any, size: int, most: int) -> Contents:
    """Count the slots that are not `None` as the items, and all the slots as the capacity."""
    filled = list(islice(filter(partial(is_not, None), values(container, base)), most))
    count = size - sum(map(is_, values(container, base), repeat(None)))
    return Contents([(None, item) for item in filled], count, count / (len(filled) or 1), size)


@lru_cache(maxsize=512)
def _slots(kind: type) -> list[tuple[str, Any]]:
    declaring = (cls for cls in kind.__mro__ if "__slots__" in vars(cls))
    members = (member for cls in declaring for member in vars(cls).items())
    return [(name, slot) for name, slot in members if type(slot) is types.MemberDescriptorType]


@lru_cache(maxsize=512)
def _size_method(kind: type) -> Any:
    methods = (vars(cls).get("__sizeof__") for cls in kind.__mro__)
    return next(method for method in methods if type(method) is types.MethodDescriptorType)
