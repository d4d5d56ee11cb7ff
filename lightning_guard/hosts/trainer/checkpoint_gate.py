"""Keep a checkpoint of damaged weights from replacing a good one."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from fsspec.core import url_to_fs
from lightning.pytorch import Trainer

from lightning_guard.compat.patching import wrapped
from lightning_guard.engine.host import Damage
from lightning_guard.findings import terminal
from lightning_guard.hosts.trainer.private import CHECKPOINT_SAVERS
from lightning_guard.hosts.trainer.strategies import parallelism_of


class CheckpointGate:
    """While the model is damaged, `ModelCheckpoint` saves nothing and no file is overwritten.

    A signal handler may save on one rank alone, so nothing here waits for another. Where all ranks
    must act alike, they use what they agreed on earlier. The rank that writes also scans the model.
    """

    def __init__(self, trainer: Trainer, damage: Damage) -> None:
        self._trainer, self._damage = trainer, damage
        self._is_alone = trainer.world_size == 1
        spread = parallelism_of(trainer)
        is_split = spread.is_sharded or spread.opaque_engine is not None
        self._writes_together = is_split and not self._is_alone
        self._is_cleared = self._was_damaged = self._has_explained = False
        self._overrides = stack = ExitStack()
        for callback in trainer.checkpoint_callbacks:
            for name in CHECKPOINT_SAVERS:
                if hasattr(callback, name):
                    stack.enter_context(wrapped(callback, name, self._save_if_sound))
        strategy = trainer.strategy
        stack.enter_context(wrapped(strategy, "save_checkpoint", self._keep_existing_file))
        stack.enter_context(wrapped(strategy, "remove_checkpoint", self._keep_earlier_file))
        # Checkpoint callbacks handle an exception after all others, and the strategy after them.
        stack.enter_context(wrapped(strategy, "on_exception", self._close_after))

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:  # a checkpoint may still be saved because of an exception
            self._overrides.close()

    def _save_if_sound(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._is_cleared:
            return save(*args, **kwargs)
        if self._damage.is_found_here() if self._is_alone else self._damage.is_known:
            return self._explain()
        self._is_cleared = self._is_alone  # these methods call one another, and one scan is enough
        try:
            return save(*args, **kwargs)
        finally:
            self._is_cleared = False

    def _keep_existing_file(
        self, save: Callable[..., None], checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._writes_together:
            if self._damage.is_known:
                return self._explain()
        elif self._trainer.is_global_zero and not self._is_cleared:
            self._was_damaged = self._damage.is_found_here()
            fs, path = url_to_fs(str(filepath))
            if self._was_damaged and fs.exists(path):
                return self._explain()
        return save(checkpoint, filepath, *args, **kwargs)

    def _keep_earlier_file(self, remove: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._was_damaged and not self._is_cleared:  # the file that replaces it is damaged
            return self._explain()
        return remove(*args, **kwargs)

    def _close_after(self, on_exception: Callable[..., None], exception: BaseException) -> None:
        self._overrides.close()
        on_exception(exception)

    def _explain(self) -> None:
        if self._trainer.is_global_zero and not self._has_explained:
            self._has_explained = True
            terminal.say("the model holds NaN or Inf, so no checkpoint replaces an earlier one.")
