"""Keep the ranks together while each reruns a step that may communicate."""

from typing import Any

from lightning_guard.runtime.ranks import Ranks
from lightning_guard.runtime.torch_private import (
    Op,
    TorchDispatchMode,
    is_collective,
    op_name,
    tensors_in,
)

TIMEOUT_SECONDS = 600.0
"""How long one probe may take on any rank. It ends a wait that the handshake cannot see."""


class OutOfStep(BaseException):
    """The ranks reached different collectives. A broad `except` in the step must not catch it."""


class Lockstep(TorchDispatchMode):
    """Lets a collective start only once every rank has reached the same one.

    A small probe can fail or return early on one rank alone. The others then abandon it too,
    instead of waiting for ever. Use it inside `Ranks.conference`, and call `finish` afterwards.

    Attributes:
        collectives: The names of those that ran.
    """

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks
        self._is_broken = False
        self.collectives: list[str] = []

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_collective(op) and (name := op_name(op)) != "wait_tensor":
            sizes = [] if "alltoall" in name else [t.numel() for t in tensors_in(args[:1])]
            if not self._meet((name, sizes)):
                raise OutOfStep("the ranks reached different collectives")
            self.collectives.append(name)
        return op(*args, **(kwargs or {}))

    def finish(self) -> None:
        """Tell the ranks that wait at a collective that this one will not come."""
        self._meet(None)

    def _meet(self, place: object) -> bool:
        if not self._is_broken:
            self._is_broken = any(other != place for other in self._ranks.gather(place))
        return not self._is_broken
