"""The base of our callbacks."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer

from lightning_guard.findings.errors import GuardWarning, warn
from lightning_guard.hosts.trainer.namespaces import lightning_classes

_IN_FABRIC = (
    "{name} checks nothing as a callback of Fabric, which does not show it the steps. Take it out "
    "of `callbacks`, put the loop in `with Guard().watch(model, optimizer, fabric=fabric) as "
    "watch:`, and compute the loss with `loss = watch.step(loss_of, batch)`."
)
_IN_TRANSFORMERS = (
    "{name} is a callback for Lightning's Trainer, and not for transformers'. Take it out of "
    "`callbacks`, and train in its block: `with Guard().watch(trainer): trainer.train()`."
)

if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:

    class Callback(*lightning_classes("Callback")):
        """A callback that the Trainer and the CLI of either namespace accept."""


class BaseCallback(Callback):
    """Stays in some contexts from `setup` until the Trainer's call ends, in whichever way."""

    _scope: ExitStack | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._scope is not None:  # another callback's `on_exception` has raised before ours
            self.teardown(trainer, pl_module, stage)
        self._scope = ExitStack()
        self._enter(self._scope, trainer, stage)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        vars(self).pop("_scope", ExitStack()).close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        scope = vars(self).pop("_scope", ExitStack())
        scope.__exit__(type(exception), exception, exception.__traceback__)

    # Lightning's Trainer calls none of these hooks, so the callback is in the wrong place.
    def on_after_setup(self, *args: Any, **kwargs: Any) -> None:
        warn(_IN_FABRIC.format(name=type(self).__name__), GuardWarning)

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(_IN_TRANSFORMERS.format(name=type(self).__name__))

    on_after_optimizer_step = on_after_setup  # `Fabric.setup_module` calls no hook
    on_train_begin = on_init_end  # after transformers' `add_callback`

    def _enter(self, scope: ExitStack, trainer: Trainer, stage: str) -> None:
        raise NotImplementedError
