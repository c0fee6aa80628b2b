"""What wakes an agent before its next tick: a death in its job, or a process that asks for a look."""

import ctypes
import fcntl
import os
import select
import struct
import time
from pathlib import Path

from wedgewatch import debug
from wedgewatch.collectors.jobs import processes, run_folder
from wedgewatch.collectors.jobs.host_news import Death
from wedgewatch.collectors.rings.ring import RingFile
from wedgewatch.evidence.process import Status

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
        ready = [descriptor for descriptor, _ in self._poll.poll(1000 * seconds)]
        now = time.monotonic()  # deaths that are seen together have no order
        for descriptor in ready:
            if ring := self._handles.pop(descriptor, None):
                status = processes.status_of(ring.status.pid, ring.status.start_ticks)
                self.deaths[ring.id] = Death(_once_reaped(descriptor) or status, now)
                self._poll.unregister(descriptor)
                os.close(descriptor)
            else:
                os.read(descriptor, 1 << 16)
        return bool(ready)

    def close(self) -> None:
        bell, self._bell = self._bell, -1
        for descriptor in {*self._handles, self._inotify, bell} - {-1}:
            os.close(descriptor)
        self._handles, self._inotify, self._poll = {}, -1, None


def _once_reaped(pidfd: int) -> Status | None:
    """How a process ended that its parent has already collected. Linux keeps this since 6.15."""
    with debug.suppress(OSError):
        info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        fields, wait_status = _PIDFD_INFO.unpack(info)
        if fields & _PIDFD_INFO_EXIT:
            return processes.ended_with(wait_status)
    return None
