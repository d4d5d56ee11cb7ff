"""The memory and the time that reruns may take."""

import math
from contextlib import AbstractContextManager
from time import monotonic

import torch
from torch import Tensor

from lightning_guard.compat.devices import device_memory
from lightning_guard.compat.limits import free_memory
from lightning_guard.compat.patching import replaced
from lightning_guard.engine import signals
from lightning_guard.engine.refusals import OutOfMemory, OutOfTime, refuse

SHARE_FOR_COPIES = 0.25
"""Of the free memory, so that the step's own tensors have the rest."""
_RESERVE = 0.05
_LOOKS_PER_ROOM = 16


class Budget:
    """Ends a rerun that is out of time, keeps a signal waiting, or nears a limit on memory.

    A device raises an error when it is full, and recovers. The operating system kills instead.

    Attributes:
        deadline: A reading of `time.monotonic`.
    """

    def __init__(self, deadline: float = math.inf) -> None:
        self.deadline = deadline
        self.room = free_memory()
        self._until_next_look = self.room / _LOOKS_PER_ROOM

    def limited_to(self, seconds: float) -> AbstractContextManager[None]:
        """Bring the deadline forward for a while."""
        return replaced(self, "deadline", min(self.deadline, monotonic() + seconds))

    def check_time(self) -> None:
        if monotonic() > self.deadline:
            refuse(OutOfTime("the time allowed has run out"))
        if signals.is_overdue():
            refuse("a signal arrived")

    def check_memory(self, tensor: Tensor) -> None:
        """Count a tensor's memory, and see now and then whether another like it would fit."""
        if tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested:
            self._until_next_look -= tensor.nbytes
            if self._until_next_look < 0:
                room = free_memory()
                self._until_next_look = room / _LOOKS_PER_ROOM
                if room < max(tensor.nbytes, _RESERVE * self.room):
                    refuse(OutOfMemory("a rerun would come too near the limit on memory"))


def free_on(device: torch.device) -> float:
    """Return the bytes that tensors on a device can still take."""
    memory = device_memory(device)
    return memory.limit - memory.allocated if memory and memory.limit else free_memory()
