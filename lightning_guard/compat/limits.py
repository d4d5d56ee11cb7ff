"""The limits that end a run."""

import math
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from lightning_guard.compat import os_counters
from lightning_guard.compat.os_counters import UNREADABLE, read_file

Resource = Literal["memory", "shared", "files", "device"]

PROC_SELF = Path("/proc/self")
SHARED_MEMORY = Path("/dev/shm")

_THROTTLE = "memory.high"
_CGROUP_LIMITS = {"cgroup2": ("memory.max", _THROTTLE), "cgroup": ("memory.limit_in_bytes",)}
_CGROUP_USE = {
    "cgroup2": ("memory.current", (b"inactive_file", b"active_file")),
    "cgroup": ("memory.usage_in_bytes", (b"total_inactive_file", b"total_active_file")),
}


class Usage(NamedTuple):
    """One reading of a limit.

    Attributes:
        scope: The same for ranks that share the limit on one machine; `None` if it is per process.
        transient: What a step takes on top of `used`, and gives back before it ends.
        doubt: How much more than that a step may take.
        throttles: Past this limit a run is slowed down, and not killed.
    """

    name: str
    resource: Resource
    scope: str | None
    size: int
    used: int
    transient: int = 0
    doubt: int = 0
    throttles: bool = False

    @property
    def room(self) -> int:
        return max(self.size - self.used - self.transient, 0)


Limit = Callable[[], Usage]


def find_limits() -> list[Limit]:
    """Return a reader for each limit on this process."""
    limits: list[Limit] = [_machine]
    with suppress(*UNREADABLE, ValueError):
        limits += _cgroups()
    if SHARED_MEMORY.is_dir():
        limits.append(_shared_memory)
    return [*limits, *_rlimits()]


def free_memory() -> float:
    """Return the bytes left under the nearest limit on this process's memory."""
    rooms = [math.inf]
    for limit in find_limits():
        with suppress(*UNREADABLE, ValueError):
            if (usage := limit()).resource == "memory":
                rooms.append(usage.room)
    return min(rooms)


def out_of_memory_kills() -> int:
    """Return how many processes the kernel has killed in this control group, if it tells."""
    with suppress(OSError):
        for version, _, folder in _cgroup_folders():
            name = "memory.events" if version == "cgroup2" else "memory.oom_control"
            if count := re.search(r"(?m)^oom_kill (\d+)", (folder / name).read_text()):
                return int(count[1])
    return 0


def _machine() -> Usage:
    memory = psutil.virtual_memory()
    used = memory.total - memory.available
    return Usage("the machine's memory", "memory", "machine", memory.total, used)


def _shared_memory() -> Usage:
    disk = shutil.disk_usage(SHARED_MEMORY)
    return Usage("/dev/shm", "shared", "shm", disk.total, disk.total - disk.free)


def _cgroups() -> Iterator[Limit]:
    """Yield the limits of this process's cgroup and of its ancestors, which bind it too."""
    machine = psutil.virtual_memory().total
    for version, mount, folder in _cgroup_folders():
        for level, file in product((folder, *folder.parents), _CGROUP_LIMITS[version]):
            with suppress(OSError, ValueError):  # no such level in a container, or "max"
                if level.is_relative_to(mount) and _cgroup(version, level, file).size < machine:
                    yield partial(_cgroup, version, level, file)


def _cgroup_folders() -> Iterator[tuple[str, Path, Path]]:
    groups = {}
    for line in (PROC_SELF / "cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(name)
    for line in (PROC_SELF / "mountinfo").read_text().splitlines():
        fields = line.split()
        root, mount, version, options = fields[3], Path(fields[4]), fields[-3], fields[-1]
        if version in groups and (version == "cgroup2" or "memory" in options.split(",")):
            group = groups[version]
            inside = group.relative_to(root) if group.is_relative_to(root) else ""
            yield version, mount, mount / inside


def _cgroup(version: str, folder: Path, limit: str) -> Usage:
    usage, caches = _CGROUP_USE[version]
    size, used = int(read_file(folder / limit)), int(read_file(folder / usage))
    with suppress(FileNotFoundError):
        words = read_file(folder / "memory.stat").split()
        statistics = dict(zip(words[::2], words[1::2], strict=False))
        # The kernel drops cached files before it kills anything.
        used -= sum(int(statistics.get(name, 0)) for name in caches)
    name = f"the cgroup's {limit if limit == _THROTTLE else 'memory limit'}"
    return Usage(name, "memory", str(folder), size, used, throttles=limit == _THROTTLE)


def _rlimits() -> Iterator[Limit]:
    if sys.platform == "win32":
        return
    import resource

    def usage(name: str, kind: Resource, size: int, read: Callable[[int], int]) -> Usage:
        return Usage(name, kind, None, size, read(os.getpid()))

    known: dict[int, tuple[str, Resource, Callable[[int], int]]] = {
        resource.RLIMIT_NOFILE: ("the open-file limit", "files", os_counters.open_files)
    }
    if os_counters.HAS_PROC:  # macOS does not enforce these
        known |= {
            resource.RLIMIT_AS: ("ulimit -v", "memory", lambda p: os_counters.footprint(p).mapped),
            resource.RLIMIT_DATA: ("ulimit -d", "memory", lambda p: os_counters.footprint(p).data),
        }
    for number, (name, kind, read) in known.items():
        if (size := resource.getrlimit(number)[0]) != resource.RLIM_INFINITY:
            yield partial(usage, name, kind, size, read)
