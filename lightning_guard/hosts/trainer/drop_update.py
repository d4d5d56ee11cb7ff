"""Drop an update that is under way, and take back what its batch did."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_guard.hosts.trainer.private import keeping_hook_name, logged_results


class DropUpdate(BaseException):
    """Raised from `on_before_optimizer_step` to leave `optimizer.step` before it changes anything.

    Clearing the gradients would not do: Lightning's clipping fails on an empty list, a fused
    optimizer's GradScaler fails without checks, and some optimizers count the step regardless.
    """


def droppable_step(
    trainer: Trainer, module: LightningModule, step: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Wrap the precision plugin's `optimizer_step`, which is where `DropUpdate` ends."""
    try:
        with keeping_hook_name(module):
            return step(*args, **kwargs)
    except DropUpdate:
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            scaler.update(scaler.get_scale())  # ends the scaler's step and keeps its scale
        return None


class LoggedValues:
    """What `self.log` has accumulated. Its entries rebind their tensors, so no copy is needed."""

    def __init__(self, trainer: Trainer) -> None:
        self._results = logged_results(trainer)
        self._saved = {key: dict(vars(entry)) for key, entry in self._results.items()}

    def restore(self) -> None:
        for key in list(self._results):
            if key in self._saved:
                vars(self._results[key]).update(self._saved[key])
            else:
                del self._results[key]
