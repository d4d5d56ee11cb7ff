"""Explain an error that memory may have caused."""

import re
import sys
import traceback

from lightning_guard.findings.errors import GuardError, is_a_workers_death, is_out_of_memory

_OTHER_LIMITS = re.compile(
    r"(?i)too many open files|ancdata|shared memory|unable to (mmap|write to file </torch_)"
)


def lacks_readings(error: BaseException) -> bool:
    """Say whether memory may have caused an error that has no note of ours yet."""
    text = "".join(traceback.format_exception_only(error))
    if isinstance(error, GuardError) or "lightning_guard: the last" in text:
        return False
    return is_a_workers_death(error) or is_out_of_memory(error) or bool(_OTHER_LIMITS.search(text))


def add_note(error: BaseException, note: str) -> None:
    if sys.version_info >= (3, 11):
        error.add_note(note)
    elif isinstance(error, OSError) and error.strerror:
        error.strerror += f"\n{note}"
    else:
        error.args = (f"{error}\n{note}",)
