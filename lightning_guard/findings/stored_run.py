"""Read a log directory's latest run."""

import csv
import json
import posixpath
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from lightning_guard.findings import store
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.run_status import RunStatus


@dataclass(frozen=True)
class StoredRun:
    """The run that began last in a directory.

    Attributes:
        status: `None` if the directory has no run that could be read.
        findings: Its own, and those of the run that it follows.
        unreadable: A sentence for each thing that was skipped.
        is_lost: The file of findings has lines, and none of them could be read.
    """

    directory: str
    status: RunStatus | None
    findings: list[Finding]
    unreadable: list[str]
    is_lost: bool

    @property
    def began(self) -> str:
        return self.status.time if self.status else ""


def read_run(directory: str, logged: Iterable[RunStatus] = ()) -> StoredRun:
    """Read a path or an fsspec URL. `logged` are the statuses that its events hold."""
    fs, root = store.locate(directory)
    with warnings.catch_warnings(record=True) as skipped:
        warnings.simplefilter("always")
        findings = store.read_lines(fs, f"{root}/{store.FINDINGS_FILE}")
    unreadable = [str(warning.message) for warning in skipped]
    is_lost = bool(unreadable) and not findings
    findings.sort(key=lambda finding: finding.time)
    # A run with no logger may have left no status; its first finding then dates it.
    statuses = {f.run_id: RunStatus(f.run_id, f.time) for f in reversed(findings)}
    statuses |= {status.run_id: status for status in logged}
    if fs.isfile(path := f"{root}/{store.RUN_FILE}"):
        try:
            stored = RunStatus.from_record(json.loads(fs.cat_file(path)), path)
            statuses[stored.run_id] = stored
        except store.NewerFormatError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError):
            unreadable.append(f"Skipped {path}: it is cut off or is not a run's status.")
    latest = max(statuses.values(), key=lambda status: status.heard or status.time, default=None)
    own = [finding for finding in findings if latest and finding.run_id in latest.run_ids]
    if latest and latest.state == "live" and latest.has_lost_its_process:
        # A killed run's status may be two minutes old.
        steps = [latest.global_step, _last_logged_step(directory, latest.heard)]
        latest.global_step = max(step or 0 for step in [*steps, *(f.global_step for f in own)])
    return StoredRun(directory, latest, own, unreadable, is_lost)


def log_files(directory: str) -> list[str]:
    """Name the files of TensorBoard's and the CSV logger, so that a later run changes the list.

    TensorBoard starts a new file for each run. The CSV logger reuses its file, so its size counts.
    """
    fs, root = store.locate(directory)
    entries = fs.ls(root, detail=True) if fs.isdir(root) else []
    sizes = {posixpath.basename(each["name"]): each["size"] for each in entries}
    tables = [f"{name} of {size} bytes" for name, size in sizes.items() if name == "metrics.csv"]
    return sorted(name for name in sizes if "tfevents" in name) + tables


@lru_cache(maxsize=64)
def _last_logged_step(directory: str, heard: str | None) -> int:
    """Read the CSV logger's and TensorBoard's files of a local run. `heard` only keys the cache."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    steps = [0]
    with suppress(Exception), Path(directory, "metrics.csv").open(encoding="utf-8") as table:
        steps.extend(int(row["step"]) for row in csv.DictReader(table))
    for path in sorted(Path(directory).glob("*tfevents*"))[-1:]:
        with suppress(Exception):  # the last record may be cut off
            steps.extend(event.step for event in LegacyEventFileLoader(str(path)).Load())
    return max(steps)
