"""The base of our callbacks."""

from contextlib import ExitStack

from lightning.pytorch import LightningModule, Trainer

from lightning_guard.hosts.trainer.namespaces import Callback


class ScopedCallback(Callback):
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

    def _enter(self, scope: ExitStack, trainer: Trainer, stage: str) -> None:
        raise NotImplementedError
