"""How much a step takes on a device, beyond what stays allocated between steps."""

from collections import deque

from lightning_guard.compat.devices import DeviceMemory
from lightning_guard.compat.limits import Usage


class StepPeak:
    """Learns it from the allocator's peak counter, which is the user's and so is never reset.

    The counter may stem from long ago, such as a search for the batch size. It speaks for the
    present steps only when it moves, and under a leak they move it again and again. Until then the
    best figure is what is allocated just before backward.
    """

    def __init__(self) -> None:
        self._counter: int | None = None
        self._moves: deque[int] = deque(maxlen=8)
        self._before_backward = 0
        self._activations: deque[int] = deque([0], maxlen=8)

    def note_before_backward(self, device: DeviceMemory) -> None:
        self._before_backward = max(self._before_backward, device.allocated)

    def usage(self, device: DeviceMemory, limit: int) -> Usage:
        """Take in a reading between two steps."""
        if self._before_backward:
            self._activations.append(max(self._before_backward - device.allocated, 0))
            self._before_backward = 0
        at_most = (device.peak or 0) - device.allocated
        if at_most > 0 and self._counter not in (None, device.peak):
            self._moves.append(at_most)
        self._counter = device.peak
        # The largest move may have been a one-off.
        recurring = sorted(self._moves)[-2] if len(self._moves) > 1 else 0
        if at_most > 0:
            recurring = min(recurring, at_most)
        transient = max(recurring, *self._activations)
        doubt = max(at_most - transient, 0)
        return Usage(
            "the device's memory", "device", None, limit, device.allocated, transient, doubt
        )
