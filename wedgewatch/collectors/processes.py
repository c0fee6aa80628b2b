"""What the kernel says about live processes."""

import contextlib
import functools
import os
import signal
import sys
import time
from typing import NamedTuple

import psutil

from wedgewatch.collectors.redact import redact, redact_command
from wedgewatch.collectors.ring_status import RingStatus
from wedgewatch.evidence.process import Process, RunState, Status
from wedgewatch.recorder import layout

STARVED_BELOW = 0.05  # of a core
_STATES: dict[bytes, RunState] = {
    b"R": "running",
    b"D": "disk",
    b"T": "stopped",
    b"t": "traced",
    b"Z": "gone",
    b"X": "gone",
}


@functools.cache
def _pid_space() -> layout.PidSpace | None:
    return layout.PidSpace.here() if sys.platform == "linux" else None


def is_local(ring: RingStatus) -> bool:
    return (ring.boot_id, ring.pid_namespace) == _pid_space()


def status_of_ring(ring: RingStatus) -> Status:
    return status_of(ring.pid, ring.start_ticks) if is_local(ring) else Status("unknown")


def status_of(pid: int, start_ticks: int | None) -> Status:
    try:
        fields = layout.stat_fields(pid)
    except (FileNotFoundError, ProcessLookupError):
        return Status("unknown" if psutil.pid_exists(pid) else "gone")  # /proc can hide other users
    except OSError:
        return Status("unknown")
    if start_ticks is not None and int(fields[layout.STAT_START_TICKS]) != start_ticks:
        return Status("gone")  # a later process has its pid
    status = Status(_STATES.get(fields[layout.STAT_STATE], "sleeping"))
    if status.state == "gone":
        ended = int(fields[layout.STAT_EXIT_STATUS])
        if os.WIFSIGNALED(ended):
            with contextlib.suppress(ValueError):
                status.exit_signal = signal.Signals(os.WTERMSIG(ended)).name
        elif ended:
            status.exit_code = os.WEXITSTATUS(ended)
    return status


def is_reachable(process: Process) -> bool:
    """Whether its pid still means this process, on this host."""
    known = process.status is not None and process.status.state not in ("gone", "unknown")
    known &= process.news_age is None
    return known and status_of(process.pid or 0, process.start_ticks).state not in ("gone", "unknown")


def describe_pid(pid: int) -> Process:
    """For a process that has no ring."""
    host = os.uname().nodename
    fields = layout.stat_fields(pid)
    command = list(filter(None, psutil.Process(pid).cmdline()))
    # A single word is a title that the process gave itself.
    title = command if len(command) == 1 else [word for word in command if word.endswith(".py")] or command
    return Process(
        id=f"{host}:{pid}",
        name=redact(os.path.basename(title[0]))[:80] if title else "",
        pid=pid,
        host=host,
        parent_pid=int(fields[1]),
        start_ticks=int(fields[layout.STAT_START_TICKS]),
        status=status_of(pid, None),
    )


class _Usage(NamedTuple):
    at: float
    cpu: float
    queued: float
    major_faults: int


def _usage(pid: int) -> _Usage:
    times = psutil.Process(pid).cpu_times()
    queued = 0.0
    with contextlib.suppress(FileNotFoundError), open(f"/proc/{pid}/schedstat") as schedstat:
        queued = int(schedstat.read().split()[1]) / 1e9
    return _Usage(time.monotonic(), times.user + times.system, queued, int(layout.stat_fields(pid)[9]))


def measure_usage(process: Process, seconds: float) -> Status:
    """Its status with rates over `seconds`. Reading a sick process's memory can block: use a deadline."""
    pid = process.pid or 0
    first, before = status_of(pid, process.start_ticks), _usage(pid)
    time.sleep(seconds)
    status, after = status_of(pid, process.start_ticks), _usage(pid)
    elapsed = after.at - before.at
    status.cpu_cores = round((after.cpu - before.cpu) / elapsed, 3)
    status.run_queue_share = round((after.queued - before.queued) / elapsed, 3)
    status.major_faults_per_s = round((after.major_faults - before.major_faults) / elapsed, 1)
    if first.state == status.state == "running" and status.cpu_cores < STARVED_BELOW:
        status.run_queue_share = 1 - status.cpu_cores  # the kernel adds a wait up only when it ends
    if first.state == status.state == "stopped":
        status.stopped_for = elapsed
    status.command = redact_command(psutil.Process(pid).cmdline())
    with open(f"/proc/{pid}/status") as lines:
        status.swapped_bytes = sum(
            1024 * int(line.split()[1]) for line in lines if line.startswith("VmSwap:")
        )
    return status
