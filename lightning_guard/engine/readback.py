"""Reading a few numbers from an accelerator without making the host wait for it."""

import torch
from torch import Tensor


class HostCopy:
    """A copy that is queued behind the device's work. A back end without events copies at once."""

    def __init__(self, tensor: Tensor) -> None:
        backend = None if tensor.is_cpu else getattr(torch, tensor.device.type, None)
        self._done = backend.Event() if backend and hasattr(backend, "Event") else None
        self._copy = tensor.to("cpu", non_blocking=self._done is not None)
        if self._done is not None:
            self._done.record()

    @property
    def has_arrived(self) -> bool:
        return self._done is None or self._done.query()

    def read(self) -> list[float]:
        """Return the numbers, and wait for them if they have not arrived."""
        if self._done is not None and not self._done.query():
            self._done.synchronize()
        return self._copy.tolist()


class Passenger:
    """Numbers that wait on the device for a transfer that a step makes anyway.

    Attributes:
        scalars: What to take along; the carrier then sets `values`.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.scalars = tensor.unbind()
        self.values: list[float] | None = None

    @property
    def has_arrived(self) -> bool:
        return self.values is not None

    def read(self) -> list[float]:
        """Return the numbers, by a transfer of their own if none has taken them."""
        return self._tensor.cpu().tolist() if self.values is None else self.values
