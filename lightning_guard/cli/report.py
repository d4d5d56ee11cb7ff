"""`lightning-guard report`: each run's verdict, and one run's findings. It imports no torch."""

import json
import os
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_guard.findings import store
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.render import WIDTH, counted, printable, render, render_line
from lightning_guard.findings.run_status import RunStatus
from lightning_guard.findings.run_verdict import RunVerdict, judge
from lightning_guard.findings.stored_run import StoredRun, log_files, read_run

MAX_DEPTH = 5


class _Judged(NamedTuple):
    """A stored run with its verdict, and whether that fails the command."""

    run: StoredRun
    verdict: RunVerdict
    has_failed: bool

    @classmethod
    def of(cls, run: StoredRun, status: RunStatus, fail_on: str) -> "_Judged":
        verdict = judge(status, run.findings, log_files(run.directory))
        return cls(run, verdict, verdict.tone in ("error", fail_on))


def report(log_dir: str, *, as_json: bool, html: str | None = None, fail_on: str = "error") -> int:
    """Print the findings, save them as a page if `html` names a file, and return the status."""
    try:
        return _report(log_dir, as_json, html, fail_on)
    except (OSError, ValueError, ImportError) as error:  # fsspec's drivers are optional packages
        _remark(f"error: {error}")
        return 2


def _report(log_dir: str, as_json: bool, html: str | None, fail_on: str) -> int:
    guarded, others = _search(log_dir)
    stored = sorted(map(read_run, guarded), key=lambda each: each.began)
    for run in stored:
        for message in run.unreadable:
            _remark(message)
        if run.is_lost:
            raise ValueError(f"nothing in {run.directory}/{store.FINDINGS_FILE} could be read.")
    runs = [_Judged.of(run, run.status, fail_on) for run in stored if run.status]
    if not runs:
        raise FileNotFoundError(f"{log_dir} holds no findings and no guarded run.")
    if directory := _begun_after(runs[-1].run.began, others):
        _remark(f"A later run, in {directory}, had no Guard and was not checked.")
    failed = [each for each in runs if each.has_failed]
    shown = (failed or runs)[-1]
    if html:
        _save_page(html, shown, runs)
    if as_json:
        findings = [store.to_record(finding) for each in runs for finding in each.run.findings]
        text = json.dumps(findings, indent=2)
    else:
        text = "\n\n".join([*[_overview(runs)] * (len(runs) > 1), _as_text(shown)])
    _print(text)
    return int(bool(failed))


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # A reader such as `head` has had enough. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _save_page(path: str, shown: _Judged, runs: list[_Judged]) -> None:
    from lightning_guard.board.page import page  # TensorBoard's protos are slow to import
    from lightning_guard.board.views import row

    rows = [row(run.directory, run.status, verdict) for run, verdict, _ in runs if run.status]
    Path(path).write_text(page(shown.run.directory, rows[::-1]), encoding="utf-8")
    others = f", and the verdicts on all {len(runs)} runs" * (len(runs) > 1)
    _remark(f"Wrote {path}, with the run in {shown.run.directory}{others}.")


def _search(log_dir: str) -> tuple[list[str], list[str]]:
    """Return the directories that hold a guarded run, and the paths of the other files seen."""
    fs, root = url_to_fs(log_dir)
    if not fs.exists(root):
        raise FileNotFoundError(f"{log_dir} does not exist.")
    for inner in (store.FINDINGS_FILE, store.RUN_FILE, "guard"):
        if root.endswith(f"/{inner}") and _has_run(fs, parent := root.removesuffix(f"/{inner}")):
            root = parent
    if fs.isfile(root):
        raise NotADirectoryError(f"{log_dir} is a file; pass the run's log directory.")
    others: list[str] = []
    found = list(dict.fromkeys(_log_dirs(fs, root, MAX_DEPTH, others)))
    if not isinstance(fs, LocalFileSystem):
        found = [fs.unstrip_protocol(directory) for directory in found]
    return found, others


def _has_run(fs: AbstractFileSystem, directory: str) -> bool:
    return any(fs.isfile(f"{directory}/{name}") for name in (store.RUN_FILE, store.FINDINGS_FILE))


def _log_dirs(
    fs: AbstractFileSystem, directory: str, depth: int, others: list[str]
) -> Iterator[str]:
    yield from (found := [each for each in store.log_dirs(fs, directory) if _has_run(fs, each)])
    if depth:  # a run without a logger leaves its files above those of the others
        for entry in fs.ls(directory, detail=True):
            path = entry["name"].rstrip("/")
            is_folder = entry["type"] == "directory" or (entry.get("islink") and fs.isdir(path))
            if not is_folder:
                others += [] if found else [path]
            elif path != directory and not path.rpartition("/")[2].startswith("."):
                with suppress(PermissionError):  # somebody else's folder on a shared disk
                    yield from _log_dirs(fs, path, depth - 1, others)


def _begun_after(time: str, paths: list[str]) -> str | None:
    """Return the directory of the newest event file, if that is newer. Its name has its time."""
    named = filter(None, (re.fullmatch(r"(.*)/events\.out\.tfevents\.(\d+).*", p) for p in paths))
    began, directory = max(((int(each[2]), each[1]) for each in named), default=(0, ""))
    return directory if began and began > datetime.fromisoformat(time).timestamp() else None


def _overview(runs: list[_Judged]) -> str:
    failed = sum(each.has_failed for each in runs)
    lines = [f"{counted(len(runs), 'run')}, of which {failed or 'none'} failed:"]
    for run, verdict, has_failed in runs:
        gist = "All checks have passed." if verdict.tone == "ok" else verdict.in_brief()
        lines.append(printable(f"{'FAILED' if has_failed else '':>8}  {run.directory}: {gist}"))
    return "\n".join(lines)


def _as_text(judged: _Judged) -> str:
    run, run_id = judged.run, judged.run.status and judged.run.status.run_id
    when = f"{run.began[:19].replace('T', ' ')} UTC"
    title = printable(f"Run {run_id or 'without an id'} of {when}, in {run.directory}")
    words = textwrap.fill(printable(judged.verdict.in_words()), WIDTH, break_long_words=False)
    return "\n\n".join([f"{title}\n{words}", *map(_shown, run.findings)])


def _shown(finding: Finding) -> str:
    is_routine = finding.severity == "note" and finding.cause != "not_checked"
    return render_line(finding) if is_routine else render(finding)


def _remark(message: str) -> None:
    """Print to stderr, so that the output of `--json` stays JSON."""
    print(f"lightning-guard: {printable(message)}", file=sys.stderr)
