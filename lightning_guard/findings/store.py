"""`guard/findings.jsonl`: one strict-JSON object a line."""

import json
import os
import warnings
from dataclasses import asdict, fields
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_guard.findings.errors import GuardWarning
from lightning_guard.findings.finding import Finding

FORMAT_VERSION = 1
FINDINGS_FILE = "guard/findings.jsonl"
RUN_FILE = "guard/run.json"

Location = str | os.PathLike[str]


class NewerFormatError(ValueError):
    """Stored data comes from a later release."""

    def __init__(self, what: str, found: object, known: int) -> None:
        super().__init__(
            f"{what} has format version {found}, and this release of lightning_guard reads up to "
            f"version {known}. Upgrade lightning_guard to open it."
        )


def read_findings(log_dir: Location) -> list[Finding]:
    """Return the findings of every run and rank that wrote to a log directory, oldest first.

    A line that a crash cut off is skipped with a warning.

    Args:
        log_dir: `trainer.log_dir`, as a path or an fsspec URL.

    Raises:
        ValueError: A later release of lightning_guard wrote the file.
    """
    fs, root = url_to_fs(os.fspath(log_dir))
    path = root if root.endswith(".jsonl") else f"{root}/{FINDINGS_FILE}"
    fs.invalidate_cache()
    if fs.exists(path):
        return parse_lines(fs.cat_file(path), path)
    if not fs.exists(root):
        warnings.warn(f"No findings: {log_dir} does not exist.", GuardWarning, stacklevel=2)
    return []


def parse_lines(content: bytes, path: str) -> list[Finding]:
    findings = []
    for number, line in enumerate(content.splitlines(), 1):
        if not line.strip():
            continue
        try:
            findings.append(from_record(json.loads(line), f"{path}, line {number},"))
        except NewerFormatError:
            raise
        except (ValueError, TypeError, KeyError):
            message = f"Skipped line {number} of {path}: it is cut off or is not a finding."
            warnings.warn(message, GuardWarning, stacklevel=3)
    return findings


def to_record(finding: Finding) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, **asdict(finding)}


def from_record(record: dict[str, Any], what: str = "A stored finding") -> Finding:
    if record["version"] > FORMAT_VERSION:
        raise NewerFormatError(what, record["version"], FORMAT_VERSION)
    return Finding(**{f.name: record[f.name] for f in fields(Finding) if f.name in record})


def to_line(finding: Finding) -> bytes:
    return json.dumps(to_record(finding), allow_nan=False).encode() + b"\n"


def append_finding(log_dir: Location, finding: Finding) -> None:
    fs, path = prepare(log_dir, FINDINGS_FILE)
    if not isinstance(fs, LocalFileSystem):
        # Object stores cannot append, and some overwrite when asked to.
        fs.invalidate_cache()
        earlier = fs.cat_file(path) if fs.exists(path) else b""
        fs.pipe_file(path, earlier + _separator(earlier) + to_line(finding))
        return
    # One write in append mode, so that lines from several ranks do not interleave.
    with open(path, "a+b") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        file.write(_separator(file.read(1)) + to_line(finding))


def has_findings(log_dir: Location) -> bool:
    fs, root = url_to_fs(os.fspath(log_dir))
    return fs.exists(f"{root}/{FINDINGS_FILE}")


def prepare(log_dir: Location, name: str) -> tuple[AbstractFileSystem, str]:
    """Return the file system and the path of a file in the log directory, whose folder exists."""
    fs, root = url_to_fs(os.fspath(log_dir))
    path = f"{root}/{name}"
    fs.makedirs(path.rpartition("/")[0], exist_ok=True)
    return fs, path


def _separator(earlier: bytes) -> bytes:
    """End a line that a crash cut off, so that it does not swallow the next one."""
    return b"" if earlier[-1:] in (b"", b"\n") else b"\n"
