"""Find the line that edits gradients which still carry a GradScaler's scale."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.optim import Optimizer

from lightning_guard.compat.dispatch import tensors_in
from lightning_guard.compat.grad_scaler import UNSCALING_KERNEL
from lightning_guard.compat.tensors import storage_of
from lightning_guard.engine.monitor import BatchMonitor
from lightning_guard.engine.ops.function_mode import FunctionCall
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.runner import Runner
from lightning_guard.observe.call_listener import Around, CallHook
from lightning_guard.observe.elements import gradients_of
from lightning_guard.observe.parameters import ParameterIndex
from lightning_guard.observe.update_sample import UpdateSample


class ShrunkGradient(NamedTuple):
    """A gradient that has lost most of its size between backward and the update, twice in a row.

    Attributes:
        site: The last edit before the gradient was unscaled. A compiled step shows none.
    """

    model: ParameterIndex
    sample: UpdateSample
    site: Site | None
    is_compiled: bool


class ClippingTrace(BatchMonitor):
    """Listens to the batches up to the optimizer's next update, and then removes itself."""

    def __init__(self, runner: Runner, optimizer: Optimizer, found: ShrunkGradient) -> None:
        super().__init__(runner)
        self._optimizer, self._found, self._has_updated = optimizer, found, False
        self._scaled: set[int] = set()  # the storages of the gradients, until they are unscaled

    def batch_started(self, batch: Any, batch_idx: int) -> None:
        if not (self.host.is_accumulating or self._found.is_compiled):
            self.during_batch.enter_context(CallHook(self.host.module, self._note_edit).listening())

    def before_update(self, optimizer: Optimizer, is_final: bool) -> None:
        if optimizer is self._optimizer:
            self._scaled, self._has_updated = set(), True

    def batch_ended(self, batch: Any) -> None:
        self.during_batch.close()
        if self._has_updated or self._optimizer not in self.host.optimizers:
            self.runner.remove(self)
            self.runner.observe(self._found)

    def _note_edit(self, call: FunctionCall, site: Callable[[str], Site]) -> Around:
        written = tensors_in(call.args[:1]) if self._scaled and call.is_in_place else []
        if call.runs_backward:
            yield call
            gradients = gradients_of(self._found.sample.parameters).values()
            self._scaled = set(map(storage_of, gradients))
        elif not self._scaled.isdisjoint(map(storage_of, written)):
            if call.name == UNSCALING_KERNEL:
                self._scaled = set()
            elif not call.name.endswith("zero"):
                self._found = self._found._replace(site=site(call.name.removeprefix("foreach_")))
