"""Where one run's findings go: the file and TensorBoard."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from lightning_guard.findings import store, tensorboard_events
from lightning_guard.findings.errors import is_ours, warn
from lightning_guard.findings.fields import utc_now
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.run_status import RunStatus
from lightning_guard.findings.stored_run import log_files


class Outputs:
    """Writes findings and records. A failure to write gives one warning, and the run goes on.

    Args:
        boards: Returns this rank's writers of TensorBoard events.
        step: Returns the step under which an event is filed.
    """

    def __init__(
        self, run_id: str, boards: Callable[[], list[Any]], step: Callable[[], int]
    ) -> None:
        self.run_id, self.began, self.log_dir = run_id, utc_now(), "."
        self._boards, self._step = boards, step
        self._failures: set[str] = set()
        self.has_lost_findings = False

    @property
    def has_board(self) -> bool:
        return bool(self._boards())

    def log_files(self) -> list[str]:
        """Name the loggers' files in the log directory, and in TensorBoard's if that is another."""
        folders = {self.log_dir, *(board.get_logdir() for board in self._boards())}
        return sorted({name for folder in folders for name in log_files(folder)})

    def store_status(self, status: RunStatus, *, is_own_folder: bool) -> None:
        """Replace the status. Without a logger's folder, write it only if something is wrong."""
        self.record("run", record := status.to_record())
        self.flush()
        # An unwritable directory is worth a message only once a finding is lost.
        with suppress(Exception):
            fs, root = store.locate(self.log_dir)
            has_ended_early = status.state in ("died", "stopped")
            if is_own_folder or has_ended_early or fs.exists(f"{root}/{store.FINDINGS_FILE}"):
                store.replace_file(self.log_dir, store.RUN_FILE, json.dumps(record).encode())

    def store(self, finding: Finding) -> None:
        had_lost, self.has_lost_findings = self.has_lost_findings, True
        with self.tolerating(f"could not store findings in {self.log_dir}"):
            store.append_finding(self.log_dir, finding)
            self.has_lost_findings = had_lost
        self._write_event(lambda: tensorboard_events.finding_summary(finding))
        self.flush()

    def record(self, name: str, record: Mapping[str, Any]) -> None:
        """Hand JSON to the Guard tab. A later record replaces an earlier one of the same name."""
        self._write_event(
            lambda: tensorboard_events.record_summary(name, {"run_id": self.run_id, **record})
        )

    def flush(self) -> None:
        with self.tolerating("could not write to TensorBoard"):
            for board in self._boards():
                board.flush()

    @contextmanager
    def tolerating(self, failure: str) -> Iterator[None]:
        """Turn an exception into a warning, given once for each kind of `failure`."""
        try:
            yield
        except Exception as error:
            self.tolerate(failure, error)

    def tolerate(self, failure: str, error: Exception) -> None:
        """Do the same from an `except` clause, which costs a healthy step nothing."""
        if not is_ours(error):
            raise error
        if failure not in self._failures:
            self._failures.add(failure)
            warn(f"lightning_guard {failure}: {type(error).__name__}: {error}")

    def _write_event(self, summary: Callable[[], Any]) -> None:
        with self.tolerating("could not write to TensorBoard"):
            for board in self._boards():
                board.add_summary(summary(), self._step())
