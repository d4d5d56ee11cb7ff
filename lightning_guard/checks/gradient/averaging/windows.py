"""Find updates that have fewer or more batches than their losses are divided by."""

from torch import Tensor

from lightning_guard.checks.gradient.verdict import GradientVerdict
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

    def end_update(self) -> GradientVerdict | None:
        """Return an alarm if a divisor that has fitted one update does not fit this one."""
        divisors, self.length, self._divisors = set(self._divisors), len(self._divisors), []
        if len(divisors) != 1 or (divisor := divisors.pop()) < 2:
            return None
        if divisor == self.length:
            self._matched.add(divisor)
        elif divisor in self._matched:
            count = f"{self.length} batch" + "es" * (self.length > 1)
            return GradientVerdict(
                "wrong_scale",
                f"Every loss is divided by {divisor:g}, but this update has added up {count}, so "
                f"its gradient is {self.length / divisor:.0%} of their mean.",
                "Count batches across epochs when you decide to step, or divide by the number of "
                "batches that the update really has.",
            )
        return None


def short_window(batches: int, accumulation: int) -> GradientVerdict:
    """Judge an epoch whose batches do not fill its last update."""
    short = batches % accumulation
    share = f"{short / accumulation:.0%}"
    if batches < accumulation:
        return GradientVerdict(
            "short_window",
            f"The epoch has {short} of the {accumulation} batches that `accumulate_grad_batches` "
            f"asks for. Lightning updates at the end of each epoch, so every update has {share} of "
            "the planned batches and of their mean gradient.",
            f"Lower `accumulate_grad_batches` to {short} at most, or make the epoch longer.",
        )
    return GradientVerdict(
        "short_window",
        f"The epoch's last optimizer step had {short} of {accumulation} batches, and Lightning "
        f"still divides by {accumulation}, so its gradient is {share} of the mean.",
        "If that matters, add `ExactAccumulation()` to the callbacks.",
        severity="note",
    )
