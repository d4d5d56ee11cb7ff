"""What differs between CUDA, MPS and the CPU, detected by capability."""

import pickle
import random
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

CPU = torch.device("cpu")
"""Comparing with this is several times quicker than reading `device.type`."""


class RandomState(NamedTuple):
    """The global random streams that a step on `device` can draw from."""

    python: Any
    numpy: Any
    host: torch.Tensor
    device: torch.device
    on_device: torch.Tensor | None

    @classmethod
    def capture(cls, device: torch.device, *, only_torch: bool = False) -> "RandomState":
        """Save the streams. Python's and NumPy's take ten times as long as torch's."""
        read = None if device == CPU else _backend_function(device, "get_rng_state")
        python = None if only_torch else random.getstate()
        numpy = None if only_torch else np.random.get_state(legacy=False)
        on_device = read(device) if read else None
        return cls(python, numpy, torch.default_generator.get_state(), device, on_device)

    def has_python_drawn(self) -> bool:
        """Say whether Python's or NumPy's stream has moved on."""
        now = random.getstate(), np.random.get_state(False)
        return pickle.dumps(now) != pickle.dumps((self.python, self.numpy))

    def restore(self) -> None:
        if self.python is not None:
            random.setstate(self.python)
            np.random.set_state(self.numpy)
        torch.set_rng_state(self.host)
        if self.on_device is not None:
            backend = getattr(torch, self.device.type)
            # Setting it, even to what it is, makes cuDNN reseed its dropout.
            if not backend.get_rng_state(self.device).equal(self.on_device):
                backend.set_rng_state(self.on_device, self.device)


def seed_streams(seed: int, device: torch.device) -> None:
    """Seed torch's streams in `RandomState`. `torch.manual_seed` would seed every device."""
    torch.default_generator.manual_seed(seed)
    if seed_device := _backend_function(device, "manual_seed"):
        seed_device(seed)


class DeviceMemory(NamedTuple):
    """Bytes on an accelerator; `None` where its back end does not tell.

    Attributes:
        limit: The most that this process's allocator can get.
        peak: The most that was allocated since the user last reset that counter.
    """

    allocated: int
    reserved: int | None
    limit: int | None
    peak: int | None = None


def device_memory(device: torch.device) -> DeviceMemory | None:
    """Read the allocator's counters without a sync. Return `None` for a device that has none."""
    if allocated := _backend_function(device, "memory_allocated"):
        read_reserved = _backend_function(device, "memory_reserved")
        reserved = read_reserved(device) if read_reserved else None
        peak = _backend_function(device, "max_memory_allocated")
        limit = _allocatable(device, reserved)
        return DeviceMemory(allocated(device), reserved, limit, peak(device) if peak else None)
    if allocated := _backend_function(device, "current_allocated_memory"):  # as MPS spells it
        taken = _backend_function(device, "driver_allocated_memory")
        most = _backend_function(device, "recommended_max_memory")
        return DeviceMemory(allocated(), taken() if taken else None, most() if most else None)
    return None


def _allocatable(device: torch.device, reserved: int | None) -> int | None:
    properties = _backend_function(device, "get_device_properties")
    if properties is None:
        return None
    total: int = properties(device).total_memory
    bounds = [total]
    with suppress(RuntimeError, ValueError):  # not every driver tells
        if reserved is not None and (free := _backend_function(device, "mem_get_info")):
            bounds.append(free(device)[0] + reserved)  # the context and other processes take some
        if share := _backend_function(device, "get_per_process_memory_fraction"):
            bounds.append(int(share(device) * total))
    return min(bounds)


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


def is_capturing(device: torch.device) -> bool:
    """Say whether a CUDA graph is being recorded. Nothing runs then, and a sync is an error."""
    ask = _backend_function(device, "is_current_stream_capturing")
    return ask is not None and ask()


def _make_float64(device: torch.device) -> torch.Tensor:
    return torch.empty(1, dtype=torch.float64, device=device)


def _backend_function(device: torch.device, name: str) -> Callable[..., Any] | None:
    if device.type == "cpu":
        return None
    return getattr(getattr(torch, device.type, None), name, None)


def pinned_bytes() -> int | None:
    """Return the bytes that torch's allocator has page-locked, or `None` if it does not tell."""
    if not torch.cuda.is_initialized():
        return 0
    read = getattr(torch.cuda.memory, "host_memory_stats", None)
    statistics = read() if read else {}
    # The key for "taken from the driver" was renamed from `reserved` to `allocated`.
    return statistics.get("reserved_bytes.current", statistics.get("allocated_bytes.current"))


def is_profiler_recording() -> bool:
    """Say whether a profiler keeps this thread's ops in memory. NVTX and ITT only pass them on."""
    kind = getattr(torch._C._autograd, "_profiler_type", None)
    return kind is not None and kind().name in ("KINETO", "LEGACY")
