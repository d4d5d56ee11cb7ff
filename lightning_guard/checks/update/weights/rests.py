"""Parameters that an optimizer holds and that get no gradient."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from lightning_guard.engine.host import Host
from lightning_guard.observe.elements import PendingNorms, checksum, gradients_of
from lightning_guard.observe.update_sample import Look

_FIRST_PAUSE, _LONGEST_PAUSE = 64, 4096


@dataclass
class Rest:
    """A parameter's time without a gradient.

    Attributes:
        since: From this update on, each is tested. It lies ahead while the rest is excused.
        mark: Its checksum, from a time since which its `grad` has been `None`. With a gradient of
            zeros, decay and momentum still move it.
    """

    parameter: Tensor
    since: int
    pause: int = _FIRST_PAUSE
    mark: Tensor | None = None

    def is_edited(self) -> bool:
        """Say whether it is trained by other means than its optimizer's. This is a sync."""
        return self.mark is not None and not checksum(self.parameter).equal(self.mark)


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

    def is_testing(self, update: int) -> bool:
        return any(rest.since <= update for rest in self.by_name.values())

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
        for name, parameter in look.parameters.items():
            if name not in woken:
                rest = earlier.get(name)
                if rest is None or rest.parameter is not parameter:
                    rest = Rest(parameter, next_update)
                if name in look.with_gradient:
                    rest.mark = None
                elif rest.mark is None:
                    rest.mark = checksum(parameter)
                self.by_name[name] = rest

    def length(self, name: str) -> int:
        rest = self.by_name.get(name)
        return self.tested_until - rest.since + 1 if rest else 0

    def lasting(self, updates: int) -> list[str]:
        return [name for name in self.by_name if self.length(name) >= updates]

    def excuse(self, names: Iterable[str]) -> None:
        """Leave parameters alone, for longer each time."""
        for rest in filter(None, map(self.by_name.get, names)):
            rest.since, rest.mark = self.tested_until + rest.pause, None
            rest.pause = min(4 * rest.pause, _LONGEST_PAUSE)
