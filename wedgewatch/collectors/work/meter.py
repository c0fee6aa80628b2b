"""Turns one process's counters into signs of work, and leaves out what a process does while it only waits.

A loop that polls wakes often and does little each time: it runs for microseconds, and moves a few bytes. So
amounts count only where they come in large enough pieces. Monitors and loggers do real work, but little of
it, so it takes more from a thread or a child than from the threads that do the process's part in the job.
"""

import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from wedgewatch.collectors.work import counters
from wedgewatch.collectors.work.counters import Flow, OpenFile, Stat, ThreadCounts
from wedgewatch.evidence.work import Sign, SignKind

WINDOW = 4.0  # seconds over which an amount must add up, so that a monitor's blip is no sign
SHORTEST_WINDOW = 2.0  # while the sampling has only just begun
# The least that is a sign, in a second: for a thread that does the process's part, and for anything else.
LEAST: dict[SignKind, tuple[float, float]] = {
    "cpu": (0.015, 0.05),
    "data": (512, 32 << 10),
    "network": (1 << 10, 16 << 10),
    "disk": (0.25, 0.25),  # of the time
    "memory": (1 << 20, 1 << 20),
}
SHORTEST_BURST = 0.0005  # seconds of CPU between two sleeps; a wake-up that polls takes a tenth of it
SURELY_BUSY = 0.3  # cores, however short the bursts
SMALLEST_PIECE = 256  # bytes in a call or a packet; a log line or a status has fewer
SURELY_DATA = 1 << 20  # bytes a second, however small the pieces
YIELDING_SHARE = 0.3  # of its CPU time in the kernel, for a thread that spins on sched_yield as NCCL's do
_LIBRARY_THREAD = re.compile(r"pt_nccl|pt_gloo|pt_tcpstore|gloo_|NCCL|cuda[-0-9]|ZMQbg|jemalloc|wedgewatch")
_LOG_FILE = re.compile(r"\.(?:log|out|err|wandb|stacks)(?:\.\d+)?$|tfevents|/logs?/")
Source = tuple[SignKind, int | None]  # with the thread
Traffic = Mapping[int, tuple[Flow, Flow]]


class Parts(NamedTuple):
    """What a process's threads are to the job."""

    leading: Collection[int] = ()  # they do its part
    waiting: Collection[int] = ()  # what they use is no work
    hands_out: bool = False  # a leading one waits for the result of other threads
    dumps_until: float = 0.0  # until then, the children that it reaps have only dumped its stacks


class Meter:
    def __init__(self, pid: int, began_at: float | None = None) -> None:
        """`began_at` is for a process that has started since then, all of whose counts are new."""
        self.pid = pid
        self.stat = counters.stat(pid)
        self.files: list[OpenFile] = []
        self.logs: set[str] = set()
        self._at = self._first_at = began_at
        self._reaped = 0.0
        self._threads: dict[int, ThreadCounts] = {}
        self._positions: dict[tuple[int, str], int] = {}
        self._traffic: Traffic = {}
        self._recent: dict[Source, deque[tuple[float, float]]] = {}
        self._signs: dict[Source, Sign] = {}

    @property
    def signs(self) -> list[Sign]:
        return list(self._signs.values())

    def sample(self, now: float, traffic: Traffic, parts: Parts) -> None:
        leading, waiting, hands_out, dumps_until = parts
        stat, threads, links = counters.stat(self.pid), counters.threads(self.pid), counters.links(self.pid)
        if stat.start_ticks != self.stat.start_ticks:
            raise ProcessLookupError(self.pid)
        self.files = counters.open_files(self.pid, links)
        self.logs = logs = {links[number] for number in (1, 2) if number in links}
        positions = {
            (file.descriptor, file.path): file.position
            for file in self.files
            if file.path not in logs and not _LOG_FILE.search(file.path)
        }
        traffic = {inode: traffic[inode] for inode in counters.sockets_among(links) if inode in traffic}
        if self._at is not None:
            elapsed = max(now - self._at, 0.001)
            # Nothing says which thread has used a file or a connection, but one that sleeps has not.
            may_lead = hands_out or any(_has_run(self._threads.get(tid), threads.get(tid)) for tid in leading)
            for tid, counts in threads.items():
                if tid not in waiting and not _LIBRARY_THREAD.match(counts.stat.name):
                    leads = tid in leading
                    for kind, amount in _amounts(
                        self._threads.get(tid), counts, elapsed, leads or tid == self.pid
                    ):
                        self._add((kind, tid), amount, now, elapsed, leads)
            moved = sum(max(at - self._positions.get(file, at), 0) for file, at in positions.items())
            self._add(("data", None), moved, now, elapsed, may_lead)
            self._add(("network", None), _carried(self._traffic, traffic, elapsed), now, elapsed, may_lead)
            if dumps_until < self._at:
                self._add(("cpu", None), self._unseen_cpu(stat, threads), now, elapsed, may_lead)
            self._add(("memory", None), stat.resident - self.stat.resident, now, elapsed, leads=False)
        self._recent = {key: seen for key, seen in self._recent.items() if now - seen[-1][0] < WINDOW}
        self.stat, self._at, self._first_at, self._reaped = stat, now, self._first_at or now, stat.reaped
        self._threads, self._positions, self._traffic = threads, positions, traffic

    def _unseen_cpu(self, stat: Stat, threads: dict[int, ThreadCounts]) -> float:
        """Of the children and threads that have ended since the last sample, as a compiler's passes do."""
        ended = 0.0
        if self._threads and self._threads.keys() - threads.keys():
            living = sum(_cpu(each.stat) - _cpu_of(self._threads.get(tid)) for tid, each in threads.items())
            ended = _cpu(stat) - _cpu(self.stat) - living
        return stat.reaped - self._reaped + max(ended, 0.0)

    def _add(self, source: Source, amount: float, now: float, elapsed: float, leads: bool) -> None:
        if amount <= 0:
            return
        kind, tid = source
        recent = self._recent.setdefault(source, deque())
        recent.append((now, amount))
        while now - recent[0][0] >= WINDOW:
            recent.popleft()
        least = LEAST[kind][not leads]
        # One message on a connection is a report to somebody. A download goes on.
        is_lone = kind == "network" and len(recent) == 1 and amount < LEAST[kind][1] * WINDOW
        window = min(max(now - (self._first_at or now), SHORTEST_WINDOW), WINDOW)
        if sum(each for _, each in recent) >= least * window and amount >= least * elapsed and not is_lone:
            self._signs[source] = Sign(kind, now, round(amount / elapsed, 3), tid)


def _cpu(stat: Stat) -> float:
    return stat.user + stat.kernel


def _has_run(before: ThreadCounts | None, after: ThreadCounts | None) -> bool:
    return after is not None and (after.sleeps, _cpu(after.stat)) != (
        before and before.sleeps,
        _cpu_of(before),
    )


def _cpu_of(counts: ThreadCounts | None) -> float:
    return _cpu(counts.stat) if counts else 0.0


def _amounts(
    before: ThreadCounts | None, after: ThreadCounts, elapsed: float, runs_python: bool
) -> Iterator[tuple[SignKind, float]]:
    """What one thread has done between two samples. `before` is None for a new one."""
    zero = Stat("", after.stat.state, 0, 0, 0, 0.0, 0.0, 0.0, 0, 0)
    before = before or ThreadCounts(zero, 0, Flow(), Flow(), 0)
    cpu, sleeps = _cpu(after.stat) - _cpu(before.stat), after.sleeps - before.sleeps
    data = _in_bulk(before.read, after.read, elapsed) + _in_bulk(before.written, after.written, elapsed)
    data = max(data, after.from_disk - before.from_disk)
    yield "data", data
    in_kernel = after.stat.kernel - before.stat.kernel > YIELDING_SHARE * cpu
    only_yields = in_kernel and not (runs_python or data) and after.stat.faults == before.stat.faults
    if not only_yields and (cpu >= SURELY_BUSY * elapsed or cpu >= SHORTEST_BURST * sleeps):
        # On a crowded machine it gets little CPU, but it wants all.
        yield (
            "cpu",
            max(cpu, elapsed * LEAST["cpu"][1] * WINDOW * (before.stat.state == after.stat.state == "R")),
        )
    # A hung file system never wakes it. A slow one does, also in an fsync, which no other counter shows.
    if after.stat.major_faults > before.stat.major_faults or (
        before.stat.state == after.stat.state == "D" and sleeps
    ):
        yield "disk", elapsed


def _in_bulk(before: Flow, after: Flow, elapsed: float) -> int:
    size, pieces = after.size - before.size, after.pieces - before.pieces
    return size if size >= SMALLEST_PIECE * pieces or size >= SURELY_DATA * elapsed else 0


def _carried(before: Traffic, after: Traffic, elapsed: float) -> int:
    return sum(
        _in_bulk(old, new, elapsed)
        for inode, flows in after.items()
        for old, new in zip(before.get(inode, (Flow(), Flow())), flows, strict=True)
    )
