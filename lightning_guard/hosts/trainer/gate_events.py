"""Tell a monitor when a gated update has been queued, and when its test can wait no longer."""

from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_guard.compat.patching import Method, replaced, wrapped
from lightning_guard.engine.monitor import DropUpdate, Monitor
from lightning_guard.hosts.trainer.gating import Gating
from lightning_guard.hosts.trainer.private import (
    CHECKPOINT_SAVERS,
    DECIDES_TO_VALIDATE,
    READS_MONITORED,
    keeping_hook_name,
)


def follow_gated_updates(trainer: Trainer, monitor: Monitor) -> None:
    """Let the host gate updates, if any can be, until the monitor is taken down."""
    if (gating := Gating.of(trainer)) is None:
        return
    module, loop = trainer.lightning_module, trainer.fit_loop.epoch_loop

    def need_weights() -> None:
        try:
            with keeping_hook_name(module):
                monitor.weights_needed()
        except DropUpdate:
            # Asking renews Lightning's copies of them, which may hold the dropped batch's loss.
            _ = trainer.callback_metrics, trainer.progress_bar_metrics

    def update(original: Method, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        result = original(optimizer, *args, **kwargs)
        monitor.update_queued()
        answers: list[bool] = []
        monitor.reporter.safely(lambda: answers.append(gating.may_wait(optimizer)))
        if not any(answers):
            need_weights()
        return result

    def run_epoch(original: Method, *args: Any) -> None:
        monitor.reporter.safely(gating.begin_epoch)
        original(*args)
        need_weights()

    def move_batch(original: Method, *args: Any, **kwargs: Any) -> Any:
        batch = original(*args, **kwargs)
        need_weights()
        return batch

    def decide_to_validate(original: Method, *args: Any) -> bool:
        if validates := original(*args):
            need_weights()
        return validates

    def save(original: Method, *args: Any, **kwargs: Any) -> Any:
        need_weights()
        return original(*args, **kwargs)

    savers = (READS_MONITORED, *CHECKPOINT_SAVERS)
    wrappers: list[tuple[object, str, Method]] = [
        (trainer.precision_plugin, "optimizer_step", update),
        (loop, "run", run_epoch),
        (loop, DECIDES_TO_VALIDATE, decide_to_validate),
        (trainer.strategy, "batch_to_device", move_batch),
        *((each, name, save) for each in trainer.checkpoint_callbacks for name in savers),
    ]
    if trainer.world_size == 1:  # a signal's handler may save, on one rank alone
        wrappers.append((trainer, "save_checkpoint", save))
    cleanup = monitor.reporter.cleanup
    cleanup.enter_context(replaced(monitor.host, "gating", gating))
    for owner, name, wrapper in wrappers:
        if hasattr(owner, name):
            cleanup.enter_context(wrapped(owner, name, wrapper))
