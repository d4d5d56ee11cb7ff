"""One call of the user's step, which can be made again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_guard.compat.patching import do_nothing


class Observer:
    """Follows a rerun, in which no optimizer changes a weight."""

    def on_loss(self, loss: Tensor) -> float | None:
        """Return what to multiply the loss by for backward. `None` skips that, where it can."""
        return 1.0

    def on_gradients(self) -> None:
        """A backward pass has ended."""

    def on_update(self, optimizer: Optimizer | None) -> None:
        """An optimizer would step now. `None` stands for the loop's, after the step."""

    def on_logged(self, name: str, value: Any) -> None:
        """An evaluation step has logged a value."""

    def on_output(self, output: Any) -> None:
        """The step has returned."""


class LossCollector(Observer):
    """Keeps the losses of a rerun. Backward runs on them times `factor`, if there is one."""

    def __init__(self, factor: float | None, on_update: Callable[..., None] = do_nothing) -> None:
        self.losses: list[Tensor] = []
        self._factor, self._on_update = factor, on_update

    def on_loss(self, loss: Tensor) -> float | None:
        self.losses.append(loss.detach())
        return self._factor

    def on_update(self, optimizer: Optimizer | None) -> None:
        self._on_update(optimizer)


@dataclass
class Step(ABC):
    """A host's way to call the user's code. Only a sandbox may run it.

    Attributes:
        others: The arguments that follow the batch.
        hooks: How far the user's hooks after the backward pass are run too.
        may_ignore_batch: The function may take its samples from the loop that defines it.
        updates_made: How many updates the real step has made, whose count a rerun takes back.
    """

    module: nn.Module
    name: str = "training_step"
    others: tuple[Any, ...] = ()
    hooks: Literal["none", "after_backward", "before_update"] = "none"
    updates_made: int = 0
    may_ignore_batch: ClassVar[bool] = False

    @property
    def is_training(self) -> bool:
        return self.name == "training_step"

    @property
    @abstractmethod
    def updates_itself(self) -> bool:
        """Whether it runs backward and the optimizers."""

    @property
    @abstractmethod
    def draws_batches(self) -> bool:
        """Whether it is handed an iterator in place of a batch."""

    @property
    @abstractmethod
    def is_sharded(self) -> bool: ...

    @property
    @abstractmethod
    def real_steps(self) -> int | None:
        """How many training steps the host has run, if there is a host."""

    @property
    @abstractmethod
    def is_stopping(self) -> bool:
        """Whether the loop has been asked to stop."""

    @abstractmethod
    def run(self, batch: Any, observer: Observer) -> None: ...

    def last_drawn_batch(self) -> Any:
        """Return what a step that draws its batches took last, if the host knows."""
        return None

    @abstractmethod
    def roots(self) -> list[Any]:
        """Return the objects besides the module that `run` and `isolated` may change."""

    @abstractmethod
    def isolated(self) -> AbstractContextManager[None]:
        """Keep a rerun from the host's loggers and checkpoints, and from DDP."""

    @abstractmethod
    def without_autocast(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def setting(self) -> dict[str, Any]:
        """Return the entries of a bundle from which the host can be made again."""


def loss_of(output: Any) -> Tensor | None:
    """Return the loss from what a training step returned."""
    if isinstance(output, Tensor):
        return output
    loss = output.get("loss") if isinstance(output, Mapping) else None
    return loss if isinstance(loss, Tensor) else None
