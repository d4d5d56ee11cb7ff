"""Find hand-written accumulation whose windows differ in length while the divisor does not."""

from torch import Tensor

from lightning_guard.checks.gradient import messages
from lightning_guard.checks.gradient.verdict import Verdict
from lightning_guard.compat.autograd import last_divisor


class Windows:
    """Counts the backward passes of each update, and reads what their losses were divided by.

    Attributes:
        length: How many passes the latest update had.
    """

    def __init__(self) -> None:
        self.length = 0
        self._divisors: list[float] = []
        self._matched: set[float] = set()

    def add_pass(self, loss: Tensor) -> None:
        self._divisors.append(last_divisor(loss))

    def end_update(self) -> Verdict | None:
        """Return an alarm if a divisor that has fitted one update does not fit this one."""
        divisors, self.length, self._divisors = set(self._divisors), len(self._divisors), []
        if len(divisors) != 1 or (divisor := divisors.pop()) < 2:
            return None
        if divisor == self.length:
            self._matched.add(divisor)
        elif divisor in self._matched:
            count = f"{self.length} batch" + "es" * (self.length > 1)
            return messages.UNEQUAL_WINDOWS(
                divisor=divisor, count=count, share=self.length / divisor
            )
        return None
