"""`guard/findings.jsonl`: one strict-JSON object a line."""

import heapq
import json
import os
import posixpath
import warnings
from dataclasses import asdict
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints
from urllib.parse import quote

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_guard.findings.errors import GuardWarning
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.render import render

FORMAT_VERSION = 1
FINDINGS_FILE = "guard/findings.jsonl"
RUN_FILE = "guard/run.json"
RUNS_FOLDER = "guard/runs"
"""Holds a log directory for each run, where the logger has one folder for all."""

Location = str | os.PathLike[str]
T = TypeVar("T")

_field_types = cache(get_type_hints)


class NewerFormatError(ValueError):
    """Stored data comes from a later release."""

    def __init__(self, what: str, found: object, known: int) -> None:
        super().__init__(
            f"{what} has format version {found}, and this release of lightning_guard reads up to "
            f"version {known}. Upgrade lightning_guard to open it."
        )


class _WrongType(ValueError):
    def __init__(self, field: str, value: object) -> None:
        super().__init__(f"its `{field}` cannot be {value!r:.60}")


def read_findings(log_dir: Location) -> list[Finding]:
    """Return the findings of every run and rank that wrote to a log directory, oldest first.

    A line that a crash cut off, or that has a wrong type in it, is skipped with a warning.

    Args:
        log_dir: `trainer.log_dir`, as a path or an fsspec URL.

    Raises:
        ValueError: A later release of lightning_guard wrote the file.
    """
    fs, root = locate(log_dir)
    paths = (
        [root] if root.endswith(".jsonl") else [f"{d}/{FINDINGS_FILE}" for d in log_dirs(fs, root)]
    )
    if not fs.exists(root):
        warnings.warn(f"No findings: {log_dir} does not exist.", GuardWarning, stacklevel=2)
    files = [read_lines(fs, path) for path in paths]
    return list(heapq.merge(*files, key=lambda finding: finding.time))


def locate(log_dir: Location) -> tuple[AbstractFileSystem, str]:
    """Return a directory's file system, without stale listings, and its path there."""
    fs, root = url_to_fs(os.fspath(log_dir))
    fs.invalidate_cache()
    return fs, root


def log_dirs(fs: AbstractFileSystem, root: str) -> list[str]:
    """Return a logger's folder, and the log directories of the runs that share it."""
    runs = _runs_folder(fs, root)
    return [root, *(sorted(fs.ls(runs, detail=False)) if fs.isdir(runs) else ())]


def own_log_dir(shared: str, run_name: str) -> str:
    """Return one run's log directory, for a logger that has one folder for all its runs."""
    fs, root = url_to_fs(shared)
    path = f"{_runs_folder(fs, root)}/{quote(run_name, safe='')}"
    return path if isinstance(fs, LocalFileSystem) else fs.unstrip_protocol(path)


def _runs_folder(fs: AbstractFileSystem, root: str) -> str:
    # MLflow keeps a bin in its file store, and reads every other folder there as an experiment.
    is_mlflows = fs.isdir(f"{root}/.trash")
    return f"{posixpath.dirname(root) if is_mlflows else root}/{RUNS_FOLDER}"


def read_lines(fs: AbstractFileSystem, path: str) -> list[Finding]:
    """Return the findings in a file, which need not exist."""
    return parse_lines(fs.cat_file(path), path) if fs.isfile(path) else []


def parse_lines(content: bytes, path: str) -> list[Finding]:
    findings = []
    for number, line in enumerate(content.splitlines(), 1):
        if not line.strip():
            continue
        try:
            findings.append(from_record(json.loads(line), f"{path}, line {number},"))
        except NewerFormatError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            reason = error if isinstance(error, _WrongType) else "it is cut off or is not a finding"
            message = f"Skipped line {number} of {path}: {reason}."
            warnings.warn(message, GuardWarning, stacklevel=3)
    return findings


def to_record(finding: Finding) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, **asdict(finding)}


def from_record(record: dict[str, Any], what: str = "A stored finding") -> Finding:
    check_version(record, what)
    finding = build(Finding, record)
    try:
        render(finding)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise _WrongType("evidence", finding.evidence) from None
    return finding


def check_version(record: dict[str, Any], what: str) -> None:
    if type(record["version"]) is not int:
        raise _WrongType("version", record["version"])
    if record["version"] > FORMAT_VERSION:
        raise NewerFormatError(what, record["version"], FORMAT_VERSION)


def build(kind: type[T], record: dict[str, Any]) -> T:
    """Make a dataclass from a record. Unknown keys are skipped, and a wrong type is an error."""
    types = _field_types(kind)  # type: ignore[arg-type]
    for name, annotation in types.items():
        if name in record and not _has_type(record[name], annotation):
            raise _WrongType(name, record[name])
    return kind(**{name: record[name] for name in types if name in record})


def _has_type(value: object, annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return any(_has_type(value, argument) for argument in arguments)
    if origin is list:
        return isinstance(value, list) and all(_has_type(item, *arguments) for item in value)
    return isinstance(value, str if origin is Literal else origin or annotation)


def to_line(finding: Finding) -> bytes:
    return json.dumps(to_record(finding), allow_nan=False).encode() + b"\n"


def append_finding(log_dir: Location, finding: Finding) -> None:
    fs, path = prepare(log_dir, FINDINGS_FILE)
    if not isinstance(fs, LocalFileSystem):
        # Object stores cannot append, and some overwrite when asked to.
        earlier = fs.cat_file(path) if fs.exists(path) else b""
        fs.pipe_file(path, earlier + _separator(earlier) + to_line(finding))
        return
    # One write in append mode, so that lines from several ranks do not interleave.
    with open(path, "a+b") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        file.write(_separator(file.read(1)) + to_line(finding))


def replace_file(log_dir: Location, name: str, content: bytes) -> None:
    """Write a file so that neither a reader nor a crash meets half of it."""
    fs, path = prepare(log_dir, name)
    if isinstance(fs, LocalFileSystem):
        fs.pipe_file(draft := f"{path}.{os.getpid()}.tmp", content)
        os.replace(draft, path)
    else:
        fs.pipe_file(path, content)


def prepare(log_dir: Location, name: str) -> tuple[AbstractFileSystem, str]:
    """Return the file system and the path of a file in the log directory, whose folder exists."""
    fs, root = locate(log_dir)
    path = f"{root}/{name}"
    fs.makedirs(path.rpartition("/")[0], exist_ok=True)
    return fs, path


def _separator(earlier: bytes) -> bytes:
    """End a line that a crash cut off, so that it does not swallow the next one."""
    return b"" if earlier[-1:] in (b"", b"\n") else b"\n"
