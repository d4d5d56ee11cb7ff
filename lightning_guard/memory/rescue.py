"""End a run while it can still be saved, and explain one that could not be."""

import re
import sys
from contextlib import ExitStack

from lightning.pytorch import Trainer

from lightning_guard.findings.errors import GuardError
from lightning_guard.findings.run import Run
from lightning_guard.runtime.overrides import replaced

CHECKPOINT = "guard/memory-stop.ckpt"

_SYMPTOMS = re.compile(
    r"DataLoader worker .* (killed|exited unexpectedly)|out of memory|can(no|')t allocate memory"
    r"|bad_alloc|too many open files|ancdata|shared memory|unable to (mmap|write to file </torch_)",
    re.IGNORECASE,
)


def checkpoint_path(trainer: Trainer) -> str | None:
    """Return where `stop` will save; only `fit` has anything to lose."""
    return f"{Run.of(trainer).log_dir}/{CHECKPOINT}" if trainer.state.fn == "fit" else None


def stop(trainer: Trainer, checkpoint: str | None, cleanup: ExitStack) -> None:
    """Save, and let the run end at once. This is a collective."""
    if checkpoint is None:
        return
    saved = False
    with Run.of(trainer).tolerating(f"could not save a checkpoint to {checkpoint}"):
        try:
            trainer.save_checkpoint(checkpoint)
            saved = True
        finally:
            if not saved:
                trainer.strategy.barrier()  # the other ranks wait at the one that saving ends with
    # These would overrule `should_stop`, and the kernel would not wait for them.
    cleanup.enter_context(replaced(trainer.fit_loop, "min_epochs", 0))
    cleanup.enter_context(replaced(trainer.fit_loop.epoch_loop, "min_steps", None))


def may_be_about_memory(error: BaseException) -> bool:
    if isinstance(error, GuardError):
        return False
    by_type = any("MemoryError" in kind.__name__ for kind in type(error).__mro__)
    return by_type or bool(_SYMPTOMS.search(str(error)))


def add_note(error: BaseException, note: str) -> None:
    if sys.version_info >= (3, 11):
        error.add_note(note)
    elif isinstance(error, OSError) and error.strerror:
        error.strerror += f"\n{note}"
    else:
        error.args = (f"{error}\n{note}",)
