"""The state of NumPy's global generator, quickly enough for every step.

Exporting it takes longer than a small model's gradient test, and most steps do not draw from it.
So the state at the address that NumPy publishes is compared first, and the last export is reused
while that is the same.
"""

import ctypes
from functools import lru_cache
from typing import Any

import numpy as np

_MT19937_BYTES = 625 * 4


def numpy_state() -> Any:
    """Return `np.random.get_state(legacy=False)`."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    return _export_of(generator).current()


class _Export:
    def __init__(self, generator: Any) -> None:
        self._generator = generator  # whose memory must stay alive
        address = generator.ctypes.state_address
        self._memory = (ctypes.c_char * _MT19937_BYTES).from_address(address)
        self._raw = b""
        self._last: Any = None

    def current(self) -> Any:
        raw = self._memory.raw
        # A spare normal deviate can be used up without the generator moving.
        if raw != self._raw or self._last["has_gauss"]:
            self._raw, self._last = raw, np.random.get_state(legacy=False)
        return self._last


_export_of = lru_cache(maxsize=1)(_Export)
