"""The ranks' histories in Chrome's trace format, which Perfetto opens."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

import msgspec

from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.cli.reports import text
from wedgewatch.evidence.history import Op
from wedgewatch.evidence.process import Evidence
from wedgewatch.evidence.verdict import ProcessVerdict, Verdict

Event = dict[str, object]
_STATE_TRACK = 0
_MOST_LANES = 16  # for the ops of one thread that overlap; any more are drawn as instants
_SHORTEST_TAIL = 0.001
_clean = lru_cache(maxsize=4096)(text.clean)


def render(evidence: Evidence, verdict: Verdict) -> str:
    job = Job(evidence)
    clocks = _Clocks([process for process in job.processes if process.recorded])
    processes = {process.id: process for process in job.processes}
    events = [
        _name("process_name", 1, 0, f"verdict: {verdict.verdict}"),
        _name("thread_name", 1, 1, "verdict"),
        _event(_clean(verdict.summary), 1, 1, 0, clocks.end, {"cause": _clean(verdict.cause)}),
    ]
    # Perfetto lists processes by pid, so the culprits get the first ones.
    for pid, line in enumerate(sorted(verdict.processes, key=lambda line: line.role != "culprit"), 2):
        events += _of_process(job, processes.get(line.id), line, pid, clocks)
    about = {"wedgewatch report": 1, "start_unix_time": clocks.start}
    return msgspec.json.encode({"otherData": about, "traceEvents": events}).decode() + "\n"


class _Clocks:
    """Puts every process on one axis, in microseconds from the first op."""

    def __init__(self, processes: list[ProcessView]) -> None:
        anchored = {m: m.recording.wall_offset for m in processes if m.recording.wall_offset is not None}
        seen = max((process.now + offset for process, offset in anchored.items()), default=0.0)
        # Without wall time, all that is known is that they were seen at about the same moment.
        self._offsets = {process: anchored.get(process, seen - process.now) for process in processes}
        moments = [op.posted + self._offsets[process] for process in processes for op in _ops(process)]
        self.start, last = min(moments, default=seen), max(moments, default=seen)
        if all(process.recording.timeless for process in anchored) and anchored:
            seen = last + (last - self.start) / 10
        self.end = round((max(seen, last, self.start + _SHORTEST_TAIL) - self.start) * 1e6)

    def of(self, process: ProcessView, moment: float) -> int:
        return max(0, min(round((moment + self._offsets[process] - self.start) * 1e6), self.end))


def _ops(process: ProcessView) -> list[Op]:
    """An open op may be older than the history."""
    ops = {(op.number, op.name, op.group, op.seq): op for op in process.recording.ops}
    ops.update({(w.op.number, w.op.name, w.op.group, w.op.seq): w.op for w in process.recording.waits})
    return sorted(ops.values(), key=lambda op: op.posted)


def _of_process(
    job: Job, process: ProcessView | None, line: ProcessVerdict, pid: int, clocks: _Clocks
) -> Iterator[Event]:
    yield _name("process_name", pid, 0, f"{text.who([line])} ({line.role})")
    ops = _ops(process) if process else []
    waits = process.recording.waits if process else []
    moments = [wait.since for wait in waits] or [op.ended or op.posted for op in ops]
    since = clocks.of(process, max(moments)) if process and moments else 0
    details: Event = {"id": line.id, "site": line.site or "", "waits_on": ", ".join(line.waits_on[:16])}
    details = {key: _clean(str(value)) for key, value in details.items() if value}
    if process is None or not process.recorded or process.recording.timeless:
        details["note"] = "the evidence doesn't say how long this has lasted"
    base = pid * 10_000  # Perfetto takes a thread's id to be unique among all processes
    yield _name("thread_name", pid, base + _STATE_TRACK, "state")
    yield _event(_clean(line.activity), pid, base + _STATE_TRACK, since, clocks.end, details)
    if process:
        yield from _of_ops(job, process, ops, pid, base, clocks)


def _of_ops(
    job: Job, process: ProcessView, ops: list[Op], pid: int, base: int, clocks: _Clocks
) -> Iterator[Event]:
    names = {thread.id: thread.name for thread in process.recording.threads}
    awaited = {id(wait.op) for wait in process.recording.waits}
    busy_until: dict[int, list[int]] = defaultdict(list)
    tracks: dict[tuple[int, int], int] = {}
    for op in ops:
        start = clocks.of(process, op.posted)
        end = None if op.ended is None else max(clocks.of(process, op.ended), start)
        if end is None and (op.state == "open" or id(op) in awaited):
            end = clocks.end
        # Slices on one track must not overlap, as asynchronous ops do.
        lanes = busy_until[op.thread]
        lane = next((index for index, until in enumerate(lanes) if until <= start), len(lanes))
        if lane == _MOST_LANES:
            end = None
        else:
            lanes[lane : lane + 1] = [start if end is None else end]
        if (op.thread, lane) not in tracks:
            tracks[op.thread, lane] = base + len(tracks) + 1
            title = (names.get(op.thread) or "ops") + (f" (overlapping {lane})" if lane else "")
            yield _name("thread_name", pid, tracks[op.thread, lane], title)
        view = job.view(process, op.group)
        details = {
            "group": _clean(view.title) if view else "",
            "seq": op.seq or "",
            "root" if op.kind == "collective" else "peer": op.peer,
            "bytes": op.nbytes,
            "dtype": _clean(op.dtype),
            "site": _clean(op.site),
            "state": op.state,
        }
        known: Event = {key: value for key, value in details.items() if value not in ("", None)}
        yield _event(_clean(op.name), pid, tracks[op.thread, lane], start, end, known)


def _event(name: str, pid: int, tid: int, start: int, end: int | None, details: Event) -> Event:
    shape: Event = {"ph": "i", "s": "t"} if end is None else {"ph": "X", "dur": end - start}
    return {"name": name, "pid": pid, "tid": tid, "ts": start, **shape, "args": details}


def _name(kind: str, pid: int, tid: int, name: str) -> Event:
    return {"name": kind, "ph": "M", "pid": pid, "tid": tid, "args": {"name": _clean(name)}}
