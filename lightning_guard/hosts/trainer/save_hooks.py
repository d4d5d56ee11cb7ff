"""Save a checkpoint of our own without changing any file of the user's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from lightning.pytorch import Trainer

from lightning_guard.compat.patching import Method, kept_out_of_copies, wrapped
from lightning_guard.engine.ops.code_owner import is_overridden
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.rerun import Rerun, RerunOptions
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.state.snapshot import Snapshot
from lightning_guard.hosts.trainer.step import TrainerStep


@contextmanager
def save_hooks_without_effects(trainer: Trainer, ranks: Ranks) -> Iterator[None]:
    """Run each `on_save_checkpoint` in a sandbox, since many export the weights from there.

    A hook still adds to the checkpoint, which `on_load_checkpoint` may rely on. All ranks enter.
    """
    module = trainer.lightning_module

    def in_sandbox(hook: Method, *args: Any) -> None:
        step = TrainerStep(module)
        record = StepRecord({}, step, [hook], trainer.strategy.root_device, Snapshot([]))
        rerun = Rerun(record, RerunOptions(is_broken=True), ranks, lambda attempt: hook(*args))
        # A hook may fail because the file that it meant to write is not there.
        with suppress(Exception, CannotRerun), rerun.opened():
            rerun.run()

    with ExitStack() as stack:
        stack.enter_context(kept_out_of_copies(module))
        for owner in (*vars(trainer)["callbacks"], module):
            if is_overridden(owner, "on_save_checkpoint"):
                stack.enter_context(wrapped(owner, "on_save_checkpoint", in_sandbox))
        yield
