"""Parameters that an optimizer holds and that get no gradient."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.engine.host import Host
from lightning_guard.observe.elements import PendingCopy, checksum, gradients_of, request_norms
from lightning_guard.observe.gradient_flow.paths import GradientPath
from lightning_guard.observe.parameters import ParameterIndex
from lightning_guard.observe.update_sample import UpdateSample

_FIRST_PAUSE, _LONGEST_PAUSE = 64, 4096


class WholeOptimizer(NamedTuple):
    """What a step did, in which none of an optimizer's parameters got a gradient.

    Attributes:
        has_loss: The step gave a loss, or runs backward by itself.
        has_backward: A backward pass came before the update.
        is_loss_zero: That pass began with a loss of next to 0.
    """

    has_loss: bool
    has_backward: bool
    is_loss_zero: bool


@dataclass
class MissingGradients:
    """Parameters that have had no gradient for `updates`, and what a few traced steps have shown.

    Attributes:
        undeclared: Those that nothing marks as frozen on purpose.
        have_learnt: Those that have had a gradient before, or may have had one before a resume.
        paths: The way from the loss to each traced parameter that the loss depends on.
        obstacles: For each parameter that could not be traced, the reason.
        is_alone: No parameter of any optimizer gets a gradient.
        whole_optimizer: Is set if they are all that their optimizer holds.
    """

    model: ParameterIndex
    names: list[str]
    undeclared: set[str]
    have_learnt: set[str]
    paths: dict[str, GradientPath] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)
    is_alone: bool = False
    whole_optimizer: WholeOptimizer | None = None
    updates: int = 0


@dataclass
class _Absence:
    """One parameter's time without a gradient.

    Attributes:
        since: The update from which it is counted. After a trace, that lies in the future.
        checksum: Of the weights, since their `grad` has been `None`. With a gradient of zeros,
            decay and momentum would still move them.
    """

    parameter: Tensor
    since: int
    pause: int = _FIRST_PAUSE
    checksum: Tensor | None = None

    def is_edited(self) -> bool:
        """Say whether something other than its optimizer changes it. This is a sync."""
        return self.checksum is not None and not checksum(self.parameter).equal(self.checksum)


class GradientHistory:
    """Counts for how long each parameter of one optimizer has had no gradient.

    A sampled update finds them. From then on every update is tested, because an expert may get a
    gradient only now and then.

    Attributes:
        tested_until: The update up to which the tests have been read.
        traced: What the latest trace has shown, until it is handed to the rules.
    """

    def __init__(self, host: Host, optimizer: Optimizer, patience: int) -> None:
        self.missing: dict[str, _Absence] = {}
        self.have_learnt: set[str] = set()
        self.tested_until = 0
        self.traced: MissingGradients | None = None
        self._host, self.optimizer, self.patience = host, optimizer, patience
        self._tests: list[tuple[int, PendingCopy]] = []

    @property
    def learning(self) -> set[str]:
        return self.have_learnt - self.missing.keys()

    def due(self, update: int) -> dict[str, Tensor]:
        return {name: each.parameter for name, each in self.missing.items() if each.since <= update}

    def test(self, update: int) -> None:
        if gradients := gradients_of(self.due(update)):
            self._tests.append((update, request_norms(self._host, gradients)))

    def add(self, sample: UpdateSample, next_update: int) -> None:
        norms = list(zip(sample.names, sample.norms, strict=True))
        while self._tests and self._tests[0][0] <= sample.update:
            norms += self._tests.pop(0)[1].read().items()
        learning = {name for name, norm in norms if norm != 0}
        self.have_learnt |= learning
        self.tested_until, earlier, self.missing = sample.update, self.missing, {}
        for name, parameter in sample.parameters.items():
            if name not in learning:
                absence = earlier.get(name)
                if absence is None or absence.parameter is not parameter:
                    absence = _Absence(parameter, next_update)
                if name in sample.with_gradient:
                    absence.checksum = None
                elif absence.checksum is None:
                    absence.checksum = checksum(parameter)
                self.missing[name] = absence

    def missing_for(self, updates: int) -> list[str]:
        """Name the parameters that have had no gradient for at least so many updates."""
        first = self.tested_until - updates + 1
        return [name for name, each in self.missing.items() if each.since <= first]

    def take_traced(self) -> MissingGradients | None:
        """Return the latest trace, for the parameters that have had no gradient for `patience`."""
        traced, lasting = self.traced, set(self.missing_for(self.patience))
        if traced is None or not (names := [name for name in traced.names if name in lasting]):
            return None
        length = self.tested_until + 1 - max(self.missing[name].since for name in names)
        unedited = [name for name in names if not self.missing[name].is_edited()]
        self.traced = None
        self.postpone(names)
        whole = traced.whole_optimizer if names == traced.names else None
        traced = replace(traced, names=unedited, updates=length, whole_optimizer=whole)
        return traced if unedited else None

    def postpone(self, names: Iterable[str]) -> None:
        """Stop testing some parameters for a while, which is four times longer each time."""
        for absence in (self.missing[name] for name in names):
            absence.since, absence.checksum = self.tested_until + absence.pause, None
            absence.pause = min(4 * absence.pause, _LONGEST_PAUSE)
