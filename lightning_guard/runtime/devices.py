"""What differs between CUDA, MPS and the CPU, detected by capability."""

import ctypes
import random
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch


class RandomState(NamedTuple):
    """The global random streams that a step on `device` can draw from."""

    python: Any
    numpy: Any
    host: torch.Tensor
    device: torch.device
    on_device: torch.Tensor | None

    @classmethod
    def capture(cls, device: torch.device) -> "RandomState":
        read = _backend_function(device, "get_rng_state")
        on_device = read(device) if read else None
        return cls(random.getstate(), _numpy_state(), torch.get_rng_state(), device, on_device)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.host)
        write = _backend_function(self.device, "set_rng_state")
        if write and self.on_device is not None:
            write(self.on_device, self.device)


_MT19937_BYTES = 625 * 4
_last_numpy_state: tuple[bytes, Any] = (b"", None)


def _numpy_state() -> Any:
    """Return `np.random.get_state()`, which is slow, from a cache while nothing has been drawn."""
    global _last_numpy_state
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    raw = ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
    # A spare normal deviate can be used up without the generator moving.
    if raw != _last_numpy_state[0] or _last_numpy_state[1]["has_gauss"]:
        _last_numpy_state = raw, np.random.get_state(legacy=False)
    return _last_numpy_state[1]


class DeviceMemory(NamedTuple):
    """Bytes on an accelerator; `None` where its back end does not tell."""

    allocated: int
    reserved: int | None
    limit: int | None


def device_memory(device: torch.device) -> DeviceMemory | None:
    """Read the allocator's counters without a sync. Return `None` for a device that has none."""
    if allocated := _backend_function(device, "memory_allocated"):
        reserved = _backend_function(device, "memory_reserved")
        properties = _backend_function(device, "get_device_properties")
        return DeviceMemory(
            allocated(device),
            reserved(device) if reserved else None,
            properties(device).total_memory if properties else None,
        )
    if allocated := _backend_function(device, "current_allocated_memory"):  # as MPS spells it
        reserved = _backend_function(device, "driver_allocated_memory")
        limit = _backend_function(device, "recommended_max_memory")
        return DeviceMemory(
            allocated(), reserved() if reserved else None, limit() if limit else None
        )
    return None


@cache
def supports(device: torch.device, probe: Callable[[torch.device], object]) -> bool:
    """Say whether `probe`, a tiny use of some kernel, runs on the device."""
    try:
        probe(device)
    except (RuntimeError, TypeError):  # NotImplementedError is a RuntimeError
        return False
    return True


def widest_dtype(device: torch.device) -> torch.dtype:
    """Return float64 where the device has it, and float32 elsewhere (MPS)."""
    return torch.float64 if supports(device, _make_float64) else torch.float32


def _make_float64(device: torch.device) -> torch.Tensor:
    return torch.empty(1, dtype=torch.float64, device=device)


def _backend_function(device: torch.device, name: str) -> Callable[..., Any] | None:
    if device.type == "cpu":
        return None
    return getattr(getattr(torch, device.type, None), name, None)
