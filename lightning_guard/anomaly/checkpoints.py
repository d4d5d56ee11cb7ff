"""Keep a checkpoint of damaged weights from replacing a good one."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from fsspec.core import url_to_fs
from lightning.pytorch import Trainer

from lightning_guard.findings import terminal
from lightning_guard.runtime.lightning_private import CHECKPOINT_SAVERS
from lightning_guard.runtime.overrides import wrapped


class CheckpointGate:
    """While the model is damaged, `ModelCheckpoint` saves nothing and no file is overwritten.

    Args:
        is_damaged: Scans the model, and gives every rank the same answer.
    """

    def __init__(self, trainer: Trainer, is_damaged: Callable[[], bool]) -> None:
        self._trainer = trainer
        self._is_damaged = is_damaged
        self._is_cleared = False
        self._has_explained = False
        self._overrides = stack = ExitStack()
        for callback in trainer.checkpoint_callbacks:
            for name in CHECKPOINT_SAVERS:
                if hasattr(callback, name):
                    stack.enter_context(wrapped(callback, name, self._save_if_sound))
        stack.enter_context(wrapped(trainer, "save_checkpoint", self._keep_existing_file))
        # Checkpoint callbacks handle an exception after all others, and the strategy after them.
        stack.enter_context(wrapped(trainer.strategy, "on_exception", self._close_after))

    def close(self) -> None:
        self._overrides.close()

    def _save_if_sound(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._is_cleared:
            return save(*args, **kwargs)
        if self._is_damaged():
            return self._explain()
        self._is_cleared = True  # these methods call one another, and one scan is enough
        try:
            return save(*args, **kwargs)
        finally:
            self._is_cleared = False

    def _keep_existing_file(
        self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        if not self._is_cleared and self._is_damaged():
            fs, path = url_to_fs(str(filepath))
            if self._trainer.strategy.broadcast(fs.exists(path)):
                return self._explain()
        return save(filepath, *args, **kwargs)

    def _close_after(self, on_exception: Callable[..., None], exception: BaseException) -> None:
        self.close()
        on_exception(exception)

    def _explain(self) -> None:
        if self._trainer.is_global_zero and not self._has_explained:
            self._has_explained = True
            terminal.say("the model holds NaN or Inf, so no checkpoint replaces an earlier one.")
