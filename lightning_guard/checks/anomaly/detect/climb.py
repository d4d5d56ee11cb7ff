"""Follow one optimizer's loss and the size of its weights, from which divergence is judged."""

from collections import deque
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_guard.checks.anomaly.detect.curve import STEPS_HIGH, Curve, Point
from lightning_guard.checks.anomaly.fault import Diverged
from lightning_guard.engine.host import Host
from lightning_guard.engine.readback import QueuedCopy
from lightning_guard.engine.tensors.norms import Norms, measure, stacked

UPDATES_PER_WEIGHING = 100

_MOST_WEIGHINGS = 40
_CALM_STEPS_TO_RECOVER = 20


class Weighing(NamedTuple):
    """The parameters' norms before the update of one step."""

    step: int
    parameters: list[Tensor]
    pending: QueuedCopy

    def norms(self, module: nn.Module) -> dict[str, float]:
        """Return them under their present names, which pruning and parametrizations change."""
        names: dict[Tensor, str] = {
            parameter: name for name, parameter in module.named_parameters()
        }
        pairs = zip(self.parameters, self.pending.read(), strict=True)
        return {names[parameter]: norm for parameter, norm in pairs if parameter in names}


class Climb:
    """Costs a pass over the weights now and then, and no sync.

    Attributes:
        onset: The weighing at the first of the high losses.
        diverged: Is set from a finding until the loss has come down again.
    """

    def __init__(self, host: Host, optimizer: Optimizer) -> None:
        self.curve, self.optimizer = Curve(), optimizer
        self.weighings: deque[Weighing] = deque(maxlen=_MOST_WEIGHINGS)
        self.onset: Weighing | None = None
        self.diverged: Diverged | None = None
        self.parameters: dict[str, Tensor] = {}
        self._host, self._updates, self._last_high = host, 0, 0

    def add(self, step: int, loss: float, parameters: dict[str, Tensor]) -> bool:
        """Note an update that is about to be made, and return whether to test for divergence."""
        curve, rate = self.curve, self.optimizer.param_groups[0].get("lr")
        self.parameters = parameters
        self.add_idle(step, loss, rate)
        if self.diverged is not None:
            self._last_high = self._updates if curve.streak else self._last_high
            if self._updates - self._last_high > _CALM_STEPS_TO_RECOVER:
                self.diverged = None
            return False
        # Small weights grow fast at first, and no more than about double as the updates do.
        if self._updates.bit_count() == 1 or 0 < curve.streak <= STEPS_HIGH:
            self.weighings.append(self.weigh(step))
        elif self._updates % UPDATES_PER_WEIGHING == 0:
            self.weighings.append(self.weigh(step, with_sparse=False))
        if not curve.streak:
            return False
        self._last_high = self._updates
        if curve.streak == 1:
            self.onset = self.weighings[-1]
        curve.accept_lasting_rise()
        return curve.is_suspect

    @property
    def idle_updates(self) -> int:
        """How many of the next updates need no weighing, if their losses are not high."""
        if self.diverged is not None or self.curve.streak:
            return 0
        updates = self._updates
        return min(2 ** updates.bit_length() - updates - 1, (-updates - 1) % UPDATES_PER_WEIGHING)

    def add_idle(self, step: int, loss: float, rate: Any) -> None:
        self.curve.add(Point(step, loss, None if isinstance(rate, Tensor) else rate))
        self._updates += 1

    def weigh(self, step: int, *, with_sparse: bool = True) -> Weighing:
        # A pass over a sparse table would cost more than many steps.
        chosen = {
            name: p
            for name, p in self.parameters.items()
            if p.requires_grad
            and not is_lazy(p)
            and (with_sparse or not getattr(p.grad, "is_sparse", 0))
        }
        reading = Norms([], [])
        with self._host.outputs.tolerating("could not measure the weights"):
            reading = measure(chosen)
        tensors = [chosen[name] for name in reading.names]
        return Weighing(step, tensors, QueuedCopy(stacked(reading.norms, self._host.device)))

    def go_back_to(self, step: int, now: int) -> None:
        """Forget what a rollback has undone."""
        self.curve.go_back_to(step)
        self.weighings.clear()
        self.weighings.append(self.weigh(now))
        self.onset = self.diverged = None
