"""Whether the dumps show a job that stands still. A dump doesn't say when it was taken."""

from dataclasses import dataclass

from wedgewatch.collectors.sources.flight.lineup import ROOTED, Traces
from wedgewatch.collectors.sources.flight.trace import Trace
from wedgewatch.evidence.history import Op
from wedgewatch.evidence.ranks import name_ranks

FRESH_SECONDS = 0.5
WRITTEN_WITHIN = 15.0  # seconds from a timeout to the dump that it brings
STANDSTILL_SECONDS = 20.0
_ROUNDING = 1.0  # tar and some file systems keep whole seconds


@dataclass
class Timing:
    moving: str = ""  # why the job seems to have been running
    taken_at: float | None = None  # known only if it had stood still for long by then


def read_timing(traces: Traces) -> Timing:
    """Also takes back the ending of the ops that ended in a timeout."""
    ahead = _finished_without_a_peer(traces)
    timed_out = [at for trace, op, _ in ahead if (at := _timeout_moment(trace, op))]
    for trace, op, _ in ahead:
        if timed_out or any(op is other for other in trace.expired):
            trace.reopen(op)
    pending = [
        (trace, each.op) for trace in traces.of.values() for each in trace.pending if not each.overtaken
    ]
    timed_out += [at for trace, op in pending if (at := _timeout_moment(trace, op))]
    if timed_out:
        return Timing(taken_at=max(timed_out))
    for trace, op, absent in ahead:
        if op.state == "done":
            return Timing(
                f"Rank {trace.rank} ended {op.name} #{op.seq}, which {name_ranks(absent)} had not entered:"
                " the job ran on between the dumps, or that op had timed out."
            )
    dumps = {id(dump): dump for trace in traces.of.values() for dump in trace.dumps.values()}.values()
    latest = max((dump.latest for dump in dumps), default=0.0)
    # A copy only makes a file's time later, so it can show that a dump is fresh, never that it is old.
    written = [dump.written_at - latest for dump in dumps if dump.written_at]
    fresh = bool(written) and len(written) == len(dumps) and -_ROUNDING <= max(written) < FRESH_SECONDS
    if pending and (fresh or 2 * sum(dump.just_finished for dump in dumps) >= len(dumps)):
        return Timing("The dumps were taken within a second of the job's last op, too soon to show a stall.")
    posted = max((op.posted for _, op in pending), default=0.0)
    return Timing(taken_at=latest if posted and latest - posted >= STANDSTILL_SECONDS else None)


def _finished_without_a_peer(traces: Traces) -> list[tuple[Trace, Op, list[int]]]:
    found = []
    for name, members in traces.members.items():
        seen = [traces.of[rank] for rank in members if rank in traces.of]
        least = min(trace.entered[name,] for trace in seen)
        absent = [trace.rank for trace in seen if trace.entered[name,] == least]
        for trace in seen:
            if trace.entered[name,] > least:
                ended = (
                    op for op in trace.collectives[name].values() if op.seq > least and op.state == "done"
                )
                found += [(trace, op, absent) for op in ended if op.name not in ROOTED][:1]
    for trace in traces.of.values():
        for op in trace.expired:
            peer = traces.of.get(-1 if op.peer is None else op.peer)
            if peer and peer.entered[trace.lane_of(op)] < op.seq:
                found.append((trace, op, [peer.rank]))
    return found


def _timeout_moment(trace: Trace, op: Op) -> float | None:
    """The time of a file that was written just as this op's timeout ran out."""
    dump = trace.dumps[op.group]
    info = trace.info(op.group)
    late = (dump.written_at or 0.0) - op.posted - info.timeout
    return (
        dump.written_at
        if info.timeout > _ROUNDING and op.posted and -_ROUNDING <= late <= WRITTEN_WITHIN
        else None
    )
