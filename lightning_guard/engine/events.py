"""The events that a host sends while it trains or evaluates."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.engine.step import Step
from lightning_guard.findings.fields import Phase


class DropUpdate(BaseException):
    """A handler of the gradients raises this to keep the optimizer from changing anything."""


class Listener:
    """The events of a run, in about the order in which they come.

    A listener gets only the events that its own class defines.

    Attributes:
        drops_updates: It may raise `DropUpdate`.
        handles_failures: It still needs its events after its check has failed, and so calls
            `Runner.safely` itself.
    """

    drops_updates = handles_failures = False

    @property
    def has_judged(self) -> bool:
        """Whether it has seen enough of the run to have caught a fault."""
        return True

    @property
    def cannot_judge(self) -> bool:
        """Whether something in this run keeps it from ever judging, as its `remark` says."""
        return False

    @property
    def remark(self) -> str:
        """Sentences for the verdict on the run."""
        return ""

    def handles(self, event: str) -> bool:
        return getattr(type(self), event) is not getattr(Listener, event)

    def close(self) -> None:
        """Take off any hooks, because no more events will come."""

    def resumed(self, batches: int, updates: int) -> None:
        """A pause is over. The arguments count the batches and the updates that it left out."""

    def loader_opened(self, loader: Any) -> None: ...

    def phase_changed(self, phase: Phase) -> None:
        """Training pauses for validation, or goes on. The phase's loaders have not started yet."""

    def training_started(self) -> None: ...

    def epoch_started(self) -> None: ...

    def batch_moving(self, batch: Any) -> None:
        """A batch is about to leave the CPU."""

    def batch_started(self, batch: Any, batch_idx: int) -> None:
        """With several ranks, the batch is `None` on one that has none and runs no step."""

    def step_started(self, step: Step, batch: Any) -> None:
        """A step of any phase is next. LBFGS runs several for one batch."""

    def step_raised(self, step: Step, error: BaseException) -> None: ...

    def step_ended(self, step: Step, output: Any) -> None: ...

    def before_backward(self, loss: Tensor) -> None:
        """Inside a step that runs backward itself, the loss is not scaled yet."""

    def after_backward(self) -> None:
        """No code of the user's has seen the gradients yet."""

    def gradients_exposed(self) -> None:
        """The user's code runs next and may fail on a NaN gradient. This may raise `DropUpdate`."""

    def gradients_ready(self, optimizer: Optimizer) -> None:
        """An update is next, but the user's hooks may still edit its gradients."""

    def before_update(self, optimizer: Optimizer, is_final: bool) -> None:
        """Only clipping comes before the update. Unless `is_final`, the user's code does it."""

    def gradients_final(self, optimizer: Optimizer) -> None:
        """The user's own clipping has run."""

    def batch_ended(self, batch: Any) -> None: ...

    def evaluation_started(self) -> None: ...

    def evaluation_batch_started(self, batch_idx: int, loader_idx: int) -> None: ...

    def value_logged(self, name: str, value: Any) -> None:
        """An evaluation step has logged a value."""

    def evaluation_batch_ended(self, batch: Any, loader_idx: int) -> None: ...

    def evaluation_ended(self) -> None: ...

    def epoch_ended(self) -> None: ...

    def training_ended(self) -> None: ...

    def run_ended(self, error: BaseException | None) -> None:
        """With an error, this may come twice."""


_NAMES = list(vars(Listener))
EVENTS = _NAMES[_NAMES.index("resumed") : _NAMES.index("run_ended") + 1]
BATCH_EVENTS = frozenset(_NAMES[_NAMES.index("batch_moving") : _NAMES.index("batch_ended") + 1])
