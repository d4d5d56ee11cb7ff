"""What one rank has concluded, before the ranks agree and it becomes a finding."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_guard.checks.memory.growth.trend import Process
from lightning_guard.checks.memory.holders.diff import PROFILER, Holding, Measure, Reach
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.compat.limits import Resource, Usage
from lightning_guard.findings.fields import Phase, Position

MemoryCause = Literal[
    "retained_graph",
    "retained_objects",
    "copy_on_write",
    "open_files",
    "native",
    "fragmentation",
    "near_limit",
    "not_checked",
    "resolved",
]
Key = tuple[str, str]
"""The same for two sightings of one problem."""


@dataclass
class MemoryVerdict:
    """A cause with its figures. It is picklable, to travel between ranks.

    `classify` chooses the cause and the holder, `rates` adds the rates, and the `Sampler` adds the
    state of the run.

    Attributes:
        held: The growth between two censuses in holders that have no bound.
        bounded: The growth between them in holders that will stop.
        share: The part of `held` that is the named holder's. `others` have most of the rest.
        to_come: The bytes after which the growth stops by itself, if it does.
        is_unseen: The holder's objects are of unknown size, and nothing else grew.
        bystander: A container that grew too, but by far too little to be the holder.
        largest: The largest holder of what is near its limit.
        reach: How far the search got, if it found no holder.
        stopped: The key of the growth that a `resolved` verdict is about.
        per_epoch: The growth in bytes and in files, as far as each applies; `per_step` likewise.
        per_second: How fast this rank uses up each kind of limit.
        window: The readings that showed the growth. Other ranks add their growth over the same.
        usages: The limits that the forecast may refer to.
        seconds_left: How long the run will go on.
    """

    cause: MemoryCause
    process: Process = "main"
    phase: Phase | None = None
    measure: Measure = "bytes"
    holder: Holding | None = None
    held: float = 0.0
    bounded: float = 0.0
    share: float = 1.0
    others: Sequence[Holding] = ()
    to_come: float | None = None
    is_unseen: bool = False
    bystander: Holding | None = None
    largest: Holding | None = None
    garbage_bytes: float = 0
    reach: Reach | None = None
    stopped: Key | None = None
    per_epoch: dict[Measure, float] = field(default_factory=dict)
    per_step: dict[Measure, float] = field(default_factory=dict)
    per_second: dict[Resource, float] = field(default_factory=dict)
    window: str = ""
    usages: list[Usage] = field(default_factory=list)
    seconds_per_step: float | None = None
    seconds_per_epoch: float | None = None
    seconds_left: float | None = None
    position: Position | None = None
    reading: Reading | None = None
    table: list[dict[str, Any]] = field(default_factory=list)

    @property
    def blames_profiler(self) -> bool:
        return self.holder is not None and self.holder.path == PROFILER

    @property
    def key(self) -> Key:
        if self.cause == "near_limit":
            return self.cause, self.usages[0].name
        return ("holder", self.holder.path) if self.holder else (self.process, self.cause)
