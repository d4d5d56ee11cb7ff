"""Keep the ranks together while each reruns a step that may communicate."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_guard.compat.dispatch import (
    Op,
    TorchDispatchMode,
    is_collective,
    op_name,
    tensors_in,
)
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.refusals import CannotRerun


class NoCollectives(TorchDispatchMode):
    """Ends a rerun that one rank makes alone when it reaches a collective, which would hang."""

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_collective(op):
            raise CannotRerun("the step communicates with other ranks")
        return op(*args, **(kwargs or {}))


class OutOfStep(CannotRerun):
    """Another rank has left the rerun, or has taken another path."""


class Lockstep(TorchDispatchMode):
    """Lets a collective start only once every rank has reached the same one.

    A small probe can fail or return early on one rank alone. The others then abandon it too,
    instead of waiting for ever.

    Attributes:
        has_communicated: A collective has run.
    """

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks
        self._is_broken = self.has_communicated = False

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_collective(op) and (name := op_name(op)) != "wait_tensor":
            sizes = [] if "alltoall" in name else [t.numel() for t in tensors_in(args[:1])]
            if not self.meet((name, sizes)):
                raise OutOfStep("the ranks reached different collectives")
            self.has_communicated = True
        return op(*args, **(kwargs or {}))

    def meet(self, place: object) -> bool:
        if not self._is_broken:
            self._is_broken = not self._ranks.meet(place)
        return not self._is_broken


@contextmanager
def in_lockstep(ranks: Ranks) -> Iterator[Lockstep]:
    """Yield the mode for one rerun. Afterwards, tell the ranks that still wait at a collective."""
    lockstep = Lockstep(ranks)
    try:
        yield lockstep
    except (Exception, CannotRerun):
        lockstep.meet(None)
        raise
    lockstep.meet(None)
