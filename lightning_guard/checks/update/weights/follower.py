"""One optimizer through a run."""

from collections.abc import Iterator, Mapping

from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.checks.update.weights.rests import Rests
from lightning_guard.checks.update.weights.stalls import Stalls
from lightning_guard.engine.host import Host
from lightning_guard.engine.schedule import is_look
from lightning_guard.observe.elements import PendingNorms
from lightning_guard.observe.update_sample import Look, PendingLook

_SHRUNK, _SMALL_NORM, _LARGE_SCALE = 100, 0.01, 256


class Follower:
    """Counts at most one update a batch, and looks at some of them.

    Attributes:
        shrunk: The latest looks in a row at which the gradient had lost most of its size since
            backward, under a GradScaler.
    """

    def __init__(self, host: Host, optimizer: Optimizer) -> None:
        self.optimizer, self.updates = optimizer, 0
        self.rests, self.stalls = Rests(host), Stalls(host, optimizer)
        self.shrunk: list[Look] = []
        self._host = host
        self._open: PendingLook | None = None
        self._closed: list[PendingLook] = []

    @property
    def is_in_doubt(self) -> bool:
        return bool(self.shrunk or self.rests.is_testing(self.updates)) or self.stalls.is_in_doubt

    @property
    def looks_next(self) -> bool:
        return is_look(self.updates) and is_look(self.updates, is_in_doubt=self.is_in_doubt)

    def before_update(
        self, named: Mapping[str, Tensor], after_backward: PendingNorms | None
    ) -> None:
        """Take the run's parameters by name, if it `looks_next`."""
        if self.looks_next:
            self._open = PendingLook(
                self._host, self.optimizer, named, self.updates, after_backward
            )
        elif self.rests.by_name:
            self.rests.test(self.updates)
        self.updates += 1

    @property
    def has_work(self) -> bool:
        return bool(self._open or self._closed)

    def after_update(self) -> Iterator[Look]:
        """Yield the look at the update before this one, whose numbers have arrived by now."""
        yield from self.read()
        if self._open:
            self._open.close()
            self._closed, self._open = [self._open], None

    def read(self) -> Iterator[Look]:
        while self._closed:
            look = self._closed.pop().read()
            self.rests.enter(look, self.updates)
            self.stalls.enter(look)
            is_tiny = look.norm < _SMALL_NORM and (look.scale or 0) >= _LARGE_SCALE
            self.shrunk = [*self.shrunk[-1:], look] if is_tiny and look.shrinkage > _SHRUNK else []
            yield look
