"""Reads the kernel's counters for a process. None of these reads touches the process's memory or files."""

import os
import re
import time
from collections import defaultdict
from typing import NamedTuple

from wedgewatch import debug

_TICKS_PER_S = os.sysconf("SC_CLK_TCK") if hasattr(os, "sysconf") else 100
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 4096
_FIELD = re.compile(rb"^(\w+):\s+(\d+)$", re.MULTILINE)
_SWITCHES = re.compile(rb"^voluntary_ctxt_switches:\s+(\d+)", re.MULTILINE)
GONE = (FileNotFoundError, ProcessLookupError)


class Stat(NamedTuple):
    name: str
    state: str
    parent_pid: int
    faults: int
    major_faults: int
    user: float  # seconds of CPU, as are the next two
    kernel: float
    reaped: float  # of the children that it has waited for
    start_ticks: int
    resident: int  # bytes


class Flow(NamedTuple):
    """Bytes, and the calls or packets that carried them."""

    size: int = 0
    pieces: int = 0


class ThreadCounts(NamedTuple):
    stat: Stat
    sleeps: int  # how often it has given up the CPU by itself
    read: Flow
    written: Flow
    from_disk: int


class OpenFile(NamedTuple):
    descriptor: int
    path: str
    position: int
    inode: int
    locked: bool  # through this descriptor


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 16384)
    finally:
        os.close(descriptor)


def stat(pid: int, tid: int | None = None) -> Stat:
    head, _, rest = _read(f"/proc/{pid}{f'/task/{tid}' if tid else ''}/stat").rpartition(b")")
    if len(fields := rest.split()) < 22:
        raise ProcessLookupError(pid)
    user, kernel, *reaped = (int(field) / _TICKS_PER_S for field in fields[11:15])
    return Stat(
        head.partition(b"(")[2].decode(errors="replace"),
        fields[0].decode(),
        *(int(fields[1]), int(fields[7]), int(fields[9]), user, kernel, sum(reaped)),
        *(int(fields[19]), int(fields[21]) * _PAGE_BYTES),
    )


def age(process: Stat) -> float:
    """Seconds since it was started."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - process.start_ticks / _TICKS_PER_S


def threads(pid: int) -> dict[int, ThreadCounts]:
    found = {}
    for tid in map(int, os.listdir(f"/proc/{pid}/task")):
        with debug.suppress(*GONE):
            found[tid] = _thread(pid, tid)
    return found


def _thread(pid: int, tid: int) -> ThreadCounts:
    io: dict[bytes, int] = defaultdict(int)
    with debug.suppress(PermissionError, FileNotFoundError):  # another user's, or a kernel that keeps none
        io.update((name, int(value)) for name, value in _FIELD.findall(_read(f"/proc/{pid}/task/{tid}/io")))
    sleeps = _SWITCHES.search(_read(f"/proc/{pid}/task/{tid}/status"))
    return ThreadCounts(
        stat(pid, tid),
        int(sleeps[1]) if sleeps else 0,
        Flow(io[b"rchar"], io[b"syscr"]),
        Flow(io[b"wchar"], io[b"syscw"]),
        io[b"read_bytes"],
    )


def links(pid: int) -> dict[int, str]:
    """What each descriptor stands for: a path, or the like of "socket:[123]"."""
    found = {}
    with debug.suppress(PermissionError, *GONE):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with debug.suppress(*GONE):
                found[int(name)] = os.readlink(f"/proc/{pid}/fd/{name}")
    return found


def sockets_among(known: dict[int, str]) -> set[int]:
    """The inodes of the sockets among its `links`."""
    return {int(link[8:-1]) for link in known.values() if link.startswith("socket:[")}


def open_files(pid: int, known: dict[int, str]) -> list[OpenFile]:
    """The files among its `links`. `stat` would ask their file system, which may hang; fdinfo does not."""
    found = []
    for descriptor, path in known.items():
        is_device = path.startswith(("/proc/", "/sys/", "/dev/")) and not path.startswith("/dev/shm/")
        if path.startswith("/") and not is_device:
            with debug.suppress(PermissionError, *GONE):
                text = _read(f"/proc/{pid}/fdinfo/{descriptor}")
                fields = dict(_FIELD.findall(text))
                numbers = (int(fields.get(name, 0)) for name in (b"pos", b"ino"))
                found.append(OpenFile(descriptor, path, next(numbers), next(numbers), b"\nlock:" in text))
    return found


class ProcessTable:
    """Every process's first known parent, so that a child still counts once it has been orphaned."""

    def __init__(self) -> None:
        self.parents: dict[int, int] = {}
        self._children: dict[int, list[int]] = {}

    def refresh(self) -> None:
        known, self.parents, self._children = self.parents, {}, defaultdict(list)
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            with debug.suppress(OSError):
                self.parents[pid] = known.get(pid) or stat(pid).parent_pid
                self._children[self.parents[pid]].append(pid)

    def descendants(self, pid: int, without: set[int]) -> list[int]:
        """Leaves out those in `without`, and all below them."""
        found, seen = [pid], {pid, *without}
        for parent in found:  # grows while it is walked
            fresh = [child for child in self._children.get(parent, ()) if child not in seen]
            seen.update(fresh)
            found += fresh
        return found[1:]
