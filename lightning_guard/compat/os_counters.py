"""What the operating system and the C allocator say about one process.

On Linux the figures come straight from /proc: psutil does not separate anonymous memory from
mapped files, which the kernel can drop at any time. Elsewhere they are psutil's, apart from the
physical footprint on macOS, whose resident size leaves out the pages that it has compressed.
"""

import ctypes
import mmap
import os
import re
import sys
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import psutil

HAS_PROC = sys.platform == "linux"
UNREADABLE = (OSError, psutil.Error)
"""A process has exited, or the system will not tell."""

_SEGMENT = re.compile(rb"^(\w+)-(\w+) ...s ", re.MULTILINE)


class Footprint(NamedTuple):
    """A process's bytes, by counters that cost microseconds.

    Attributes:
        resident: Anonymous memory, in RAM or swapped out. A forked worker's includes its parent's.
        shared: Shared memory that the process has touched.
        mapped: The address space. It stays flat while a preallocated buffer fills.
        data: The private, writable part of the address space.
    """

    resident: int
    shared: int
    mapped: int
    data: int


class Heap(NamedTuple):
    """Bytes that malloc has handed out, and bytes that it keeps but has not."""

    used: int
    free: int


class Pages(NamedTuple):
    """What a walk of a process's page tables finds.

    Attributes:
        private: The bytes that no other process shares.
        touched: The anonymous bytes that it has read or written since it was forked.
    """

    private: int
    touched: int | None = None


def footprint(pid: int) -> Footprint:
    if HAS_PROC and b"RssAnon:" in (status := read_file(f"/proc/{pid}/status")):
        resident = _kibibytes(status, b"RssAnon") + _kibibytes(status, b"VmSwap")
        rest = (_kibibytes(status, name) for name in (b"RssShmem", b"VmSize", b"VmData"))
        return Footprint(resident, *rest)
    info = psutil.Process(pid).memory_info()
    if not info.rss:
        raise psutil.ZombieProcess(pid)
    return Footprint(_physical_footprint(pid) or info.rss, 0, info.vms, info.vms)


def pages(pid: int) -> Pages:
    """Walk a process's page tables, which takes about 25 ms for each GB."""
    if HAS_PROC and os.path.exists("/proc/self/smaps_rollup"):
        text = read_file(f"/proc/{pid}/smaps_rollup")
        if not text:
            raise psutil.ZombieProcess(pid)
        private = _kibibytes(text, b"Private_Dirty") + _kibibytes(text, b"SwapPss")
        of_files = _kibibytes(text, b"Rss") - _kibibytes(text, b"Anonymous")
        # A fork begins with all of its pages marked as not accessed.
        return Pages(private, max(_kibibytes(text, b"Referenced") - of_files, 0))
    return Pages(_physical_footprint(pid) or psutil.Process(pid).memory_full_info().uss)


def open_files(pid: int) -> int:
    if HAS_PROC:
        folder = f"/proc/{pid}/fd"
        return os.stat(folder).st_size or len(os.listdir(folder))  # the count, since Linux 6.2
    process = psutil.Process(pid)
    if sys.platform == "win32":
        return process.num_handles()
    return process.num_fds()


def shared_segments() -> int:
    """Return the bytes of /dev/shm that this process maps, whether it has read them or not."""
    if not HAS_PROC:
        return 0
    lines = [line for line in read_file("/proc/self/maps").splitlines() if b" /dev/shm/" in line]
    spans = _SEGMENT.findall(b"\n".join(lines))
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def faulted_bytes(pid: int) -> int | None:
    """Return a bound on the pages that a process has copied, where the system tells."""
    return int(_stat(pid)[7]) * mmap.PAGESIZE if HAS_PROC else None


def is_fork(pid: int) -> bool:
    """Say whether a child still runs this process's image, by the address of its stack."""
    return HAS_PROC and _stat(pid)[25] == _stat(os.getpid())[25]


def heap() -> Heap | None:
    """Return this process's malloc totals, or `None` without glibc 2.33 or later."""
    read = _mallinfo()
    if read is None:
        return None
    info = read()
    return Heap(info.uordblks + info.hblkhd, info.fordblks)


def read_file(path: str | os.PathLike[str]) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def _stat(pid: int) -> list[bytes]:
    return read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _kibibytes(text: bytes, name: bytes) -> int:
    _, found, rest = text.partition(b"\n" + name + b":")
    return int(rest.split(None, 1)[0]) * 1024 if found else 0


def _physical_footprint(pid: int) -> int | None:
    # macOS's `rusage_info_v0` is a 16-byte UUID and ten counters. `phys_footprint` is the eighth.
    read, usage = _proc_pid_rusage(), (ctypes.c_uint64 * 12)()
    return usage[2 + 7] if read and read(pid, 0, usage) == 0 else None


@cache
def _proc_pid_rusage() -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), "proc_pid_rusage", None) if psutil.MACOS else None


class _Mallinfo(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES.split())


@cache
def _mallinfo() -> Callable[[], _Mallinfo] | None:
    function = getattr(ctypes.CDLL(None), "mallinfo2", None) if HAS_PROC else None
    if function is not None:
        function.restype, function.argtypes = _Mallinfo, ()
    return function
