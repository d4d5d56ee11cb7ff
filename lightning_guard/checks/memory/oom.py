"""End a run while it can still be saved, and explain one that could not be."""

import re
import sys
import traceback

from lightning.pytorch import Trainer

from lightning_guard.findings.errors import GuardError, is_a_workers_death
from lightning_guard.findings.outputs import Run

CHECKPOINT = "guard/memory-stop.ckpt"

_SYMPTOMS = re.compile(
    r"MemoryError|out of memory|can(no|')t allocate memory|bad_alloc|too many open files|ancdata"
    r"|shared memory|unable to (mmap|write to file </torch_)",
    re.IGNORECASE,
)


def checkpoint_path(trainer: Trainer) -> str | None:
    """Return where `stop` will save; only `fit` has anything to lose."""
    return f"{Run.of(trainer).log_dir}/{CHECKPOINT}" if trainer.state.fn == "fit" else None


def save(trainer: Trainer, checkpoint: str | None) -> None:
    """Save what the run would lose. This is a collective."""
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


def lacks_readings(error: BaseException) -> bool:
    """Say whether memory may have caused an error that has no note of ours yet."""
    text = "".join(traceback.format_exception_only(error))
    if isinstance(error, GuardError) or "lightning_guard: the last" in text:
        return False
    return is_a_workers_death(error) or bool(_SYMPTOMS.search(text))


def add_note(error: BaseException, note: str) -> None:
    if sys.version_info >= (3, 11):
        error.add_note(note)
    elif isinstance(error, OSError) and error.strerror:
        error.strerror += f"\n{note}"
    else:
        error.args = (f"{error}\n{note}",)
