"""Finds the file lock that a process waits for, and its holder. It never takes, changes or removes one.

These calls ask the lock's file system, which may hang, so they need a thread of their own.
"""

import os
import re
import stat
import time
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import psutil

from wedgewatch import debug
from wedgewatch.collectors.jobs import processes
from wedgewatch.collectors.work import counters
from wedgewatch.collectors.work.counters import OpenFile
from wedgewatch.evidence.work import Child

MOST_NEIGHBOURS = 2000  # files beside a lock whose times are read
FOLDERS_DEEP = 2
# Such as "3: -> FLOCK  ADVISORY  WRITE 812 fe:00:2146562 0 EOF", where the arrow marks a waiter.
_ROW = re.compile(
    r"^(\d+): +(-> +)?(?:FLOCK|POSIX|OFDLCK) +\S+ +(\w+) +(-?\d+) +\w+:\w+:(\d+) ", re.MULTILINE
)


class Row(NamedTuple):
    number: int  # a waiter has that of the lock which it waits for
    waits: bool
    pid: int  # -1 for a lock that belongs to an open file, and not to a process
    inode: int  # without its device, which btrfs and overlayfs give differently here and in `stat`


class Waiter(NamedTuple):
    pid: int
    files: list[OpenFile]
    sleeps: bool = False  # as between two tries
    named: Sequence[str] = ()  # the lock files that its sleeping code names
    by_kernel: bool = False  # that code tries `flock` or `fcntl`
    blocked: Collection[int] = ()  # its threads that are inside such a call


class Host(NamedTuple):
    rows: list[Row]
    pids: Collection[int]
    unrelated: Collection[str]  # files and folders that the job or wedgewatch writes, and so no holder


class Found(NamedTuple):
    path: str
    held: bool
    holder: Child | None
    written_ago: float | None = None  # the latest file beside it, where nobody is known to hold it


def kernel_locks() -> list[Row]:
    rows = _ROW.findall(Path("/proc/locks").read_text())
    return [Row(int(n), bool(arrow), int(pid), int(inode)) for n, arrow, _, pid, inode in rows]


def awaited_by(waiter: Waiter, host: Host, rivals: Collection[int] = ()) -> Found | None:
    """`rivals` has the pids that name a lock file as this one does."""
    return _on_an_open_file(waiter, host) or _named(waiter, host, rivals) or _held_out_of_sight(waiter)


def _on_an_open_file(waiter: Waiter, host: Host) -> Found | None:
    rows, everyone = host.rows, host.pids
    for file in waiter.files:
        own = [row for row in rows if row.inode == file.inode]
        blocked = [
            row for row in own if row.waits and (row.pid == waiter.pid or (row.pid < 0 and not file.locked))
        ]
        held = [row for row in own if not row.waits and row.pid != waiter.pid]
        if blocked:
            held = [row for row in held if row.number == blocked[0].number]
            return Found(file.path, True, _kernel_holder(held, file.inode, waiter.pid, everyone))
        # It may try again and again on a descriptor that it keeps open.
        named_so = "lock" in os.path.basename(file.path).lower() or file.path in waiter.named
        if waiter.sleeps and named_so and held and not file.locked:
            return Found(file.path, True, _kernel_holder(held, file.inode, waiter.pid, everyone))
    return None


def _named(waiter: Waiter, host: Host, rivals: Collection[int]) -> Found | None:
    rows, everyone = host.rows, host.pids
    for name in waiter.named:
        with debug.suppress(OSError):
            path = os.path.realpath(os.path.join(os.readlink(f"/proc/{waiter.pid}/cwd"), name))
            inode = os.stat(path).st_ino
            if any(
                file.inode == inode and (file.locked or not _is_locked(rows, inode)) for file in waiter.files
            ):
                continue  # it is the holder itself
            if held := [row for row in rows if row.inode == inode and not row.waits]:
                return Found(path, True, _kernel_holder(held, inode, waiter.pid, everyone))
            if waiter.by_kernel:  # it is refused, so its holder is in another container or on another host
                return Found(path, True, None, _written_ago(path, host.unrelated))
            holder = _marker_holder(
                path, [pid for pid in everyone if pid not in rivals and pid != waiter.pid]
            )
            return Found(path, bool(holder), holder, None if holder else _written_ago(path, host.unrelated))
    return None


def _held_out_of_sight(waiter: Waiter) -> Found | None:
    """/proc/locks leaves out a lock of another container or host, and all who wait for it."""
    for tid in waiter.blocked:
        with debug.suppress(OSError, ValueError, IndexError):  # reading this needs the right to ptrace
            descriptor = int(Path(f"/proc/{waiter.pid}/task/{tid}/syscall").read_text().split()[1], 16)
            if file := next((file for file in waiter.files if file.descriptor == descriptor), None):
                return Found(file.path, True, None)
    return None


def _is_locked(rows: list[Row], inode: int) -> bool:
    return any(row.inode == inode for row in rows)


def _kernel_holder(held: list[Row], inode: int, waiter: int, everyone: Collection[int]) -> Child | None:
    """The process that took a lock may have ended, and left it to a child with the same open file."""
    named = [row.pid for row in held if row.pid > 0]
    for pid in dict.fromkeys([*named, *everyone]):
        with debug.suppress(OSError, psutil.Error):
            links = counters.links(pid)
            if pid != waiter and (
                (pid in named and not links and counters.stat(pid).state != "Z")  # another user's
                or any(file.locked and file.inode == inode for file in counters.open_files(pid, links))
            ):
                return _describe(pid)
    return None


def _marker_holder(path: str, candidates: list[int]) -> Child | None:
    """A file that is a lock by being there is held by whoever has it open, or has written its pid into it."""
    for pid in (*(pid for pid in candidates if path in counters.links(pid).values()), *_written_pid(path)):
        with debug.suppress(OSError, psutil.Error):
            return _describe(pid)
    return None


def _written_pid(path: str) -> Iterator[int]:
    with debug.suppress(OSError, ValueError, IndexError, OverflowError, psutil.Error):
        if stat.S_ISREG((info := os.stat(path)).st_mode):
            with open(path, "rb") as file:
                process = psutil.Process(int(file.read(64).split()[0]))
            # A later process may have been given the pid of a holder that has died.
            if (
                process.pid > 1
                and process.create_time() <= info.st_mtime + 1
                and process.status() != "zombie"
            ):
                yield process.pid


def _written_ago(path: str, unrelated: Collection[str]) -> float | None:
    """A holder on another host shows only by what it writes."""
    folder, name = os.path.split(path)
    times = []
    with debug.suppress(OSError):
        times.append(os.stat(path).st_mtime)
        if not os.stat(folder).st_mode & stat.S_ISVTX:  # as /tmp is, where all write
            depth = FOLDERS_DEEP if name.lstrip(".").lower() == "lock" else 0  # it locks its whole folder
            times += islice(_times_in(folder, depth, unrelated), MOST_NEIGHBOURS)
    ages = [age for age in (time.time() - each for each in times) if age > -60]  # or its clock is not ours
    return max(min(ages), 0.0) if ages else None


def _times_in(folder: str, depth: int, unrelated: Collection[str]) -> Iterator[float]:
    with debug.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.path not in unrelated and not entry.name.endswith((".log", ".out", ".err")):
                with debug.suppress(OSError):
                    yield entry.stat(follow_symlinks=False).st_mtime
                if depth and entry.is_dir(follow_symlinks=False):
                    yield from _times_in(entry.path, depth - 1, unrelated)


def _describe(pid: int) -> Child:
    process = processes.describe_pid(pid)
    return Child(pid, process.name, process.parent_pid, process.status.state if process.status else "")
