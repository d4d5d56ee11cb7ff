"""Find the line that edits gradients which still carry the loss scale."""

from collections.abc import Iterable

from torch import Tensor, nn

from lightning_guard.compat.dispatch import tensors_in
from lightning_guard.compat.grad_scaler import UNSCALING_KERNEL
from lightning_guard.compat.tensors import storage_of
from lightning_guard.engine.ops.function_mode import FunctionCall
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.observe.call_listener import Watcher


class ScaledEdits(Watcher):
    """Follows a batch that ends in an update.

    Attributes:
        last: The last edit between a backward pass and the unscaling or the update.
    """

    def __init__(self, root: nn.Module, parameters: Iterable[Tensor]) -> None:
        super().__init__(root)
        self.last: Site | None = None
        self._parameters = list(parameters)
        self._scaled: set[int] = set()

    def end(self) -> None:
        self._scaled = set()

    def before(self, call: FunctionCall) -> bool | None:
        if call.runs_backward:
            return True
        written = tensors_in(call.args[:1]) if self._scaled and call.is_in_place else []
        if not self._scaled.isdisjoint(map(storage_of, written)):
            if call.name == UNSCALING_KERNEL:
                self.end()
            elif not call.name.endswith("zero"):
                self.last = self.site(call.name.removeprefix("foreach_"))
        return None

    def after(self, call: FunctionCall, noted: bool, result: object) -> None:
        self._scaled = {storage_of(p.grad) for p in self._parameters if p.grad is not None}
