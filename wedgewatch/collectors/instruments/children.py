"""Looks at the processes that a rank has started, such as the workers of a DataLoader. They have no rings."""

import os
import threading
import time
from collections.abc import Sequence
from functools import partial

import psutil

from wedgewatch import debug
from wedgewatch.collectors.instruments import pyspy, self_dump
from wedgewatch.collectors.instruments.instrument import Unavailable, run_together
from wedgewatch.collectors.jobs import processes, run_folder
from wedgewatch.collectors.rings.ring import RingFile
from wedgewatch.collectors.work.counters import ProcessTable
from wedgewatch.evidence.process import Process

MOST_CHILDREN = 64
PARALLEL_DUMPS = 8
DEADLINE = 6.0  # seconds, for all
SCAN_DEADLINE = 2.0  # seconds; one sick process, of any job, can block a scan of /proc


def of_each(parents: Sequence[str], job: Sequence[RingFile]) -> dict[str, list[Process]]:
    """The descendants of each parent, by its id, with their stacks. The job's other ranks are left out.

    It returns within `DEADLINE`, with what it has by then: every read of /proc is on another thread.
    """
    deadline, table = time.monotonic() + DEADLINE, ProcessTable()
    run_together([table.refresh], time.monotonic() + SCAN_DEADLINE)
    others = {os.getpid(), *(ring.status.pid for ring in job if run_folder.is_essential(ring))}
    found: dict[str, list[Process]] = {name: [] for name in parents}
    turn = threading.Semaphore(PARALLEL_DUMPS)

    def look(parent: RingFile, pid: int) -> None:
        with debug.suppress(OSError, psutil.Error):
            child = processes.describe_pid(pid)
            state = child.status.state if child.status else "unknown"
            if state == "gone" or run_folder.is_gone(parent):
                return
            found[parent.id].append(child)
            try:
                with turn:
                    if time.monotonic() < deadline:
                        child.dumps = [pyspy.dump(pid, stopped=state == "stopped", deadline=DEADLINE / 2)]
            except Unavailable:
                with debug.suppress(Unavailable):  # it is no Python, or no worker of a DataLoader
                    child.dumps = [self_dump.of_child(parent, pid)]

    looks = [
        partial(look, ring, pid)
        for ring in job
        if ring.id in found and processes.is_local(ring.status)
        for pid in table.descendants(ring.status.pid, others)[:MOST_CHILDREN]
    ]
    run_together(looks, deadline)
    return {name: sorted(each, key=lambda child: child.pid or 0) for name, each in found.items()}
