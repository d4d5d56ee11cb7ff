"""Carries findings from a spawned or forked rank back to the process that made the callback."""

import os
import tempfile
import uuid
import weakref
from pathlib import Path

from lightning_guard.findings.finding import Finding
from lightning_guard.findings.store import parse_lines, to_line


class SpawnedFindings:
    """A private temporary file, which exists only once a child process has posted to it.

    Lightning returns no callback state from `ddp_spawn` and calls no hook in the parent, which
    therefore learns neither the run's id nor its log directory.
    """

    def __init__(self, address: tuple[int, str] | None = None) -> None:
        name = f"lightning_guard-{uuid.uuid4().hex}.jsonl"
        self.address = address or (os.getpid(), os.path.join(tempfile.gettempdir(), name))
        self._owner, self._path = self.address[0], Path(self.address[1])
        if address is None:
            weakref.finalize(self, _discard, self._path, self._owner)

    def post(self, finding: Finding) -> None:
        if os.getpid() != self._owner:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            with open(descriptor, "ab") as file:
                file.write(to_line(finding))

    def collect(self) -> list[Finding]:
        if os.getpid() != self._owner or not self._path.exists():
            return []
        findings = parse_lines(self._path.read_bytes(), str(self._path))
        self._path.unlink()
        return findings


def _discard(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
