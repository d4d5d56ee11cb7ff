"""Add our clipping to whichever precision plugin a Trainer has."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer

from lightning_guard.compat.patching import Method, replaced, wrapped
from lightning_guard.engine.ops.code_owner import is_overridden
from lightning_guard.findings.errors import GuardWarning, warn
from lightning_guard.hosts.precision.clipper import Clipper
from lightning_guard.hosts.precision.plugin import GuardPrecision
from lightning_guard.hosts.trainer.strategies import parallelism_of
from lightning_guard.remedies.clipping.unscale import active_scaler


def guarded_clipping(trainer: Trainer) -> ExitStack:
    """Clip as `GuardPrecision` does, until the result is closed.

    Call this in the `setup` of a `fit`, after `TrainerHost.join`. The plugin keeps its identity
    and its class, and so its key in checkpoints.
    """
    plugin, stack = trainer.precision_plugin, ExitStack()
    if engine := parallelism_of(trainer).opaque_engine:
        if trainer.is_global_zero:
            warn(f"Guard's clipping is off: {engine} clips gradients itself.", GuardWarning)
        return stack
    if isinstance(plugin, GuardPrecision):
        stack.enter_context(replaced(plugin, "_log_first_step", True))
        return stack
    clipper = Clipper(plugin, strict=False)

    def connect(original: Method, *args: Any, **kwargs: Any) -> Any:
        model, optimizers, schedulers = original(*args, **kwargs)
        clipper.begin(trainer, optimizers, log_first_step=True)
        return model, optimizers, schedulers

    stack.callback(clipper.end)
    stack.enter_context(wrapped(plugin, "connect", connect))
    # Each wrapper costs a small model half a percent, so only those with work to do are added.
    if active_scaler(plugin):
        stack.enter_context(wrapped(plugin, "post_backward", clipper.post_backward))
    if trainer.loggers:
        stack.enter_context(wrapped(plugin, "optimizer_step", clipper.optimizer_step))
    if not is_overridden(plugin, "clip_gradients"):
        stack.enter_context(wrapped(plugin, "clip_gradients", clipper.clip_gradients))
    return stack
