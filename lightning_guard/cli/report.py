"""`lightning-guard report`: the latest run's findings. Nothing here may import torch."""

import json
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs

from lightning_guard.findings import store
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.render import printable, render, render_line

MAX_DEPTH = 5


@dataclass(frozen=True)
class StoredRun:
    directory: str
    id: str | None
    began: str
    findings: list[Finding]
    unreadable: list[str]
    is_lost: bool
    """Its file of findings has lines, and none of them could be read."""


def report(log_dir: str, *, as_json: bool) -> int:
    """Print the findings and return the exit status."""
    try:
        run = latest_run(log_dir)
    except (OSError, ValueError, ImportError) as error:  # fsspec's drivers are optional packages
        _complain(f"error: {error}")
        return 2
    findings = run.findings if run else []
    for message in run.unreadable if run else [f"{log_dir} holds no findings and no guarded run."]:
        _complain(message)
    if run and run.is_lost:
        _complain(f"error: nothing in {run.directory}/{store.FINDINGS_FILE} could be read.")
        return 2
    if as_json:
        print(json.dumps(list(map(store.to_record, findings)), indent=2))
    elif run:
        encoding = sys.stdout.encoding or "utf-8"
        print(_as_text(run).encode(encoding, "backslashreplace").decode(encoding))
    return int(any(finding.severity == "error" for finding in findings))


def latest_run(log_dir: str) -> StoredRun | None:
    """Return the run that began last in a log directory, or else in any directory below it."""
    fs, root = url_to_fs(log_dir)
    if not fs.exists(root):
        raise FileNotFoundError(f"{log_dir} does not exist.")
    for inner in (store.FINDINGS_FILE, store.RUN_FILE, "guard"):
        if root.endswith(f"/{inner}") and _has_run(fs, parent := root.removesuffix(f"/{inner}")):
            root = parent
    if fs.isfile(root):
        raise NotADirectoryError(f"{log_dir} is a file; pass the run's log directory.")
    runs = (run for found in _log_dirs(fs, root, MAX_DEPTH) for run in _runs_in(fs, found))
    return max(runs, key=lambda run: run.began, default=None)


def _has_run(fs: AbstractFileSystem, directory: str) -> bool:
    return any(fs.isfile(f"{directory}/{name}") for name in (store.RUN_FILE, store.FINDINGS_FILE))


def _log_dirs(fs: AbstractFileSystem, directory: str, depth: int) -> Iterator[str]:
    if found := [each for each in store.log_dirs(fs, directory) if _has_run(fs, each)]:
        yield from found
    elif depth:
        for entry in fs.ls(directory, detail=True):
            path = entry["name"].rstrip("/")
            is_folder = entry["type"] == "directory" or (entry.get("islink") and fs.isdir(path))
            if is_folder and path != directory and not path.rpartition("/")[2].startswith("."):
                with suppress(PermissionError):  # somebody else's folder on a shared disk
                    yield from _log_dirs(fs, path, depth - 1)


def _runs_in(fs: AbstractFileSystem, directory: str) -> Iterator[StoredRun]:
    findings: list[Finding] = []
    with warnings.catch_warnings(record=True) as skipped:
        warnings.simplefilter("always")
        if fs.isfile(path := f"{directory}/{store.FINDINGS_FILE}"):
            findings = store.parse_lines(fs.cat_file(path), path)
    unreadable = [str(warning.message) for warning in skipped]
    is_lost = bool(unreadable) and not findings
    findings.sort(key=lambda finding: finding.time)
    # A run with no logger may have left no marker; its first finding then dates it.
    began = {finding.run_id: finding.time for finding in reversed(findings)}
    if fs.isfile(path := f"{directory}/{store.RUN_FILE}"):
        try:
            marker = json.loads(fs.cat_file(path))
            if marker["version"] > store.FORMAT_VERSION:
                raise store.NewerFormatError(path, marker["version"], store.FORMAT_VERSION)
            began[str(marker["run_id"])] = str(marker["time"])
        except store.NewerFormatError:
            raise
        except (ValueError, TypeError, KeyError):
            unreadable.append(f"Skipped {path}: it is cut off or is not a run's marker.")
    for run_id, time in (began or {None: ""}).items():
        own = [finding for finding in findings if finding.run_id == run_id]
        yield StoredRun(directory, run_id, time, own, unreadable, is_lost)


def _as_text(run: StoredRun) -> str:
    counts = sorted(Counter(finding.severity for finding in run.findings).items())
    total = ", ".join(f"{n} {severity}{'s' * (n > 1)}" for severity, n in counts)
    when = f" of {run.began[:19].replace('T', ' ')} UTC" if run.began else ""
    title = f"Run {run.id or 'without an id'}{when}, in {run.directory}: {total or 'no findings'}."
    return "\n\n".join([printable(title), *map(_shown, run.findings)])


def _shown(finding: Finding) -> str:
    is_routine = finding.severity == "note" and finding.cause != "not_checked"
    return render_line(finding) if is_routine else render(finding)


def _complain(message: str) -> None:
    print(f"lightning-guard: {printable(message)}", file=sys.stderr)
