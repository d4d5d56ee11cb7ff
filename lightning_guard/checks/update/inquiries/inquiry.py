"""What the inquiries have in common."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer

from lightning_guard.checks.update.verdict import Verdict
from lightning_guard.checks.update.weights.follower import Follower
from lightning_guard.compat.compiled import CompiledCode
from lightning_guard.engine.host import Host


class Inquiry(ABC):
    """Gets the events of one batch after another, until it is over.

    Attributes:
        names: The resting parameters that it is about.
    """

    def __init__(self, host: Host, compiled: CompiledCode, follower: Follower) -> None:
        self.follower, self.is_over = follower, False
        self.names: list[str] = []
        self.verdicts: list[Verdict] = []
        self._host, self._compiled = host, compiled

    @abstractmethod
    def batch_started(self, batch: Any, batch_idx: int, watching: ExitStack) -> None:
        """`watching` is closed when the batch ends."""

    def step_ended(self, output: Any) -> None:  # noqa: B027
        """Take what the step has returned."""

    @abstractmethod
    def before_update(self, optimizer: Optimizer) -> None: ...

    @abstractmethod
    def batch_ended(self) -> None: ...
