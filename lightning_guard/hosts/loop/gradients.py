"""What becomes of the gradients between a backward pass and an update."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.compat.tensors import stored_values, version_of
from lightning_guard.engine.events import DropUpdate
from lightning_guard.engine.host import Host
from lightning_guard.engine.schedule import is_power_of_two
from lightning_guard.engine.tensors.norms import to_cpu
from lightning_guard.observe.elements import checksum

_Stamps = list[tuple[int, int]]


class Gradients:
    """Gradients are tested after backward, and again before the update if the loop edits them.

    Attributes:
        are_void: Their batch was dropped, and no update may apply them.
    """

    def __init__(self, host: Host) -> None:
        self.are_void = False
        self._host, self._ranks = host, host.new_ranks("loop")
        self._before: list[_Stamps] = []
        self._tested: _Stamps | None = None
        self._has_seen_an_edit = self._all_know_of_edits = False
        self._updates = 0

    @property
    def exist(self) -> bool:
        return bool(_stamps(self._host.optimizers))

    @contextmanager
    def droppable(self) -> Iterator[None]:
        """Catch a `DropUpdate`, and leave zeros where it has cleared the gradients.

        What follows in the loop may fail on `None`: clipping by value and a GradScaler do.
        """
        held = [(parameter, parameter.grad) for parameter in _parameters(self._host.optimizers)]
        try:
            yield
        except DropUpdate:
            self.are_void = True
            for parameter, gradient in held:
                if gradient is not None:
                    parameter.grad = gradient.detach().zero_()

    def before_backward(self) -> None:
        if len(optimizers := self._host.optimizers) > 1:
            self._before = [_stamps([each]) for each in optimizers]

    def after_backward(self) -> None:
        """Note which optimizers this pass has reached. The others hold another loss's gradients."""
        self.are_void, host = False, self._host
        if self._before:
            pairs = zip(host.optimizers, self._before, strict=True)
            host.reached = [each for each, before in pairs if _stamps([each]) != before]

    def after_test(self) -> None:
        self._host.reached = None
        if not (self._has_seen_an_edit or self._host.scaler):
            self._tested = self._contents()

    def may_be_edited(self) -> bool:
        """Say at an update whether this loop edits its gradients. All ranks get the same answer."""
        stamps, self._tested = self._tested, None
        self._has_seen_an_edit |= stamps is not None and stamps != self._contents()
        self._updates += 1
        is_due = self._ranks.world_size == 1 or is_power_of_two(self._updates)
        if is_due and not self._all_know_of_edits:
            self._all_know_of_edits = self._ranks.any(self._has_seen_an_edit)
        return self._all_know_of_edits

    def _contents(self) -> _Stamps:
        """An edit through `.data` changes no stamp, so now and then the values are compared too."""
        stamps = _stamps(self._host.optimizers)
        if is_power_of_two(self._updates + 1):
            gradients = (p.grad for p in _parameters(self._host.optimizers) if p.grad is not None)
            sums = [checksum(stored_values(gradient)) for gradient in gradients]
            stamps += enumerate(map(int, to_cpu(sums, self._host.device)))
        return stamps


def _parameters(optimizers: list[Optimizer]) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def _stamps(optimizers: list[Optimizer]) -> _Stamps:
    """Return each gradient's id and version, which any edit changes unless it uses `.data`."""
    return [(id(g), version_of(g)) for p in _parameters(optimizers) if (g := p.grad) is not None]
