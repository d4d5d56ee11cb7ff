"""Parameters that an optimizer holds and that get no gradient."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lightning_guard.checks.update.weights.look import Look
from lightning_guard.checks.update.weights.sample import Numbers, PendingNorms, gradients_of
from lightning_guard.engine.host import Host

_FIRST_PAUSE, _LONGEST_PAUSE = 64, 4096


@dataclass
class Rest:
    """A parameter's time without a gradient.

    Attributes:
        since: From this update on, each is tested. It lies ahead while the rest is excused.
        weights: Its sampled elements when the rest began.
    """

    parameter: Tensor
    since: int
    weights: Numbers
    pause: int = _FIRST_PAUSE
    is_edited: bool = False


class Rests:
    """A look finds them. From then on every update is tested, since an expert may rest for long.

    Attributes:
        has_learnt: The parameters that have had a gradient in this run.
        tested_until: The update up to which the tests have been read.
    """

    def __init__(self, host: Host) -> None:
        self.by_name: dict[str, Rest] = {}
        self.has_learnt: set[str] = set()
        self.tested_until = 0
        self._host = host
        self._tests: list[tuple[int, PendingNorms]] = []

    @property
    def learning(self) -> set[str]:
        return self.has_learnt - self.by_name.keys()

    def test(self, update: int) -> None:
        due = {name: rest.parameter for name, rest in self.by_name.items() if rest.since <= update}
        if gradients := gradients_of(due):
            self._tests.append((update, PendingNorms.of(self._host, gradients)))

    def enter(self, look: Look, next_update: int) -> None:
        woken = {name for name, norm in zip(look.names, look.norms, strict=True) if norm != 0}
        while self._tests and self._tests[0][0] <= look.update:
            woken.update(name for name, norm in self._tests.pop(0)[1].read().items() if norm != 0)
        self.has_learnt |= woken
        self.tested_until, earlier, self.by_name = look.update, self.by_name, {}
        for row, (name, parameter) in enumerate(look.parameters.items()):
            if name not in woken:
                rest = earlier.get(name)
                if rest is None or rest.parameter is not parameter:
                    rest = Rest(parameter, next_update, look.before[row].copy())
                # Decay and momentum move a weight whose gradient is zeros, but only in the update.
                is_still = np.array_equal(look.before[row], look.after[row])
                rest.is_edited = is_still and not np.array_equal(look.before[row], rest.weights)
                self.by_name[name] = rest

    def length(self, name: str) -> int:
        rest = self.by_name.get(name)
        return self.tested_until - rest.since + 1 if rest else 0

    def lasting(self, updates: int) -> dict[str, Rest]:
        return {name: rest for name, rest in self.by_name.items() if self.length(name) >= updates}

    def excuse(self, name: str) -> None:
        """Leave a parameter alone, for longer each time."""
        if rest := self.by_name.get(name):
            rest.since, rest.pause = (
                self.tested_until + rest.pause,
                min(4 * rest.pause, _LONGEST_PAUSE),
            )
