"""Reads what a run wrote straight from its directory, without a TensorBoard server."""

import json
import warnings
from collections.abc import Callable, Iterator

from fsspec.core import url_to_fs

from lightning_guard.board.event_files import EventFiles, Scalars, warn_of_damage
from lightning_guard.board.event_reader import Record
from lightning_guard.findings.errors import GuardWarning
from lightning_guard.findings.run_status import RunStatus
from lightning_guard.findings.stored_run import log_files, read_run


class Directory:
    """A `Reader` of one run directory. It warns of whatever it has to skip.

    Raises:
        FileNotFoundError: No guarded run has left anything there.
    """

    def __init__(self, location: str) -> None:
        self._location = location
        self._fs, self.path = url_to_fs(location)
        files = EventFiles(location)
        self._scalars, self._records = files.read(), files.records
        self.has_events = bool(self._records)
        self._latest = self._latest_run()

    def records(self, run: str, wanted: Callable[[str], bool]) -> dict[str, Record]:
        return self._logged(wanted) | ({"run": self._latest} if wanted("run") else {})

    def scalars(self, run: str) -> Scalars:
        return self._scalars

    def stored_files(self, run: str, name: str) -> Iterator[bytes]:
        if self._fs.isfile(path := f"{self.path}/{name}"):
            yield self._fs.cat_file(path)

    def log_files(self, run: str) -> list[str]:
        return log_files(self._location)

    def _logged(self, wanted: Callable[[str], bool]) -> dict[str, Record]:
        records = {}
        for name, (_, step, text) in self._records.items():
            try:
                if wanted(name):
                    records[name] = json.loads(text) | {"step": step}
            except ValueError:
                warn_of_damage(f"the event {name}")
        return records

    def _latest_run(self) -> Record:
        logged = map(RunStatus.from_record, self._logged("run".__eq__).values())
        run = read_run(self._location, logged)
        for message in run.unreadable:
            warnings.warn(message, GuardWarning, stacklevel=2)
        if run.status is None:
            raise FileNotFoundError(f"{self.path} holds no findings and no guarded run.")
        return run.status.to_record()
