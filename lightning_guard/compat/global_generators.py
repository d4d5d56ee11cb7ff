"""The state of Python's and NumPy's global generators, quickly enough for every step.

Exporting either takes longer than a small model's gradient test, and most steps draw from neither.
So a generator's raw memory is compared first, and the last export is reused while it is the same.
"""

import ctypes
import random
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

_MT19937_BYTES = 625 * 4


class _Export:
    def __init__(self, export: Callable[[], Any], address: int, size: int) -> None:
        self._export = export
        self._memory = (ctypes.c_char * size).from_address(address)
        self._raw = b""
        self.last: Any = None

    def current(self, *, refresh: bool) -> Any:
        raw = self._memory.raw
        if refresh or raw != self._raw:
            self._raw, self.last = raw, self._export()
        return self.last


_PYTHON_GENERATOR: Any = random.getstate.__self__  # type: ignore[attr-defined]
_PYTHON = _Export(
    random.getstate,
    id(_PYTHON_GENERATOR) + object.__basicsize__,  # past the reference count
    random.Random.__mro__[1].__basicsize__ - object.__basicsize__,
)


def python_state() -> Any:
    """Return `random.getstate()`."""
    # A spare normal deviate can be used up without the generator moving.
    return _PYTHON.current(refresh=_PYTHON.last is not None and _PYTHON.last[2] is not None)


def numpy_state() -> Any:
    """Return `np.random.get_state(legacy=False)`."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    export = _numpy_export(generator)
    return export.current(refresh=export.last is not None and bool(export.last["has_gauss"]))


@lru_cache(maxsize=1)  # which also keeps the generator's memory alive
def _numpy_export(generator: Any) -> _Export:
    address = generator.ctypes.state_address
    return _Export(lambda: np.random.get_state(legacy=False), address, _MT19937_BYTES)
