"""A run's stored status, in `guard/run.json` and in the Guard tab's events."""

import os
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any, Literal, get_args

import psutil

from lightning_guard.findings.store import FORMAT_VERSION, build, check_version

State = Literal["live", "finished", "stopped", "died", "unknown"]


@dataclass
class Coverage:
    """How much of a run one check has seen, and which faults it has not reported.

    Attributes:
        has_judged: It has seen enough to have caught a fault.
        ignores: The causes that the user has told it to ignore.
        ignored: Those of them that occurred.
        repeated: The causes of faults that an earlier run reported, and that came back.
        remark: Sentences on what it has seen, or on why it cannot judge.
        cannot_judge: Running for longer would not help it.
    """

    has_judged: bool = False
    ignores: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    repeated: list[str] = field(default_factory=list)
    remark: str = ""
    cannot_judge: bool = False


@dataclass
class RunStatus:
    """How far a run has come. The first release stored only `run_id` and `time`.

    Attributes:
        time: When the run began; `heard` is when it last wrote this.
        error: The exception that ended it.
        ending: A sentence on skips, rollbacks or divergence and the loss after them, if it had any.
        silent_ranks: How many other ranks had not said at the end what they found.
        machine: Where `pid` means the run's process.
        logs: The logger's files when the run ended, as `log_files` names them.
        follows: The run that trained in this directory, if this one has only evaluated since.
    """

    run_id: str | None
    time: str
    state: State = "unknown"
    error: str | None = None
    heard: str | None = None
    global_step: int | None = None
    has_trained: bool = True
    checks: dict[str, Coverage] | None = None
    silent_ranks: int = 0
    machine: str | None = None
    pid: int | None = None
    logs: list[str] | None = None
    follows: "RunStatus | None" = None
    ending: str = ""

    @property
    def run_ids(self) -> set[str | None]:
        """The runs whose findings count towards this one's verdict."""
        return {self.run_id, (self.follows or self).run_id}

    @property
    def has_lost_its_process(self) -> bool:
        return self.machine == this_machine() and not psutil.pid_exists(self.pid or 0)

    def to_record(self) -> dict[str, Any]:
        follows = self.follows and self.follows.to_record()
        return {"version": FORMAT_VERSION, **asdict(self), "follows": follows}

    @classmethod
    def from_record(cls, record: dict[str, Any], what: str = "This run") -> "RunStatus":
        """Raise `ValueError`, `TypeError`, `KeyError` or `AttributeError` if it is damaged."""
        check_version(record, what)
        state, checks, follows = (record.get(name) for name in ("state", "checks", "follows"))
        parsed = {
            "state": state if state in get_args(State) else "unknown",
            "checks": checks and {name: build(Coverage, each) for name, each in checks.items()},
            "follows": follows and cls.from_record(follows),
        }
        status = build(cls, record | parsed)
        for time in filter(None, (status.time, status.heard)):
            datetime.fromisoformat(time)
        return status


def this_machine() -> str:
    """Name the host and, since containers may share its name, the space of its process ids."""
    with suppress(OSError):
        return f"{platform.node()} {os.readlink('/proc/self/ns/pid')}"
    return platform.node()
