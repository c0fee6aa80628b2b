"""What wakes an agent before its next tick: a death in its job, or a process that asks for a look."""

import ctypes
import fcntl
import os
import select
import struct
import time
from pathlib import Path

from wedgewatch import debug
from wedgewatch.collectors.jobs import host_news, processes, run_folder
from wedgewatch.collectors.jobs.host_news import Death
from wedgewatch.collectors.rings.ring import RingFile
from wedgewatch.evidence.process import Process, Status
from wedgewatch.recorder import layout

_IN_ATTRIB = 0x4
_PIDFD_OPEN = 434  # the system call, since conda's Pythons are built without `os.pidfd_open`
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 0x8
_PIDFD_INFO = struct.Struct("=Q52xi")  # which fields are set, and the wait status


class Events:
    """Where the kernel lacks pidfds or inotify, or the agent may hold no descriptor, the ticks have to do."""

    def __init__(self, may_hold_descriptors: bool) -> None:
        self.deaths: dict[str, Death] = {}  # by id, as seen at the moment: a launcher soon ends the rest
        self._poll = select.poll() if may_hold_descriptors else None
        self._handles: dict[int, RingFile] = {}
        self._followed: set[Path] = set()
        self._libc = ctypes.CDLL(None)
        self._inotify = self._libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK) if self._poll else -1
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK) if self._poll else -1
        for descriptor in (self._inotify, self._bell):
            if self._poll and descriptor >= 0:
                self._poll.register(descriptor, select.POLLIN)

    def wake(self) -> None:
        """From any thread."""
        if self._bell >= 0:
            os.eventfd_write(self._bell, 1)

    def follow(self, folder: Path, rings: list[RingFile]) -> None:
        if self._inotify >= 0:
            self._libc.inotify_add_watch(self._inotify, os.fsencode(folder), _IN_ATTRIB)
        self._followed &= {ring.path for ring in rings}
        for name in self.deaths.keys() - {ring.id for ring in rings}:
            del self.deaths[name]
        for ring in rings:
            matters = run_folder.is_essential(ring) or len(rings) == 1
            if self._poll and matters and ring.path not in self._followed and processes.is_local(ring.status):
                self._followed.add(ring.path)
                if (handle := self._libc.syscall(_PIDFD_OPEN, ring.status.pid, 0)) >= 0:
                    if processes.status_of_ring(ring).state == "gone":  # so the pid may be another's
                        os.close(handle)
                    else:
                        self._handles[handle] = ring
                        self._poll.register(handle, select.POLLIN)

    def wait(self, seconds: float) -> bool:
        """Returns whether something has happened."""
        if self._poll is None:
            time.sleep(seconds)
            return False
        ready = {descriptor for descriptor, _ in self._poll.poll(1000 * seconds)}
        for descriptor in ready - self._handles.keys():
            os.read(descriptor, 1 << 16)
        if ready & self._handles.keys():
            self._note_deaths(self._poll)
        return bool(ready)

    def mark_deaths(self, seen: list[Process]) -> None:
        """Says when and how those ended that a look has found gone before their pidfds woke the agent.

        A pidfd waits for the last thread, which may take seconds to free a GPU. The job may be over by then.
        """
        unnoted = {ring.id for ring in self._handles.values()} - self.deaths.keys()
        if self._poll and any(process.id in unnoted for process in filter(host_news.is_gone, seen)):
            self._note_deaths(self._poll)
            host_news.mark_deaths(seen, self.deaths)

    def _note_deaths(self, poll: "select.poll") -> None:
        """Notes each followed process that has ended or has begun to, with the time of the first sign."""
        ending = {handle: _while_ending(ring) for handle, ring in self._handles.items()}
        ready = {descriptor for descriptor, _ in poll.poll(0)}
        now = time.monotonic()  # deaths that are seen together have no order
        for handle, status in ending.items():
            ring = self._handles[handle]
            if handle in ready:
                status = status or _while_ending(ring)
                status = _once_reaped(handle) or status or Status("gone")
                poll.unregister(handle)
                del self._handles[handle]
                os.close(handle)
            if status:
                known = self.deaths.get(ring.id)
                self.deaths[ring.id] = Death(status, known.at if known else now)

    def close(self) -> None:
        bell, self._bell = self._bell, -1
        for descriptor in {*self._handles, self._inotify, bell} - {-1}:
            os.close(descriptor)
        self._handles, self._inotify, self._poll = {}, -1, None


def _while_ending(ring: RingFile) -> Status | None:
    """How a process ends whose main thread has let go of its memory, until its parent collects it."""
    with debug.suppress(OSError, ValueError):
        fields = layout.stat_fields(ring.status.pid)
        is_same = int(fields[layout.STAT_START_TICKS]) == ring.status.start_ticks
        if is_same and not int(fields[layout.STAT_MEMORY]):
            return processes.ended_with(int(fields[layout.STAT_EXIT_STATUS]))
    return None


def _once_reaped(pidfd: int) -> Status | None:
    """How a process ended that its parent has already collected. Linux keeps this since 6.15."""
    with debug.suppress(OSError):
        info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        fields, wait_status = _PIDFD_INFO.unpack(info)
        if fields & _PIDFD_INFO_EXIT:
            return processes.ended_with(wait_status)
    return None
